"""What the canary planned to examine and what it did, as the checks that decide its verdict.

A part that the profile asks for and that was not reached is not judged. One that the profile does
not ask for is listed.
"""

import re
from collections.abc import Iterator

from dsv4lab.client.reply import hit_cache, server_fault
from dsv4lab.conclusion import Sentence, clip, lengths_label, say
from dsv4lab.experiments.canary import groups, probes
from dsv4lab.experiments.canary.exhibits import gib_label, way_of
from dsv4lab.experiments.canary.groups import NeedleGroup
from dsv4lab.experiments.canary.needles import LOW_TOPK
from dsv4lab.experiments.canary.records import (
    ALONE,
    CACHED,
    DRAFTED,
    FAR,
    LOW,
    NEAR,
    TOGETHER,
    CanaryRecord,
    WayName,
)
from dsv4lab.experiments.canary.stage import CanarySettings
from dsv4lab.experiments.canary.starts import CanaryResult
from dsv4lab.profile import Profile
from dsv4lab.server import canary_fitting
from dsv4lab.verdicts import Check

END_OF_32_BITS = 2 << 30
# Failures of a start that say nothing of whether the engine takes a value.
ACCIDENTS = (
    *("port_in_use", "gpu_memory_busy", "out_of_memory", "shm_exhausted", "disk_full", "no_gpu"),
    *("build_lock", "engine_timeout", "distributed_init", "not_generating", "unknown"),
)
NAN = re.compile(r"Out of range float|\bnan\b", re.IGNORECASE)  # vLLM answers 400 to its own NaN
NOT_REACHED = say("The canary stopped before that.")
NO_LOGPROBS = say("The server gave no logprobs, so its answers cannot be judged.")
NO_DRAFTS = say(
    "/metrics is missing or shows no accepted draft, though the probes' drafts should be right. "
    "So speculation does not work, or was not examined."
)


def is_lost(record: CanaryRecord) -> bool:
    """Whether a request got no answer by the server's fault."""
    return server_fault(record) or bool(NAN.search(record["error"] or ""))


def longest_tokens(records: list[CanaryRecord]) -> int:
    return max((record["expected_tokens"] for record in groups.of_needles(records)), default=0)


def of(result: CanaryResult) -> list[Check]:
    """A check for each group that was asked, and for each part that was not."""
    return [
        *(_of_a_group(group, result) for group in groups.grouped(result.records)),
        *left_out(result.lab.profile),
        *_lengths(result),
        *_cache_and_batch(result),
        *_low_topk(result),
        *_far_blocks(result),
        *_speculation(result),
    ]


def _of_a_group(group: groups.Group, result: CanaryResult) -> Check:
    records = group.records
    way = way_of(records[0])
    if isinstance(group, NeedleGroup):
        lengths = lengths_label(group.lengths)
        name = say("needles of {lengths} tokens, {way}", lengths=lengths, way=way)
    else:
        name = say("the probe of {probe}, {way}", probe=probes.about(group.token), way=way)
    judged = groups.judged(records)
    errors = [str(record["error"]) for record in records if record["error"]]
    missing = ""
    if errors:
        missing = say("The first error: {error}", error=clip(errors[0], 300))
    elif len(judged) < len(records):
        missing = NO_LOGPROBS
    elif groups.misplaced(records):
        missing = misplaced_line(result)
    fault = not groups.all_pass(judged) or any(map(is_lost, records))
    return Check.on(name, records, judged=len(judged), fault=fault, missing=missing)


def misplaced_line(result: CanaryResult) -> Sentence:
    return say(
        "The server's log does not show that blocks lay where the canary asked, so the KV "
        "pool was not examined up to {distance}. That needs the patch block_placement, which "
        "needs the engine's source. To do without, start a new run with canary.distances=[].",
        distance=gib_label(max(CanarySettings.of(result.lab.profile).distances)),
    )


def _asked(result: CanaryResult, way: WayName) -> list[CanaryRecord]:
    return [record for record in result.records if record["check"] == way]


