"""Starts one mixture, asks its judge, and stores the outcome. A stored start is not made again.

Each start is one record of the kind "mixture":

    {"name": "BAD", "changes": ["mine.patch", ...], "answers": ["wrong", "wrong", "wrong"],
     "answer": {"why": ..., "symptom": "a wrong answer", "judge": "needle"}, "seconds": 48.2}

The judge's own requests are stored as its experiment stores them, with that name as `mixture`.
"""

import secrets
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from dsv4lab import conclusion as sentences
from dsv4lab import profile as profiles
from dsv4lab.base import files, privacy
from dsv4lab.base.progress import Progress
from dsv4lab.client.endpoint import Unanswered
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Sentence, as_sentence, clip, say, seconds_label
from dsv4lab.errors import BadInput, TooLong
from dsv4lab.experiments.bisect import judges
from dsv4lab.experiments.bisect.changes import Changes
from dsv4lab.experiments.bisect.choosing import Panel
from dsv4lab.experiments.bisect.evidence import RIGHT, UNJUDGED, WRONG, Enough, Mixture, Outcome
from dsv4lab.experiments.bisect.judges import NO_ANSWER, NO_START, TURN, Answer, Judge
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.server import provenance, weights
from dsv4lab.server.failures import ServerFailed
from dsv4lab.server.lifecycle import Server

KIND = "mixture"
LAUNCH = "launch"  # the judge's name, where the fault is that BAD does not start
MOST_NAMED = 3  # changes, in a mixture's name
# A known defect may be the very change that is looked for, and a crash is a result.
UNGUARDED = {"engine.ignore_preflight": True, "engine.max_restarts": 0}


