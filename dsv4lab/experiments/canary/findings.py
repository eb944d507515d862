"""Reads the canary's answers: what is wrong, which part of the engine to suspect, what to try."""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, clip, lengths_label, say
from dsv4lab.experiments.canary import coverage, groups, probes
from dsv4lab.experiments.canary.exhibits import gib_label, way_of
from dsv4lab.experiments.canary.groups import Group, NeedleGroup, ProbeGroup
from dsv4lab.experiments.canary.records import (
    ALONE,
    CACHED,
    DRAFTED,
    FAR,
    LOW,
    NEAR,
    TOGETHER,
    CanaryRecord,
)
from dsv4lab.experiments.canary.starts import CanaryResult
from dsv4lab.profile import Profile
from dsv4lab.runs.records import Failure
from dsv4lab.server import patching


class EnginePart(TypedDict):
    """An entry of parts.yaml."""

    suspicion: str
    patches: list[str]
    flags: Json


PARTS: dict[str, EnginePart] = files.data_beside(__file__, "parts.yaml")
# The part that each way of asking adds to those before it.
ADDED_PARTS = {
    CACHED: "prefix cache",
    TOGETHER: "batching",
    LOW: "indexer",
    NEAR: "cache layout",
    FAR: "far blocks",
    DRAFTED: "speculation",
}
# vLLM 0.20.1's top-k for CUDA misreads a batch's padded scores. A multiple of this has no padding.
PADDED_ROW_TOKENS = 1024


class CanaryFinding(NamedTuple):
    """Something that is wrong, or that keeps a part from being judged."""

    check: str  # a way of asking, or else what was looked at, such as "server"
    lines: list[Sentence]
    part: str | None = None  # to suspect. Only the first failure names one
    is_fault: bool = True


def of(result: CanaryResult) -> Iterator[CanaryFinding]:
    """Everything that is wrong, the most basic first."""
    if result.failure:
        yield _server_failed(result, result.failure)
    answered = [record for record in result.records if not record["error"]]
    if unanswered := [record for record in result.records if record["error"]]:
        line = say(
            "Requests with no answer: {count}. The first: {error}",
            count=len(unanswered),
            error=clip(str(unanswered[0]["error"]), 300),
        )
        yield CanaryFinding("answers", [line], is_fault=any(map(coverage.is_lost, result.records)))
    if not all(record["step_errors"] for record in answered):
        yield CanaryFinding("logprobs", [coverage.NO_LOGPROBS], is_fault=False)
    if misread := [r for r in answered if r["prompt_tokens"] != r["expected_tokens"]]:
        line = say(
            "A prompt of {expected} tokens was read as {served}, so suspect the tokenizer.",
            expected=misread[0]["expected_tokens"],
            served=str(misread[0]["prompt_tokens"]),
        )
        yield CanaryFinding("tokens", [line], "tokenizer")
        return
    yield from _failed_groups(result.lab.profile, groups.judged(answered))
    if misplaced := groups.misplaced(answered):
        line = coverage.misplaced_line(result)
        yield CanaryFinding(misplaced[0]["check"], [line], is_fault=False)
    if groups.lacks_drafts(answered):
        yield CanaryFinding(DRAFTED, [coverage.NO_DRAFTS], is_fault=False)


def _server_failed(result: CanaryResult, failure: Failure) -> CanaryFinding:
    diagnosis = failure["diagnosis"]
    failed = say(
        "The canary's server failed ({kind}). {what} {evidence} {fix}",
        kind=diagnosis["kind"],
        what=failure["what"],
        evidence=" ".join(diagnosis["evidence"][-3:]),
        fix=diagnosis["fix"] or "",
    )
    if not result.lost_at_bytes:
        return CanaryFinding("server", [failed])
    where = say(
        "It was lost while it answered in blocks beyond {distance}.",
        distance=gib_label(result.lost_at_bytes),
    )
    part = ADDED_PARTS[FAR]
    return CanaryFinding("server", [failed, where, *_advice(part, result.lab.profile)], part)


