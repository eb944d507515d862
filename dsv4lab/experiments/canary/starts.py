"""The canary's servers, and what each is asked. The next one starts only if all is well so far."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.experiments.canary import groups, needles, probes, stage
from dsv4lab.experiments.canary.asking import MARGIN, Way, ask
from dsv4lab.experiments.canary.needles import LOW_TOPK, OWN_TOPK, Needle
from dsv4lab.experiments.canary.probes import Probe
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
from dsv4lab.experiments.canary.stage import CanarySettings
from dsv4lab.lab import Lab
from dsv4lab.model import coverage
from dsv4lab.profile import Profile
from dsv4lab.profile.flags import speculation_flags
from dsv4lab.runs.records import Failure
from dsv4lab.server import (
    canary_fitting,
    known_model,
    kv_budget,
    launcher,
    patching,
    weights,
)
from dsv4lab.server.failures import ServerFailed
from dsv4lab.server.weights.canary import DEEP
from dsv4lab.tools import kv_plan

PLACEMENT = "block_placement"
FAR_NEEDLES = 2  # at each distance. A token takes ten times as long with 43 layers
ROOM_BYTES = 2 << 30  # beyond the last distance. The longest needle takes 1.7 GB


@dataclass
class CanaryResult:
    """All that the canary's servers answered, and how far they came."""

    lab: Lab  # with the profile's own settings
    records: list[CanaryRecord] = field(default_factory=list)
    failure: Failure | None = None  # of a server that did not start, or was lost
    low_topk_refused: Failure | None = None  # of the start at the low top-k
    reached_bytes: int = 0  # the last distance at which all was asked, and was right
    lost_at_bytes: int = 0  # the distance at which the server was lost

    @property
    def all_is_well(self) -> bool:
        return groups.all_pass(self.records) and not groups.misplaced(self.records)


def serving(lab: Lab, topk: int = OWN_TOPK) -> Lab:
    """A lab that serves the canary with the profile's engine, patches, environment and flags."""
    known_model.require_a_canary(lab.profile)
    changes = _changes(lab.profile, stage.model(lab.profile).id, topk)
    # Some kernels refuse so low a value, which says nothing against the profile's own.
    return _without_speculation(lab.at(changes, planned=topk == LOW_TOPK))


def deep(lab: Lab, topk: int) -> Lab:
    """The same with the real model's layers, and the drafter that the profile asks for."""
    served = lab.at(_changes(lab.profile, _deep_model_id(lab.profile), topk))
    flags = {
        "kv-cache-memory-bytes": _pool_bytes(served.profile),
        "num-gpu-blocks-override": None,
        "disable-log-stats": None,  # /metrics says whether drafts were accepted
    }
    return served.at({"engine.flags": flags})


def _without_speculation(lab: Lab) -> Lab:
    flags = dict.fromkeys(speculation_flags(lab.profile.engine.flags))
    if not flags:
        return lab
    return lab.at({"engine.flags": flags}, planned=lab.backend.planned)


def _deep_model_id(profile: Profile) -> str:
    """The canary with the real model's layers and the profile's drafter. A CPU keeps to four."""
    shape = "canary-tiny" if CanarySettings.of(profile).size == "tiny" else DEEP
    return canary_fitting.with_drafter(shape, profile)


def _changes(profile: Profile, model: str | None, topk: int) -> Json:
    changes = canary_fitting.canary_engine(profile) | {
        "model": {"source": "canary", "id": model, "overrides": {}},
        "model.overrides.index_topk": topk,
        "engine.flags.enable-prompt-tokens-details": True,  # tells a cached answer from a cold one
        "engine.max_restarts": 0,  # a crash is a finding
        "topk_sweep.values": [],
        "negative_cases": {},
    }
    if CanarySettings.of(profile).distances:  # on every start, so that all share one overlay
        skipped = patching.skipped(profile)
        changes["patches.enable"] = sorted({*profile.patches.enable, PLACEMENT})
        changes["patches.skip"] = [id for id in skipped if id != PLACEMENT]
    return changes


def _pool_bytes(profile: Profile) -> int:
    """A KV pool that reaches the last distance, and passes vLLM's own check at the start."""
    settings = CanarySettings.of(profile)
    sizes = [int(max(settings.distances, default=0) * MARGIN) + ROOM_BYTES]
    with contextlib.suppress(kv_plan.NoRule):
        plan = kv_budget.budget_of(profile).plan
        needed = plan.needed_bytes(settings.longest if plan.auto else None)
        sizes.append(int(needed * MARGIN) + plan.layout.block_bytes)
    return max(sizes)


