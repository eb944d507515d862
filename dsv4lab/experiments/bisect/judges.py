"""The judges that are experiments: each asks one server, and says whether it has the fault.

An experiment's own verdict decides. "Failed" is wrong, "passed" is right, and all else is not
judged. The optional experiments are imported when they are asked, since they may be deleted.
"""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from dsv4lab import conclusion as sentences
from dsv4lab import verdicts
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, as_sentence, clip, joined, say
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.bisect.evidence import RIGHT, UNJUDGED, WRONG, Outcome
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.lab import Lab
from dsv4lab.runs.records import Failure

# Symptoms. A mixture has BAD's fault only if it has BAD's symptom.
WRONG_ANSWER = "a wrong answer"
NO_ANSWER = "no answer"
NO_START = "no start"  # a colon and the diagnosis follow
BASELINE = "baseline.json"  # GOOD's fingerprint, in the run's folder for the stage
TURN = "turn"  # the label that tells the records of one asking from those of the next


@dataclass(frozen=True)
class Answer:
    """What a judge says of a server, when it is asked once."""

    outcome: Outcome
    why: Sentence | None = None
    symptom: str = WRONG_ANSWER
    judge: str = ""
    notes: Json = field(default_factory=dict)  # what the judge needs to know this fault again

    def to_json(self) -> Json:
        return vars(self) | {"why": self.why.to_json() if self.why else None}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        why = sentences.from_json(stored["why"]) if stored["why"] else None
        return cls(
            Outcome(stored["outcome"]), why, stored["symptom"], stored["judge"], stored["notes"]
        )


class Judge:
    name: str
    repeats = False  # it is cheap, so one start asks it several times
    starts_its_own_server = False
    needs_good_first = False

    def ask(self, lab: Lab, fault: Answer | None) -> Answer:
        """Judge the lab's server. `fault` is what BAD has shown, once that is known."""
        raise NotImplementedError


def of_a_conclusion(conclusion: Conclusion, records: list[Any], lines: slice = slice(2)) -> Answer:
    """An experiment's verdict as an answer. Its `lines` say what is wrong."""
    if conclusion.verdict == verdicts.PASSED:
        return Answer(RIGHT)
    if conclusion.verdict != verdicts.FAILED:
        return Answer(UNJUDGED, conclusion.gaps(only=conclusion.verdict)[0])
    why = joined(map(as_sentence, conclusion.lines[lines]))
    has_a_wrong_answer = any(stats.is_right(record) is False for record in records)
    is_lost = any(map(server_fault, records)) and not has_a_wrong_answer
    return Answer(WRONG, why, NO_ANSWER if is_lost else WRONG_ANSWER)


def of_a_failure(failure: Failure, has_started: bool) -> Answer:
    """A server that did not start, or was lost."""
    diagnosis = failure["diagnosis"]
    why = as_sentence(clip(failure["what"], 200))
    if diagnosis["kind"] != "unknown":
        why = say("{what} The cause is {kind}.", what=why, kind=diagnosis["kind"])
    if diagnosis["exception"]:
        why = joined([why, as_sentence(clip(diagnosis["exception"], 200))])
    error_class = diagnosis["exception"].partition(":")[0]
    symptom = NO_ANSWER if has_started else f"{NO_START}: {diagnosis['kind']} {error_class}"
    return Answer(WRONG, why, symptom.strip())


class Needles(Judge):
    """BAD's needles. They are the same in every asking, and are kept from the prefix cache."""

    name = "needle"
    repeats = True

    def ask(self, lab: Lab, fault: Answer | None) -> Answer:
        records = needle.asking.ask_planned(lab, salt=lab.labels[TURN])
        conclusion = needle.conclude(records, NeedleSettings.of(lab.profile).pass_mark)
        return of_a_conclusion(conclusion, records, slice(1))