def left_out(profile: Profile) -> Iterator[Check]:
    """What of the profile the canary cannot stand for."""
    overrides = [f"config.json's {key}" for key in profile.model.overrides]
    names = ", ".join([*canary_fitting.left_out(profile), *overrides])
    if names:
        yield Check.not_offered(names, say("The canary cannot be served with that."))
    size = CanarySettings.of(profile).size
    if size != "full":
        why = say("canary.size is {size}.", size=size)
        yield Check.not_offered(say("the real widths"), why)
        if size == "tiny":
            yield Check.not_offered(say("the real cache layout"), why)


def _lengths(result: CanaryResult) -> Iterator[Check]:
    alone = groups.grouped(_asked(result, ALONE))
    if not alone:
        yield Check.not_made(say("the needles"), NOT_REACHED)
    if result.failure or not alone:
        return
    why = say("Nothing longer fits in canary.longest and max-model-len.")
    if not any(isinstance(group, NeedleGroup) and group.selects for group in alone):
        name = say("prompts beyond {tokens:,} tokens", tokens=longest_tokens(result.records))
        yield Check.not_offered(name, why)
    if not any(record.get("probe") == probes.INDEXER for record in result.records):
        yield Check.not_offered(say("the scales of the indexer's keys"), why)


def _cache_and_batch(result: CanaryResult) -> Iterator[Check]:
    flags = result.lab.profile.engine.flags
    if result.failure:
        return
    name = say("the prefix cache")
    if flags.get("enable-prefix-caching") is False or flags.get("disable-prefix-caching"):
        yield Check.not_offered(name, say("The profile turns it off."))
    elif not any(map(hit_cache, _asked(result, CACHED))):
        yield Check.not_made(
            name,
            say("It served no prompt. If this vLLM has none, set enable-prefix-caching to false."),
        )
    if not _asked(result, TOGETHER) or flags.get("max-num-seqs") == 1:
        why = say("The profile has one needle, or a max-num-seqs of 1.")
        yield Check.not_offered(say("requests in one batch"), why)


def _low_topk(result: CanaryResult) -> Iterator[Check]:
    name = say("index_topk {topk}", topk=LOW_TOPK)
    if not CanarySettings.of(result.lab.profile).low_topk:
        yield Check.not_offered(name, say("canary.low_topk is false."))
    elif refused := result.low_topk_refused:
        kind = refused["diagnosis"]["kind"]
        why = say("The server failed with it ({kind}). {what}", kind=kind, what=refused["what"])
        if kind in ACCIDENTS:
            yield Check.not_made(name, why)
        else:
            yield Check.not_offered(name, why)
    elif not _asked(result, LOW):
        yield Check.not_made(name, NOT_REACHED)


def _far_blocks(result: CanaryResult) -> Iterator[Check]:
    distances = CanarySettings.of(result.lab.profile).distances
    why = NOT_REACHED
    if result.all_is_well and not result.failure and not _asked(result, NEAR):
        why = say("The indexer never had to select. Allow a needle of 4K, or set canary.low_topk.")
    tried = {record["distance"] for record in _asked(result, FAR)}
    for distance in distances:
        if distance not in tried:
            yield Check.not_made(say("blocks beyond {distance}", distance=gib_label(distance)), why)
    if max(distances, default=0) < END_OF_32_BITS:
        name = say("blocks beyond 2 GiB of the KV pool, where 32-bit offsets end")
        yield Check.not_offered(name, say("canary.distances has none so far out."))


def _speculation(result: CanaryResult) -> Iterator[Check]:
    name = say("speculation")
    if not canary_fitting.canary_can_speculate(result.lab.profile):
        yield Check.not_offered(name, say("The profile has none that the canary can draft for."))
    elif not _asked(result, DRAFTED):
        yield Check.not_made(name, NOT_REACHED)
    elif groups.lacks_drafts(result.records):
        yield Check.not_made(name, NO_DRAFTS)