class Starter:
    """The starts of one search. The search calls it."""

    def __init__(
        self,
        run: Run,
        stage: str,
        changes: Changes,
        panel: Panel,
        ends: tuple[str, str],
        expected: int,
    ) -> None:
        self.run = run
        self.stage = stage
        self.changes = changes
        self.panel = panel
        self.ends = ends  # what GOOD and BAD are called
        self.expected = expected  # starts, in the usual case
        self.fault: Answer | None = None  # what BAD showed first
        self.records: list[Any] = []
        self._times_started: Counter[Mixture] = Counter()

    def __call__(self, mixture: Mixture, enough: Enough) -> list[Outcome]:
        self._times_started[mixture] += 1
        id = files.digest(KIND, self.panel[0].name, sorted(mixture), self._times_started[mixture])
        stored = self.run.records.with_id(id)
        record = stored[-1] if stored else self._start(id, mixture, enough)
        self.records.append(record)
        answer = Answer.from_json(record["answer"])
        if not self.fault and answer.outcome is WRONG and self._is_bad(mixture):
            self.fault = answer
        print(_line(len(self.records), record, is_stored=bool(stored)))
        if len(self.records) == 2 and self.fault and answer.outcome is RIGHT and not stored:
            self._say_what_is_left(record["seconds"])
        return [Outcome(each) for each in record["answers"]]

    def _say_what_is_left(self, seconds_each: float) -> None:
        if (left := self.expected - len(self.records)) > 0:
            time_left = seconds_label(left * seconds_each)
            print(f"     At that pace, the rest takes about {time_left}.")

    @property
    def judge(self) -> str:
        return self.fault.judge if self.fault else self.panel[0].name

    def why(self, mixture: Mixture) -> Sentence:
        """What was last found wrong with a mixture, or what kept it from being judged."""
        keys = self.changes.keys(mixture)
        record = [r for r in self.records if r["changes"] == keys and r["answer"]["why"]][-1]
        why = sentences.from_json(record["answer"]["why"])
        if WRONG in record["answers"] and RIGHT in record["answers"]:
            return say("It was wrong only now and then. {why}", why=why)
        return why

    def _is_bad(self, mixture: Mixture) -> bool:
        return len(mixture) == len(self.changes)

    def _name(self, mixture: Mixture) -> str:
        good, bad = self.ends
        left_out = set(range(len(self.changes))) - mixture
        if not (mixture and left_out):
            return bad if mixture else good
        if len(mixture) <= min(MOST_NAMED, len(left_out)):
            return f"{good} + {', '.join(self.changes.keys(mixture))}"
        if len(left_out) <= MOST_NAMED:
            return f"{bad} - {', '.join(self.changes.keys(left_out))}"
        return f"{good} + {_ranges(mixture)}"

    def _start(self, id: str, mixture: Mixture, enough: Enough) -> Any:
        began = time.monotonic()
        name = self._name(mixture)
        try:
            mixed = self.changes.mixed(mixture)
        except BadInput as error:
            answers = [_not_judged(error)]
        else:
            lab = self._lab(mixed, name)
            try:
                answers = self._ask(lab, enough)
            finally:
                lab.release()
        telling = min(answers, key=lambda answer: [WRONG, UNJUDGED, RIGHT].index(answer.outcome))
        return self.run.records.add(
            {
                "kind": KIND,
                "id": id,
                "stage": self.stage,
                "name": name,
                "changes": self.changes.keys(mixture),
                "answers": [str(answer.outcome) for answer in answers],
                "answer": privacy.redact(telling.to_json()),
                "seconds": round(time.monotonic() - began, 1),
            }
        )

    def _lab(self, mixed: Profile, name: str) -> Lab:
        """A lab that prints nothing. Only a failure of the run's own profile is the run's."""
        unguarded = profiles.change(mixed, UNGUARDED)
        lab = Lab(self.run, unguarded, self.stage)
        is_planned = mixed != self.run.profile
        lab.backend = Server(self.run, unguarded, self.stage, verbose=False, planned=is_planned)
        lab.observer = lambda record, reused: None
        return lab.labelled({KIND: name, "engine": provenance.engine_label(mixed)})

    def _ask(self, lab: Lab, enough: Enough) -> list[Answer]:
        """The answers of one start."""
        named = [judge for judge in self.panel if judge.name == self.judge]
        judge = named[0] if named else self.panel[0]
        if not judge.starts_its_own_server:
            weights.fetch(lab.profile.model)
            try:
                lab.backend.endpoint()
            except ServerFailed as error:
                failed = judges.of_a_failure(error.record(), has_started=False)
                return [self._if_like_bad(replace(failed, judge=LAUNCH))]
        with Progress(f"judging {lab.labels[KIND]}"):
            if self.judge == LAUNCH:
                return [self._once_it_starts(judge, lab)]
            return self._ask_until(enough, judge, lab)

    def _once_it_starts(self, judge: Judge, lab: Lab) -> Answer:
        """The answer of a server that has started, where BAD's fault is that it does not."""
        return Answer(RIGHT, judge=LAUNCH)

    def _ask_until(self, enough: Enough, judge: Judge, lab: Lab) -> list[Answer]:
        answers = [self._ask_once(judge, lab)]
        while judge.repeats and not enough([answer.outcome for answer in answers]):
            if answers[-1].symptom == NO_ANSWER:  # the server may be gone
                break
            answers.append(self._ask_once(judge, lab))
        if not self.records and all(answer.outcome is RIGHT for answer in answers):
            for other in self.panel[1:]:
                if (answer := self._ask_once(other, lab)).outcome is WRONG:
                    return [answer]
        return answers

    def _ask_once(self, judge: Judge, lab: Lab) -> Answer:
        return self._if_like_bad(self._as_the_judge_says(judge, lab))

    def _as_the_judge_says(self, judge: Judge, lab: Lab) -> Answer:
        try:
            answer = judge.ask(lab.labelled({TURN: secrets.token_hex(6)}), self.fault)
        except ServerFailed as error:
            answer = judges.of_a_failure(error.record(), has_started=True)
        except Unanswered as error:
            outcome = WRONG if server_fault(error.record) else UNJUDGED  # type: ignore[arg-type]
            answer = replace(_not_judged(error), outcome=outcome, symptom=NO_ANSWER)
        except (BadInput, TooLong) as error:
            answer = _not_judged(error)
        return replace(answer, judge=judge.name)

    def _if_like_bad(self, answer: Answer) -> Answer:
        """A mixture that fails in another way than BAD says nothing of BAD's fault."""
        if answer.outcome is not WRONG or not self.fault or answer.symptom == self.fault.symptom:
            return answer
        if answer.symptom.startswith(NO_START):
            why = say("It does not start. {why}", why=answer.why or "")
        else:
            why = say("It fails in another way. {why}", why=answer.why or "")
        return replace(answer, outcome=UNJUDGED, why=why)


def engine_starts(run: Run) -> int:
    """How often the run has started an engine, whether or not that came up. Each has a log."""
    return len(list(run.path.glob("logs/*.log")))


def _not_judged(error: Exception) -> Answer:
    return Answer(UNJUDGED, as_sentence(clip(str(error), 400)))


def _ranges(mixture: Mixture) -> str:
    """The numbers that the list of changes shows, such as "1-10, 14"."""
    firsts = sorted(number + 1 for number in mixture if number - 1 not in mixture)
    lasts = sorted(number + 1 for number in mixture if number + 1 not in mixture)
    pairs = zip(firsts, lasts, strict=True)
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in pairs)


def tally(record: Any) -> str:
    """A start's answers, such as "1 wrong, 4 right"."""
    counts = Counter(record["answers"])
    if len(record["answers"]) == 1:
        return str(record["answers"][0])
    return ", ".join(f"{counts[each]} {each}" for each in Outcome if counts[each])


def _line(number: int, record: Any, is_stored: bool) -> str:
    when = "stored" if is_stored else seconds_label(record["seconds"])
    why = record["answer"]["why"]
    line = f"{number:3}. {record['name']}: {tally(record)} ({when})"
    return f"{line}. {clip(' '.join(why['text'].split()), 240)}" if why else line
