"""Recall after eviction: a needle must still be found when its prefix has left the GPU's cache."""

import math
from enum import StrEnum

from typing_extensions import TypedDict

from dsv4lab.base.files import Json
from dsv4lab.client import metrics
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import CACHED_SHARE, hit_cache, server_fault
from dsv4lab.conclusion import Conclusion, say, tokens_label
from dsv4lab.experiments import needle
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.prefill import failures, timing
from dsv4lab.lab import Lab
from dsv4lab.runs.records import UNANSWERED, Request
from dsv4lab.verdicts import Check

NAME = say("recall after eviction")
WEAK_TRIES = 3  # needles that a weak model gets, to find one before the eviction


class Source(StrEnum):
    """Where the prefix came from the second time. Records store these values."""

    CPU_TIER = "the CPU tier"
    RECOMPUTED = "recomputed"
    GPU_CACHE = "still in the GPU cache"
    UNKNOWN = "not reported"
    RESTARTED = "a restarted server"


LABELS = {
    Source.CPU_TIER: say("the CPU tier"),
    Source.RECOMPUTED: say("recomputed"),
    Source.GPU_CACHE: say("still in the GPU cache"),
    Source.UNKNOWN: say("not reported"),
    Source.RESTARTED: say("a restarted server"),
}


class Eviction(TypedDict, total=False):
    target_tokens: int
    evict_tokens: int
    outcome: str
    cold: str  # the needle's outcome before the eviction
    cold_s: float
    after: str  # and after it
    after_s: float
    cached_tokens: int | None
    flaw: str | None
    served_from: str  # a Source
    # Of all its requests
    asked: int
    unanswered: int
    lost: int
    error: str | None


def ask_around_an_eviction(lab: Lab) -> Eviction | None:
    """The record of the whole sequence. None if the profile plans none."""
    settings = LoadSettings.of(lab.profile)
    tokens = settings.prefill_tokens
    if not (tokens and settings.evict_tokens):
        return None

    def request(endpoint: Endpoint) -> Json:
        return dict(_run_sequence(lab, tokens, settings.evict_tokens))

    def is_settled(record: Eviction) -> bool:
        return record["served_from"] != Source.RESTARTED and not record.get("unanswered")

    question = {"target_tokens": tokens, "evict_tokens": settings.evict_tokens}
    record: Eviction = lab.measure("eviction", question, request, valid=is_settled)
    return record


def columns(record: Eviction) -> list[str]:
    """The keys of the record that its table shows."""
    names = ["target_tokens", "evict_tokens", "cold", "after", "cold_s", "after_s"]
    names += ["cached_tokens", "served_from", "flaw"]
    if record.get("unanswered"):
        names += ["asked", "unanswered", "lost", "error"]
    return names


def _run_sequence(lab: Lab, tokens: int, evict_tokens: int) -> Eviction:
    trial, first = _first_needle(lab, tokens)
    requests: list[Request] = [first]
    for turn in range(math.ceil(evict_tokens / tokens)):
        question = {"target_tokens": tokens, "evicts": first["id"], "repeat": turn}
        requests.append(timing.cold(lab, question, kind="evict"))
    with metrics.watching(lab.endpoint) as server_figures:
        again = needle.ask(lab, trial, cache="evicted")
    requests.append(again)

    errors = [request["error"] for request in requests if request["error"]]
    return Eviction(
        outcome="done",
        cached_tokens=again["cached_tokens"],
        cold=first["outcome"],
        cold_s=first["seconds"],
        after=again["outcome"],
        after_s=again["seconds"],
        flaw=first.get("flaw") or again.get("flaw"),
        served_from=_source(first, again, server_figures).value,
        asked=len(requests),
        unanswered=len(errors),
        lost=sum(map(server_fault, requests)),
        error=errors[0] if errors else None,
    )


def _first_needle(lab: Lab, tokens: int) -> tuple[needle.Trial, NeedleRecord]:
    """Ask a needle that was never asked, so that no stored answer of another start is reused."""
    for _ in range(WEAK_TRIES if lab.strength == "weak" else 1):
        trial = needle.Trial(tokens, 0.0, repeat=1000 + len(lab.run.records.of("needle")))
        record = needle.ask(lab, trial)
        if record["outcome"] != "wrong" or record.get("flaw"):
            break
    return trial, record


def _source(first: NeedleRecord, again: NeedleRecord, figures: metrics.ServerFigures) -> Source:
    """Where the needle's prefix came from, going by its usage or else by /metrics."""
    if first["start"] != again["start"]:
        return Source.RESTARTED
    if figures["cpu_tier_hit_tokens"]:
        return Source.CPU_TIER
    is_hit = hit_cache(again)
    if is_hit is None and figures["prefix_hit_rate"] is not None:
        is_hit = figures["prefix_hit_rate"] > CACHED_SHARE
    if is_hit is None:
        return Source.UNKNOWN
    return Source.GPU_CACHE if is_hit else Source.RECOMPUTED


def conclude(row: Eviction) -> Conclusion:
    lines = [
        say(
            "A needle asked again after {evicted} other tokens: {after} (cold: {cold}). Its "
            "prefix: {source}.",
            evicted=tokens_label(row["evict_tokens"]),
            after=row["after"],
            cold=row["cold"],
            source=LABELS[Source(row["served_from"])],
        )
    ]
    if row.get("unanswered"):
        lines.append(failures.unanswered(NAME, row["unanswered"], row["asked"], row["error"]))
    if flaw := row.get("flaw"):
        lines.append(say("One of its answers had {flaw}.", flaw=failures.flaw_label(flaw)))
    fault = bool(_was_forgotten(row) or flaw or row.get("lost"))
    missing = _why_it_shows_nothing(row)
    check = Check(NAME, planned=1, judged=0 if missing else 1, fault=fault, missing=missing)
    return Conclusion(lines, checks=[check])


def _was_forgotten(row: Eviction) -> bool:
    return row["cold"] == "pass" and row["after"] == "wrong"


def _why_it_shows_nothing(row: Eviction) -> str:
    """Why this row does not show whether an evicted prefix comes back intact. Empty if it does."""
    if row.get("unanswered") or row["after"] in UNANSWERED:
        return failures.REFUSED
    if row["served_from"] == Source.RESTARTED:
        return say("The server was restarted on the way. Run the stage again.")
    if row["served_from"] == Source.GPU_CACHE:
        return say("The prefix was not evicted. Raise load.evict_tokens.")
    if row["served_from"] == Source.UNKNOWN:
        return say("The server reports no cache hits. Set enable-prompt-tokens-details.")
    if row["after"] != "pass" and not _was_forgotten(row):
        return say("The needle was missed when cold, or cut off. Change load.prefill_tokens.")
    return ""
