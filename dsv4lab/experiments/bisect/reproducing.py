"""A bisection in a bug report: BAD's fault, and the changes that are guilty of it."""

import itertools
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import logprobs
from dsv4lab.client.logprobs import Step
from dsv4lab.conclusion import clip
from dsv4lab.experiments.bisect import bisecting, fixes, judges, starting, storing
from dsv4lab.experiments.bisect.evidence import WRONG
from dsv4lab.experiments.bisect.own_judges import Command
from dsv4lab.report.bug_report import general
from dsv4lab.report.bug_report.runner import Asked, CannotTell, Wrong
from dsv4lab.report.bug_report.symptom import Cause, FailedStage, Request, Symptom

AT_FAULT = {bisecting.STAGE: "BAD", fixes.STAGE: fixes.NAMES[0]}  # the mixture that is the run's
IN_VLLMS_WORDS = {"engine.flags.": "--", "engine.env.": "$", "model.overrides.": "config.json's "}
OF_OUR_CODE = ("patches.kernels", "patches.pack", "patches.gemm_tables", "patches.enable.")
SETTINGS = ("model.", "engine.", "patches.", "stack.", "requests.")
CACHING = "enable-prefix-caching"
LARGEST_BLOCK = 256  # tokens. The prefix cache holds whole blocks
NOT_VLLMS = "The guilty change is a patch, so this may be no fault of vLLM's."


def at_fault(stage: FailedStage) -> list[Any]:
    """The records of BAD's starts. Each start's own come just before the one that sums it up."""
    if stage.name not in AT_FAULT:
        return stage.records
    kept = []
    of_this_start = []
    for record in stage.records:
        of_this_start.append(record)
        if record["kind"] == starting.KIND:
            is_by_the_judge = record["answer"]["judge"] == stage.results.fact("judge")
            if record["name"] == AT_FAULT[stage.name] and is_by_the_judge:
                kept += of_this_start
            of_this_start = []
    return kept


def causes(stage: FailedStage) -> Iterator[Cause]:
    changes = stage.results.fact("changes") if stage.name == bisecting.STAGE else None
    if not changes:
        return
    lines = [f"{_name(each)}: {_value(each['good'])} -> {_value(each['bad'])}" for each in changes]
    outcomes = stage.results.fact("starts_with_the_fault") or []
    count = len(stage.results.fact("differences") or changes)
    lines += ["", f"Differences from a launch that is right: {count}."]
    lines.append(f"Starts with this change: {len(outcomes)}. Wrong: {outcomes.count('wrong')}.")
    if stage.results.fact("profile_is_right"):
        lines.append("With only this undone, the fault is gone.")
    cause = Cause("The guilty change, by bisection (right -> wrong)", "\n".join(lines))
    flags = [each for each in changes if each["key"].startswith(("engine.flags.", "engine.env."))]
    if len(flags) == len(changes) <= 2 and all(each["bad"] is not None for each in flags):
        cause.title = "with " + " and ".join(_name(each).lstrip("$") for each in flags)
    if any(map(_is_a_patch, changes)):
        cause.warning = NOT_VLLMS
    yield cause


def _name(change: Json) -> str:
    key: str = change["key"]
    for prefix, words in IN_VLLMS_WORDS.items():
        if key.startswith(prefix):
            return words + key.removeprefix(prefix)
    if key.startswith("patches.skip."):
        return f"leaving out dsv4lab's fix {key.rpartition('.')[2]}"
    return key


def _value(value: object) -> str:
    return clip(storing.written(value), 300)


def _is_a_patch(change: Json) -> bool:
    is_a_file = not change["key"].startswith(SETTINGS)
    return bool(change["bad"]) and (is_a_file or change["key"].startswith(OF_OUR_CODE))


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    if stage.name not in AT_FAULT:
        return
    for record in stage.wrong("replay")[:1]:
        yield _of_a_replay(stage, record)
    if stage.of("fingerprint") and stage.kept(stage.name, judges.BASELINE):
        yield from _of_a_fingerprint(stage)
    if stage.results.fact("judge") == Command.name:
        yield from _of_a_command(stage)


def _of_a_command(stage: FailedStage) -> Iterator[Symptom]:
    """The run has only the command's verdict, and none of its requests."""
    for launch, start in itertools.pairwise(stage.of("launch", starting.KIND)):
        if launch["kind"] == "launch" and WRONG in start.get("answers", ()):
            got = start["answer"]["why"]["text"]
            yield Symptom("the reporter's own check fails", "It exits with 0.", got, launch)