class Audit(Judge):
    name = "audit"

    def ask(self, lab: Lab, fault: Answer | None) -> Answer:
        from dsv4lab.experiments import audit
        from dsv4lab.experiments.audit.examining import CHAT_CHECKS
        from dsv4lab.experiments.audit.findings import Fault

        result = audit.examine(lab)
        conclusion = audit.conclude(result)
        answer = of_a_conclusion(conclusion, [], slice(1, 2))
        if {finding.code for finding in result.findings} == {Fault.NO_ANSWER}:
            return Answer(WRONG, answer.why, NO_ANSWER)
        # A mixture may lack a parser that both ends have in one way or another.
        if result.findings and all(finding.check in CHAT_CHECKS for finding in result.findings):
            return Answer(WRONG, answer.why, f"{WRONG_ANSWER} in {result.findings[0].check}")
        return answer


class Canary(Judge):
    """The canary needs no weights. Its further starts are made only if BAD failed in one."""

    name = "canary"
    starts_its_own_server = True

    def __init__(self, only_answers: bool = False) -> None:
        self.only_answers = only_answers  # a flag that suits the real model may stop the canary

    def ask(self, lab: Lab, fault: Answer | None) -> Answer:
        from dsv4lab.experiments import canary
        from dsv4lab.experiments.canary.records import FAR, LOW, NEAR

        if fault and not {NEAR, FAR} & {*fault.notes["ways"]}:
            lab = lab.at({"canary.distances": []})
            if LOW not in fault.notes["ways"]:
                lab = lab.at({"canary.low_topk": False})
        result = canary.examine(lab)
        answer = of_a_conclusion(canary.conclude(result), result.records, slice(1, 2))
        if result.failure:
            answer = of_a_failure(result.failure, has_started=bool(result.records))
        if self.only_answers and answer.symptom.startswith(NO_START):
            return Answer(UNJUDGED, answer.why)
        # A server that was lost left no record of what it was being asked.
        ways = [FAR, LOW] if result.failure else [record["check"] for record in result.records[-1:]]
        return Answer(answer.outcome, answer.why, answer.symptom, notes={"ways": ways})


class Fingerprint(Judge):
    """How far the logprobs lie from GOOD's, as a share of how far BAD's do.

    A harmless change may move them a little too, as another kernel's rounding does.
    """

    name = "fingerprint"
    needs_good_first = True
    HARMLESS_SHARE = 0.25
    FAULTY_SHARE = 0.5

    def ask(self, lab: Lab, fault: Answer | None) -> Answer:
        from dsv4lab.experiments.accuracy import comparing, fingerprint

        baseline = lab.run.path / lab.stage / BASELINE
        records = fingerprint.ask(lab)
        if not fingerprint.is_usable(records[-1]):
            outcome = WRONG if fingerprint.is_lost(records[-1]) else UNJUDGED
            return Answer(outcome, fingerprint.why_unusable(records[-1]), NO_ANSWER)
        taken = fingerprint.of_records(records)
        if not baseline.exists():
            if comparing.noise(taken) > comparing.WORST_NOISE:
                return Answer(WRONG, say("Its logprobs do not agree with themselves."))
            files.write(baseline, taken.model_dump_json())
            return Answer(RIGHT)

        parts = comparing.compare(fingerprint.load(baseline), taken)
        if all(part.verdict == stats.SAME for part in parts):
            return Answer(RIGHT)
        distance = fmean([part.distance for part in parts if part.distance is not None] or [0.0])
        why = say("Its logprobs lie {distance:.3f} from the baseline's.", distance=distance)
        of_the_fault = fault.notes.get("distance") if fault else None
        share = distance / of_the_fault if of_the_fault else 1.0
        if distance and share < self.HARMLESS_SHARE:
            return Answer(RIGHT)
        has_changed = any(part.verdict in (stats.CHANGED, stats.UNLIKE) for part in parts)
        if has_changed and share > self.FAULTY_SHARE:
            return Answer(WRONG, why, notes={"distance": distance})
        return Answer(UNJUDGED, say("{why} That shows neither a fault nor its absence.", why=why))