def _failed_groups(profile: Profile, records: list[CanaryRecord]) -> Iterator[CanaryFinding]:
    every_group = groups.grouped(records)
    failed = [group for group in every_group if not group.passed]
    if not failed:
        return
    simplest, *others = failed
    lines = [_what_went_wrong(simplest)]
    if isinstance(simplest, NeedleGroup):
        lines.append(say("Rounding gives about 0.05."))
    part = _suspect(simplest, every_group)
    if part:
        lines += _advice(part, profile)
    yield CanaryFinding(simplest.way, lines, part)
    for group in others:
        yield CanaryFinding(group.way, [_what_went_wrong(group)])


def _what_went_wrong(group: Group) -> Sentence:
    way = way_of(group.records[0])
    if isinstance(group, ProbeGroup):
        return say(
            "Asked {check}, the probe of {probe} read {readings}, where 1 is right. The first "
            "reading is the prefill's.",
            check=way,
            probe=probes.about(group.token),
            readings=", ".join(f"{reading:.2f}" for reading in group.records[0]["readings"]),
        )
    return say(
        "Asked {check} at {lengths} tokens, it found {found} of {asked} keys, with a top-5 "
        "error of {error:.2f} ({first:.2f} on the first token, {worst:.2f} on the worst "
        "needle).",
        check=way,
        lengths=lengths_label(group.lengths),
        found=group.num_found,
        asked=len(group.records),
        error=group.mean_error,
        first=group.prefill_error or 0.0,
        worst=group.worst_error,
    )


def _suspect(failed: Group, every_group: list[Group]) -> str | None:
    """The part to suspect, from the simplest group that failed. None if no part stands out."""
    if failed.way in ADDED_PARTS:
        return ADDED_PARTS[failed.way]
    if isinstance(failed, ProbeGroup):
        return probes.KINDS[failed.token]["part"]
    if not failed.selects:
        return "decode" if failed.is_wrong_only_in_decode else "prefill"
    alone = [group for group in every_group if group.way == ALONE]
    if not any(isinstance(group, NeedleGroup) and group.passed for group in alone):
        return None  # no shorter needle shows that the rest of the model is right
    return "indexer in decode" if failed.is_wrong_only_in_decode else "indexer"


def _advice(part: str, profile: Profile) -> Iterator[Sentence]:
    """Why a part is suspect, and the patches and flags to try."""
    yield say(PARTS[part]["suspicion"])
    needed, to_review, built = _patches_in(part, profile)
    lists = [
        (say("Try these patches, which are needed and not built:"), needed),
        (say("Look at these patches, which could not be judged on this vLLM:"), to_review),
        (say("These patches run in that part:"), built),
        (say("Try these settings, one at a time:"), _settings_around(part, profile)),
    ]
    for lead, names in lists:
        if names:
            yield say("{lead} {names}.", lead=lead, names=", ".join(names))


def _patches_in(part: str, profile: Profile) -> tuple[list[str], list[str], list[str]]:
    """A part's patches: those that are needed and not built, those to review, and those built."""
    survey = patching.plan(profile)
    if not survey:
        return [], [], []
    built = [id for id in PARTS[part]["patches"] if id in survey.built]
    unbuilt = [id for id in PARTS[part]["patches"] if id not in built]
    needed = [id for id in unbuilt if survey.findings[id].status == "needed"]
    to_review = [id for id in unbuilt if survey.findings[id].status == "review"]
    return needed, to_review, built


def _settings_around(part: str, profile: Profile) -> list[str]:
    """The settings that go around a part, as --set takes them."""
    changes: Json = {}
    length = profile.engine.max_model_len or 0
    if part == ADDED_PARTS[TOGETHER] and length % PADDED_ROW_TOKENS:
        changes["max-model-len"] = (length // PADDED_ROW_TOKENS + 1) * PADDED_ROW_TOKENS
    for flag, value in PARTS[part]["flags"].items():
        if profile.engine.flags.get(flag) != value:
            changes[flag] = value
    return [f"engine.flags.{flag}={_as_typed(value)}" for flag, value in changes.items()]


def _as_typed(value: object) -> str:
    return "null" if value is None else str(value).lower()
