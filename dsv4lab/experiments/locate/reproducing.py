"""In a bug report: the guilty operator, and the round of requests in which it showed."""

from collections.abc import Iterator
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.experiments.locate import observations
from dsv4lab.experiments.locate.records import FOLDER, OBSERVED
from dsv4lab.report.bug_report import general
from dsv4lab.report.bug_report.symptom import Cause, FailedStage, Request, Symptom, went_wrong

STAGE = "locate"
MOST_FINDINGS = 6
UNSEEN = (
    "That operator is off. No answer was found to be wrong, so no script shows it from outside."
)


def at_fault(stage: FailedStage) -> list[Any]:
    """A notebook may have asked other requests before those that its conclusion is of."""
    asked = stage.results.fact("asked") if stage.name == STAGE else None
    if asked is None:
        return stage.records
    by_id = {record["id"]: record for record in stage.of("locate")}
    others = [record for record in stage.records if record["kind"] != "locate"]
    return [by_id[id] for id in asked if id in by_id] + others


def causes(stage: FailedStage) -> Iterator[Cause]:
    findings = stage.results.fact("findings") if stage.name == STAGE else None
    if not findings:
        return
    first = findings[0]
    lines = [f"{observations.about(first['operator'])}, in eager mode", ""]
    lines += map(_line, findings[:MOST_FINDINGS])
    if len(findings) > MOST_FINDINGS:
        lines.append(f"and {len(findings) - MOST_FINDINGS} more")
    lines += ["", "Distance: the largest relative error of a token, against float32 on the"]
    lines.append("operator's own inputs and the checkpoint's weights. Layers count from 0.")
    heading = "The first operator that differs from a float32 reference"
    yield Cause(heading, "\n".join(lines), title=f"in {first['operator']} ({first['condition']})")


def _line(finding: Json) -> str:
    where = f"{finding['operator']}, layer {finding['layer']}, {finding['condition']}"
    distance = f"distance {finding['distance']:g} (limit {finding['limit']:g})"
    return f"{where}: {distance}, from position {finding['token']}"


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    records = stage.of("locate")
    served = stage.results.fact("served")
    for record in filter(went_wrong, records):
        symptom = _of_a_wrong_round(stage, record, records[: records.index(record) + 1])
        symptom.settings = served
        yield symptom
    for record in records:
        if record["way"] == OBSERVED and observations.off(record["observation"]):
            expected = "Each operator agrees with a float32 reference, within its rounding."
            yield Symptom("wrong values", expected, UNSEEN, record, settings=served)


def _of_a_wrong_round(stage: FailedStage, record: Any, so_far: list[Any]) -> Symptom:
    """The rounds that share its prefix cache are sent before it."""
    sent = _alike(record, so_far, "way", "cache")
    place = next((n for n, each in enumerate(record["answers"]) if each["is_right"] is False), 0)
    body = _bodies(stage, record)[place]
    expected = record["answers"][place]["expected"]
    alike = _alike(record, stage.of("locate"), "way", "bodies", "after")
    symptom = general.of_a_request(stage, record, body, expected, alike)
    symptom.seen = []
    symptom.options = {
        "needs_cache_hit": len(sent) > 1 and bool(record["cached_tokens"]),
        "needs_drafts": record["needs"] == "drafts",
    }
    if not record["of_the_canary"]:
        symptom.rounds = [_as_text(stage, each) for each in sent]
        return symptom

    from dsv4lab.experiments.canary import reproducing as canary

    symptom.title = "logprobs differ from transformers"
    symptom.expected = "The tokens and the logprobs that transformers gives, which the script has."
    symptom.got = f"Other tokens or logprobs, in {record['round']}. The script prints them."
    symptom.rounds = [_as_the_canary(stage, each) for each in sent]
    symptom.judge = canary.judge_logprobs
    symptom.script_note = canary.FAR_BLOCKS.strip() if "placing" in record else ""
    return symptom


def _alike(record: Any, records: list[Any], *keys: str) -> list[Any]:
    return [each for each in records if all(each[key] == record[key] for key in keys)]


def _bodies(stage: FailedStage, record: Any) -> list[Json]:
    stored = files.read_json(stage.run.path / FOLDER / f"{record['bodies']}.json")
    return list(stored["requests"])


def _as_text(stage: FailedStage, record: Any) -> list[Request]:
    pairs = zip(_bodies(stage, record), record["answers"], strict=True)
    return [general.request_for(stage, record, body, each["expected"]) for body, each in pairs]


def _as_the_canary(stage: FailedStage, record: Any) -> list[Request]:
    from dsv4lab.experiments.canary import needles, probes
    from dsv4lab.experiments.canary.reproducing import request_of

    topk = stage.profile(record).model.overrides["index_topk"]
    items: list[needles.Needle | probes.Probe] = [*needles.every()]
    items += [probe for probe in probes.every() if probe.topk == topk]
    by_prompt = {item.prompt: item for item in items}
    salt = record.get("placing", "")
    prompts = [body["prompt"] for body in _bodies(stage, record) if "logprobs" in body]
    return [request_of(by_prompt[prompt], topk, salt) for prompt in prompts]
