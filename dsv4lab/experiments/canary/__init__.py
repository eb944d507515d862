"""The canary: does this GPU, image, patches and flags compute DeepSeek-V4 correctly?

    result = canary.examine(lab)
    lab.conclude(canary.conclude(result))

The canary is a small DeepSeek-V4 whose right logprobs are known. On a sound stack, the served
logprobs lie about 0.05 from those, and a mean of over 0.15 fails. The same needles are asked in
ways that each add one part of the engine. So if they are right one at a time, and 1.2 away when
asked all at once, the verdict names batching, and the patches and flags to try.

starts.py has the order of asking, groups.py the limits, and findings.py the suspects.
"""

from collections.abc import Iterator
from typing import TypedDict

from dsv4lab import verdicts
from dsv4lab.conclusion import Badge, Conclusion, Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.canary import coverage, findings, groups
from dsv4lab.experiments.canary.exhibits import gib_label, listing, readings, show, table
from dsv4lab.experiments.canary.findings import CanaryFinding
from dsv4lab.experiments.canary.records import DRAFTED
from dsv4lab.experiments.canary.stage import CanarySettings
from dsv4lab.experiments.canary.starts import CanaryResult, examine, serving
from dsv4lab.server import engines, patching
from dsv4lab.verdicts import Check

__all__ = ["conclude", "examine", "listing", "readings", "serving", "show", "table"]


class ListedFinding(TypedDict):
    check: str
    part: str | None
    message: str


class Summary(TypedDict):
    """What `dsv4lab canary --json` prints."""

    needles: dict[str, int]  # found, asked
    top5_error: float | None
    probes: dict[str, int]  # right, asked
    reached_bytes: int
    findings: list[ListedFinding]
    defects: list[Sentence]
    not_covered: list[Sentence]


def conclude(result: CanaryResult) -> Conclusion:
    """Give the verdict. Its facts are a `Summary`."""
    profile = result.lab.profile
    every_finding = list(findings.of(result))
    defects = [defect.sentence for defect in patching.known_defects(profile)]
    is_forced = profile.engine.ignore_preflight
    if defects and not is_forced:
        # The launch would be refused, and by then the weights would have been downloaded.
        every_finding.append(CanaryFinding("known defects", defects))
    faults = [line for finding in every_finding if finding.is_fault for line in finding.lines]
    checks = [Check.fact(say("the canary's server"), not faults), *coverage.of(result)]
    verdict = verdicts.decide(checks)
    summary = _summary(result, every_finding, defects, checks)

    if verdict == verdicts.PASSED:
        lines = list(_what_held(result, summary))
    elif verdict == verdicts.FAILED:
        lines = [say("The canary fails."), *faults]
    else:
        lines = [say("The canary found no fault, and could not examine all that it planned.")]
    stops_a_run = CanarySettings.of(profile).required and "command" not in result.lab.run.read()
    if verdict != verdicts.PASSED and stops_a_run:
        lines.append(say("To go on all the same, pass --force."))
    python = engines.find(profile.engine)
    emulated_gpu = engines.describe(python).get("emulated") if python else None
    if emulated_gpu:
        lines.append(say("The {gpu} was emulated: no AMD GPU and no AITER ran.", gpu=emulated_gpu))
    warnings = defects if is_forced else []
    badges = [Badge(name="canary", status=verdict)]
    return Conclusion(lines, warnings, checks=checks, badges=badges, facts=dict(summary))


def _summary(
    result: CanaryResult,
    every_finding: list[CanaryFinding],
    defects: list[Sentence],
    checks: list[Check],
) -> Summary:
    needle_records = groups.of_needles(result.records)
    probe_records = groups.of_probes(result.records)
    return Summary(
        needles={"found": stats.Cell(needle_records).passed, "asked": len(needle_records)},
        top5_error=groups.top5_error(result.records),
        probes={"right": stats.Cell(probe_records).passed, "asked": len(probe_records)},
        reached_bytes=result.reached_bytes,
        findings=[
            ListedFinding(check=finding.check, part=finding.part, message=" ".join(finding.lines))
            for finding in every_finding
        ],
        defects=defects,
        not_covered=_not_covered(checks),
    )


def _not_covered(checks: list[Check]) -> list[Sentence]:
    """What the verdict says nothing of, because it does not apply or was not judged."""
    return [
        say("Not covered: {what}. {why}", what=check.name, why=check.not_applying or check.missing)
        for check in checks
        if check.verdict in (verdicts.SKIPPED, verdicts.NOT_JUDGED)
    ]


def _what_held(result: CanaryResult, summary: Summary) -> Iterator[Sentence]:
    yield say(
        "The canary passes: {found} of {asked} needles, and a top-5 error of {error:.2f}.",
        error=summary["top5_error"] or 0.0,
        **summary["needles"],
    )
    yield say("{right} of {asked} probes read as they should.", **summary["probes"])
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
