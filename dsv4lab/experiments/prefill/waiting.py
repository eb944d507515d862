"""Isolation: how long a short request waits while the server reads someone else's long prompt."""

from statistics import median

from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import Conclusion, say, tokens_label
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.prefill import failures, timing
from dsv4lab.lab import Lab
from dsv4lab.runs.records import Timing
from dsv4lab.verdicts import Check

NAME = say("a short request behind a long one")


class Wait(failures.Failure, total=False):
    target_tokens: int  # of the long prompt
    alone_ttft_s: float | None  # of a short request on the idle server
    ttft_s: float | None  # of the one behind the long prompt. None if it came too late to wait
    long_ttft_s: float | None
    cache_hit: bool | None  # of the long prompt


def time_waits(lab: Lab) -> list[Wait]:
    """Time a short request behind a prompt of `load.isolation_tokens`, once for each repeat."""
    settings = LoadSettings.of(lab.profile)
    if not settings.isolation_tokens:
        return []
    answer_tokens = NeedleSettings.of(lab.profile).max_tokens
    waits = []
    for repeat in range(settings.prefill_repeats):
        question = {"target_tokens": settings.isolation_tokens, "repeat": repeat}
        waits.append(_row(timing.behind(lab, question, answer_tokens=answer_tokens)))
    return waits


def _row(record: Timing) -> Wait:
    row: Wait = {
        "target_tokens": record["target_tokens"],
        "alone_ttft_s": record["alone_ttft_s"],
        "ttft_s": record["ttft_s"],
        "long_ttft_s": record["long_ttft_s"],
        "error": record["error"],
        "cache_hit": hit_cache(record),
        **failures.error_columns(record),
    }
    if "flaw" in record:
        row["flaw"] = record["flaw"]
    return row


def conclude(waits: list[Wait], planned: int) -> Conclusion:
    """Judge the waits. Only a short request that met a cold prefill counts."""
    lines = failures.describe(NAME, waits, len(waits))
    counted = [wait for wait in waits if wait["ttft_s"] and not wait.get("cache_hit")]
    if counted:
        lines.append(
            say(
                "A short request waits {behind:.2f} s behind a prefill of {length} tokens, "
                "and {alone:.2f} s alone.",
                length=tokens_label(counted[0]["target_tokens"]),
                behind=median(wait["ttft_s"] or 0 for wait in counted),
                alone=median(wait["alone_ttft_s"] or 0 for wait in counted),
            )
        )
    missing = ""
    if any(wait.get("error") for wait in waits):
        missing = failures.REFUSED
    elif len(counted) < len(waits):
        missing = say(
            "Only {count} of {total} short requests arrived during a cold prefill. Raise "
            "load.isolation_tokens.",
            count=len(counted),
            total=len(waits),
        )
    check = Check(NAME, planned, len(counted), failures.show_a_fault(waits), missing)
    return Conclusion(lines, checks=[check])