def _of_a_replay(stage: FailedStage, record: Any) -> Symptom:
    """The requests before it are sent too, since the fault may need what they left behind."""
    replayed = stage.of("replay")
    alike = [each for each in replayed if each["body"] == record["body"]]
    symptom = general.of_a_request(stage, record, record["body"], record["expected"], alike)
    earlier = [
        each
        for each in replayed
        if each[judges.TURN] == record[judges.TURN] and each["place"] < record["place"]
    ]
    rounds = [[general.request_for(stage, r, r["body"], r["expected"])] for r in earlier]
    symptom.rounds = rounds + symptom.rounds
    symptom.options["needs_cache_hit"] = bool(earlier) and _hit_the_cache(stage, record, earlier)
    return symptom


def _hit_the_cache(stage: FailedStage, record: Any, earlier: list[Any]) -> bool:
    """By default vLLM's replies do not say. A long prompt that is sent again has a hit."""
    if record.get("cached_tokens") is not None:
        return bool(record["cached_tokens"])
    if stage.profile(record).engine.flags.get(CACHING) is False:
        return False
    guilty = [change["key"] for change in stage.results.fact("changes") or ()]
    is_long = (record.get("prompt_tokens") or 0) > LARGEST_BLOCK
    is_repeated = any(each["body"] == record["body"] for each in earlier)
    return f"engine.flags.{CACHING}" in guilty or (is_long and is_repeated)


def _of_a_fingerprint(stage: FailedStage) -> Iterator[Symptom]:
    """The texts of the length at which BAD lies farthest from GOOD."""
    from dsv4lab.experiments.accuracy import comparing, fingerprint
    from dsv4lab.experiments.accuracy.stage import AccuracySettings

    good = fingerprint.load(stage.run.path / stage.name / judges.BASELINE)
    bad = fingerprint.of_records(stage.of("fingerprint"))
    requests: dict[str, list[Request]] = {}
    gaps: dict[str, list[float]] = {}
    for length, text in fingerprint.texts(AccuracySettings.of(stage.run.profile).lengths):
        name = files.digest(text)
        if name in good.items and name in bad.items:
            right, wrong = (_written(each.items[name].alone) for each in (good, bad))
            body = {"prompt": text, "max_tokens": len(right), "temperature": 0}
            expect = {"steps": [list(step) for step in right]}
            requests.setdefault(length, []).append(
                Request(body | {"logprobs": logprobs.TOP}, expect)
            )
            gaps.setdefault(length, []).extend(distances(right, wrong))
    if not gaps:
        return
    length = max(gaps, key=lambda each: fmean(gaps[each]))
    distance = fmean(gaps[length])
    if distance <= fingerprint.noise(good) * comparing.NOISE_FACTOR:
        return
    for request in requests[length]:
        request.expect["right_below"] = distance * judges.Fingerprint.HARMLESS_SHARE
        request.expect["wrong_above"] = distance * judges.Fingerprint.FAULTY_SHARE
    yield Symptom(
        "logprobs move",
        expected="The top-5 logprobs of the launch that is right, which the script has.",
        got=f"They lie {distance:.3f} from those on average, over {len(gaps[length])} steps.",
        record=stage.of("fingerprint")[0],
        rounds=[[request] for request in requests[length]],
        judge=judge_distance,
        asked="A few texts are continued greedily, by a launch that is right and by this one.",
        script_note="Its reference is from the reporter's hardware, and yours may round otherwise.",
    )


def _written(trace: Any) -> list[Step]:
    return [*trace.prefill[-1:], *trace.decode]


def judge_distance(asked: list[Asked]) -> Iterator[Wrong]:
    """Right logprobs lie near those that a sound launch gave."""
    gaps = []
    for each in asked:
        right = [Step(*step) for step in each.expect["steps"]]
        gaps += distances(right, logprobs.steps_in(each.reply))
    if not gaps:
        raise CannotTell("the server gave no logprobs")
    why = f"the logprobs lie {fmean(gaps):.3f} from those of the launch that was right"
    if fmean(gaps) > asked[0].expect["wrong_above"]:
        yield Wrong(why)
    elif fmean(gaps) > asked[0].expect["right_below"]:
        raise CannotTell(f"{why}, which shows neither the fault nor its absence")


def distances(right: list[Step], served: list[Step]) -> list[float]:
    """The distance at each step, until the two write different tokens."""
    gaps = []
    for ours, theirs in zip(right, served, strict=False):
        gaps.append(logprobs.distance(ours, theirs))
        if ours.token != theirs.token:
            break
    return gaps