def examine(lab: Lab) -> CanaryResult:
    """Serve the canary, and ask its needles and probes in each way."""
    settings = CanarySettings.of(lab.profile)
    result = CanaryResult(lab)
    longest = min(settings.longest, lab.profile.engine.max_model_len or settings.longest)
    asked = needles.chosen(longest, settings.needles)
    if not asked:
        raise BadInput(f"No needle of the canary fits in max-model-len {longest}.")
    try:
        _as_the_profile_is(result, asked, probes.chosen(OWN_TOPK, longest))
        if settings.low_topk and result.all_is_well:
            _at_low_topk(result, asked)
        topk = _selecting_topk(result, asked[-1])
        # An indexer that keeps every entry is right whatever it reads, so it would prove nothing.
        if topk and settings.distances and result.all_is_well:
            _in_far_blocks(result, [*asked[-FAR_NEEDLES:], Probe(probes.INDEXER, topk)], topk)
        if canary_fitting.canary_can_speculate(lab.profile) and result.all_is_well:
            topk = topk or OWN_TOPK
            _with_speculation(result, asked, probes.chosen(topk, longest), topk)
    except ServerFailed as error:
        result.failure = error.record()
    finally:
        lab.release()
    return result


def _selecting_topk(result: CanaryResult, longest: Needle) -> int | None:
    """An index_topk that the server has taken, and at which its indexer has to drop entries."""
    taken = sorted({record["index_topk"] for record in result.records}, reverse=True)
    return next((topk for topk in taken if coverage(topk, longest.length) < 1), None)


def _as_the_profile_is(result: CanaryResult, asked: list[Needle], probed: list[Probe]) -> None:
    lab = _prepared(serving(result.lab))
    for needle in asked:
        for check in (ALONE, CACHED):
            result.records.append(ask(lab, Way(check), needle))
    for probe in probed:
        result.records.append(ask(lab, Way(ALONE), probe))
    if len(asked) > 1:
        _together(result, lab, Way(TOGETHER), asked)


def _at_low_topk(result: CanaryResult, asked: list[Needle]) -> None:
    lab = serving(result.lab, LOW_TOPK)
    way = Way(LOW, LOW_TOPK)
    earlier_records = len(result.records)
    try:
        _together(result, lab, way, asked)
        result.records.append(ask(lab, way, Probe(probes.INDEXER, LOW_TOPK)))
    except ServerFailed as error:
        if len(result.records) > earlier_records:  # it did start, so it took the value
            raise
        result.low_topk_refused = error.record()


def _in_far_blocks(result: CanaryResult, items: list[Needle | Probe], topk: int) -> None:
    """First in the pool's lowest blocks, so that a failure further on is due to the distance."""
    lab = _prepared(_without_speculation(deep(result.lab, topk)))
    for distance in (0, *CanarySettings.of(lab.profile).distances):
        way = Way(FAR if distance else NEAR, topk, distance)
        _start_for(lab, way, items)
        try:
            for item in items:
                result.records.append(ask(lab, way, item))
        except ServerFailed:
            result.lost_at_bytes = distance
            raise
        if not result.all_is_well:
            return
        result.reached_bytes = distance


def _with_speculation(
    result: CanaryResult, asked: list[Needle], probed: list[Probe], topk: int
) -> None:
    lab = _prepared(deep(result.lab, topk))
    way = Way(DRAFTED, topk)
    for probe in probed:
        result.records.append(ask(lab, way, probe))
    _together(result, lab, way, asked)


def _prepared(lab: Lab) -> Lab:
    """Build the patches and make the weights. The stages for this come after the canary."""
    if launcher.of(lab.profile).is_on_this_machine:
        patching.require(lab.profile)
        lab.backend.build_patches()
    weights.fetch(lab.profile.model)
    return lab


def _start_for(lab: Lab, way: Way, items: Sequence[Needle | Probe]) -> None:
    """Start the server, unless every answer is stored."""
    if not all(lab.stored("canary", way.question(item)) for item in items):
        lab.backend.endpoint()


def _together(result: CanaryResult, lab: Lab, way: Way, asked: list[Needle]) -> None:
    """Ask all at once. If some get no answer, the server is looked at after all have ended.

    The client's `stream.send` would stream them, and these must be the requests asked alone.
    """
    _start_for(lab, way, asked)  # before any thread needs it
    with ThreadPoolExecutor(len(asked)) as pool:
        records = list(pool.map(lambda needle: ask(lab, way, needle, singly=False), asked))
    result.records += records
    failed = [record for record in records if record["error"]]
    if failed:
        lab.backend.recover(failed[0])
