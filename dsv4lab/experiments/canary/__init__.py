"""The canary: does this GPU, image, patches and flags compute DeepSeek-V4 correctly?

This module reads its answers: which part is suspect, what to try, and what was not seen.
"""

from collections.abc import Iterator
from typing import NamedTuple

from dsv4lab import verdicts
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, Sentence, clip, lengths_label, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.canary import checks, coverage, exhibits, probes, starts
from dsv4lab.experiments.canary.asking import ALONE, CACHED, DRAFTED, FAR, LOW, NEAR, TOGETHER
from dsv4lab.experiments.canary.checks import Group, NeedleCheck, ProbeCheck
from dsv4lab.experiments.canary.exhibits import TEXT, gib_label
from dsv4lab.experiments.canary.records import CanaryRecord
from dsv4lab.experiments.canary.stage import CanarySettings
from dsv4lab.experiments.canary.starts import Result
from dsv4lab.profile import Profile
from dsv4lab.server import engines, patching
from dsv4lab.verdicts import Check

examine, serving = starts.examine, starts.serving
show, table, readings, listing = exhibits.show, exhibits.table, exhibits.readings, exhibits.listing
# vLLM 0.20.1's top-k for CUDA misreads a batch's padded scores. A multiple of this has no padding.
PADDED_ROW_TOKENS = 1024
PARTS = files.data_beside(__file__, "parts.yaml")
# Each of these ways of asking adds one thing to those before it.
ADDED_PARTS = {
    CACHED: "prefix cache",
    TOGETHER: "batching",
    LOW: "indexer",
    NEAR: "cache layout",
    FAR: "far blocks",
    DRAFTED: "speculation",
}


class Finding(NamedTuple):
    """Something that is wrong, or that keeps a part from being judged."""

    check: str
    lines: list[Sentence]
    part: str | None = None  # only the first failure names one
    is_fault: bool = True


def _suspect(first: Group, every: list[Group]) -> str | None:
    """The part to suspect, from the simplest check that failed. None if no part stands out."""
    if first.name in ADDED_PARTS:
        return ADDED_PARTS[first.name]
    if isinstance(first, ProbeCheck):
        return str(probes.KINDS[first.token]["part"])
    if not first.selects:
        return "decode" if first.starts_well else "prefill"
    alone = [check for check in every if check.name == ALONE and isinstance(check, NeedleCheck)]
    if not any(check.passed for check in alone):
        return None
    return "indexer in decode" if first.starts_well else "indexer"


def _typed(value: object) -> str:
    return "null" if value is None else str(value).lower()


def _advice(name: str, profile: Profile) -> Iterator[Sentence]:
    """Why a part is suspect, and the patches and flags to try."""
    part, survey, flags = PARTS[name], patching.plan(profile), profile.engine.flags
    built = [id for id in part["patches"] if survey and id in survey.built]
    unbuilt = [id for id in part["patches"] if id not in built]
    needed = [id for id in unbuilt if survey and survey.findings[id].status == "needed"]
    review = [id for id in unbuilt if survey and survey.findings[id].status == "review"]
    changes = {flag: value for flag, value in part["flags"].items() if flags.get(flag) != value}
    length = profile.engine.max_model_len or 0
    if name == "batching" and length % PADDED_ROW_TOKENS:
        changes = {"max-model-len": length + -length % PADDED_ROW_TOKENS} | changes
    settings = [f"engine.flags.{flag}={_typed(value)}" for flag, value in changes.items()]
    yield say(part["suspicion"])
    lists = {"needed": needed, "review": review, "built": built, "settings": settings}
    for lead, names in lists.items():
        if names:
            yield say("{lead} {names}.", lead=say(TEXT[lead]), names=", ".join(names))


def _wrong(check: Group) -> Sentence:
    way = exhibits.way_of(check.records[0])
    if isinstance(check, ProbeCheck):
        about = say(probes.KINDS[check.token]["about"])
        values = ", ".join(f"{reading:.2f}" for reading in check.records[0]["readings"])
        return say(
            "Asked {check}, the probe of {probe} read {readings}, where 1 is right. The first "
            "reading is the prefill's.",
            check=way,
            probe=about,
            readings=values,
        )
    facts: Json = {"check": way, "lengths": lengths_label(check.lengths)}
    facts.update(found=check.found, asked=len(check.records))
    facts.update(error=check.mean_error, first=check.prefill_error or 0.0, worst=check.worst_error)
    return say(
        "Asked {check} at {lengths} tokens, it found {found} of {asked} keys, with a top-5 "
        "error of {error:.2f} ({first:.2f} on the first token, {worst:.2f} on the worst "
        "needle).",
        **facts,
    )


def findings(result: Result) -> Iterator[Finding]:
    """Everything that is wrong, the most basic first."""
    if failure := result.failure:
        diagnosis = failure["diagnosis"]
        facts = {"kind": diagnosis["kind"], "what": failure["what"], "fix": diagnosis["fix"] or ""}
        evidence = " ".join(diagnosis["evidence"][-3:])
        lines = [
            say(
                "The canary's server failed ({kind}). {what} {evidence} {fix}",
                evidence=evidence,
                **facts,
            )
        ]
        part = ADDED_PARTS[FAR] if result.lost_at_bytes else None
        if part:
            lines.append(
                say(
                    "It was lost while it answered in blocks beyond {distance}.",
                    distance=gib_label(result.lost_at_bytes),
                )
            )
            lines += _advice(part, result.lab.profile)
        yield Finding("server", lines, part)
    answered = [record for record in result.records if not record["error"]]
    if errors := [error for record in result.records if (error := record["error"])]:
        line = say(
            "Requests with no answer: {count}. The first: {error}",
            count=len(errors),
            error=clip(errors[0], 300),
        )
        yield Finding("answers", [line], is_fault=any(map(coverage.is_lost, result.records)))
    if not all(record["step_errors"] for record in answered):
        yield Finding(
            "logprobs",
            [say("The server gave no logprobs, so its answers cannot be judged.")],
            is_fault=False,
        )
    if misread := [r for r in answered if r["prompt_tokens"] != r["expected_tokens"]]:
        expected, served = misread[0]["expected_tokens"], str(misread[0]["prompt_tokens"])
        line = say(
            "A prompt of {expected} tokens was read as {served}, so suspect the tokenizer.",
            expected=expected,
            served=served,
        )
        yield Finding("tokens", [line], "tokenizer")
        return
    yield from _failed_checks(result, checks.judged(answered))
    if misplaced := checks.misplaced(answered):
        yield Finding(misplaced[0]["check"], [coverage.misplaced_line(result)], is_fault=False)
    if checks.lacks_drafts(answered):
        yield Finding(
            DRAFTED,
            [
                say(
                    "/metrics is missing or shows no accepted draft, though the probes' "
                    "drafts should be right. So speculation does not work, or was not "
                    "examined."
                )
            ],
            is_fault=False,
        )


def _failed_checks(result: Result, answered: list[CanaryRecord]) -> Iterator[Finding]:
    every = checks.grouped(answered)
    failed = [check for check in every if not check.passed]
    if not failed:
        return
    first, part = failed[0], _suspect(failed[0], every)
    lines = [_wrong(first)]
    if isinstance(first, NeedleCheck):
        lines.append(say("Rounding gives about 0.05."))
    if part:
        lines += _advice(part, result.lab.profile)
    yield Finding(first.name, lines, part)
    yield from (Finding(check.name, [_wrong(check)]) for check in failed[1:])


def conclude(result: Result) -> Conclusion:
    """Give the verdict. Its facts are what `dsv4lab canary --json` prints."""
    profile, records = result.lab.profile, result.records
    found = list(findings(result))
    defects = [defect.sentence for defect in patching.known_defects(profile)]
    forced = profile.engine.ignore_preflight
    if defects and not forced:
        # The launch would be refused, and by then the weights would have been downloaded.
        found.append(Finding("known defects", defects))
    faults = [line for finding in found if finding.is_fault for line in finding.lines]
    made = [Check.fact(say("the canary's server"), not faults), *coverage.of(result)]
    verdict = verdicts.decide(made)
    needled = checks.of_needles(records)
    probed = [record for record in records if "probe" in record]
    listed = [{"check": f.check, "part": f.part, "message": " ".join(f.lines)} for f in found]
    facts: Json = {
        "needles": {"found": stats.Cell(needled).passed, "asked": len(needled)},
        "top5_error": checks.top5_error(records),
        "probes": {"right": stats.Cell(probed).passed, "asked": len(probed)},
        "reached_bytes": result.reached_bytes,
        "findings": listed,
        "defects": defects,
        "not_covered": not_covered(made),
    }
    if verdict == verdicts.PASSED:
        lines = list(_what_held(result, facts))
    elif verdict == verdicts.FAILED:
        lines = [say("The canary fails."), *faults]
    else:
        lines = [say("The canary found no fault, and could not examine all that it planned.")]
    stops_a_run = CanarySettings.of(profile).required and "command" not in result.lab.run.read()
    if verdict != verdicts.PASSED and stops_a_run:
        lines.append(say("To go on all the same, pass --force."))
    python = engines.find(profile.engine)
    if emulated := python and engines.describe(python).get("emulated"):
        lines.append(say("The {gpu} was emulated: no AMD GPU and no AITER ran.", gpu=emulated))
    badges = [{"name": "canary", "status": verdict}]
    return Conclusion(lines, defects if forced else [], checks=made, badges=badges, facts=facts)


def not_covered(made: list[Check]) -> list[Sentence]:
    """What the verdict says nothing of, because it does not apply or was not judged."""
    return [
        say("Not covered: {what}. {why}", what=check.name, why=check.not_applying or check.missing)
        for check in made
        if check.verdict in (verdicts.SKIPPED, verdicts.NOT_JUDGED)
    ]


def _what_held(result: Result, facts: Json) -> Iterator[Sentence]:
    yield say(
        "The canary passes: {found} of {asked} needles, and a top-5 error of {error:.2f}.",
        error=facts["top5_error"],
        **facts["needles"],
    )
    yield say("{right} of {asked} probes read as they should.", **facts["probes"])
    if result.reached_bytes:
        yield say(
            "The answers are also right in blocks that lie beyond {distance} of the KV pool.",
            distance=gib_label(result.reached_bytes),
        )
    if any(record["check"] == DRAFTED for record in result.records):
        yield say("With speculation the answers are the same, and drafts were accepted.")
    yield say(
        "The canary tried no prompt beyond {tokens:,} tokens, no load from a CPU tier, no "
        "sampling and no tool call.",
        tokens=coverage.longest_tokens(result.records),
    )
