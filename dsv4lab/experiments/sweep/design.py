"""What a sweep will do, worked out and checked before the first restart."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, lengths_label, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import stats
from dsv4lab.experiments.needle import Trial
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.points.keys import swept_path
from dsv4lab.experiments.sweep.analysis import redundant
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.model import TOPK, in_window
from dsv4lab.server import provenance, weights


def label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Arm:
    """One model's part of a sweep."""

    name: str
    path: str  # of the swept setting in the profile
    key: str  # the last part of that path
    settings: SweepSettings
    labs: dict[str, Lab]  # by value, ascending
    own: str | None
    baseline: str
    times_again: bool  # whether the baseline is timed again at the end
    engine: str = ""  # with its patches, where the arms do not all run the profile's own

    def work(self, points: int, open_lengths: list[int] | None = None) -> tuple[int, Counter[int]]:
        """Count the restarts and the requests by length, for `points` values and the baseline."""
        restarts, planned = points + self.times_again, cell_size(self.settings)
        requests = Counter(dict.fromkeys(self.settings.lengths, points * planned))
        if open_lengths is not None:  # a search asks one whole cell at each, and little else
            requests = Counter(dict.fromkeys(open_lengths, planned + points))
        for length in self.settings.timing_lengths:
            requests[length] += restarts * (self.settings.timing_repeats + 1)
        return restarts, requests


def arms(lab: Lab) -> list[Arm]:
    """Plan the profile's sweep, and check each of its values."""
    if not lab.profile.launches:
        raise BadInput("A sweep restarts the server, so it needs a profile that launches one.")
    declared = SweepSettings.of(lab.profile).arms or {"": {}}
    labs = {name: lab.at(changes) for name, changes in declared.items()}
    design = [_arm(name, each) for name, each in labs.items()]
    if any(each.backend.engine_label for each in labs.values()):
        return [replace(a, engine=provenance.engine_label(labs[a.name].profile)) for a in design]
    return design


def _arm(name: str, lab: Lab) -> Arm:
    sweep = SweepSettings.of(lab.profile)
    if not sweep.values or not (sweep.lengths or sweep.timing_lengths):
        raise BadInput("A sweep needs topk_sweep.values, and lengths or timing_lengths.")
    config = weights.config(lab.profile.model)
    path = swept_path(lab.profile, config, SweepSettings.of(lab.profile).key, "topk_sweep.key")
    key = path.rpartition(".")[2]
    current = profile.value(lab.profile, path)
    own = config.get(key) if path.startswith("model.overrides.") else current
    current = own if current is None else current
    labs: dict[str, Lab] = {}
    ranks: dict[str, Any] = {}
    for value in sweep.values if own is None else [*sweep.values, own]:
        point = lab.at({path: value})
        weights.overridden(point.profile.model, config)
        value = profile.value(point.profile, path)  # as the profile reads it: 2K is 2048
        labs[label(value)], ranks[label(value)] = lab if value == current else point, value
    if all(isinstance(rank, int | float) for rank in ranks.values()):
        labs = {value: labs[value] for value in sorted(labs, key=ranks.__getitem__)}
    elif sweep.search == "frontier":
        raise BadInput(f"A frontier search needs numbers, and {key} has {', '.join(labs)}.")
    baseline = label(current) if label(current) in labs else next(iter(labs))
    again = bool(sweep.timing_lengths) and len(labs) > 1
    return Arm(name, path, key, sweep, labs, None if own is None else label(own), baseline, again)


def table(design: list[Arm]) -> Frame:
    rows = []
    for arm in design:
        restarts, requests = arm.work(len(arm.labs))
        row: Json = {"arm": arm.name} if arm.name else {}
        row.update({"engine": arm.engine} if arm.engine else {})
        row.update({arm.key: ", ".join(arm.labs), "own_value": arm.own})
        row.update(lengths=lengths_label(arm.settings.lengths), search=arm.settings.search)
        rows.append(row | {"restarts": restarts, "requests": requests.total()})
    return to_frame(rows)


def summary(design: list[Arm]) -> list[Sentence]:
    """What the sweep will cost, and which of its values cannot differ."""
    work = [arm.work(len(arm.labs)) for arm in design]
    totals = {"restarts": sum(n for n, _ in work), "requests": sum(n.total() for _, n in work)}
    lines = [say("The sweep takes at most {restarts} restarts and {requests} requests.", **totals)]
    if count := sum(len(a.labs) * a.settings.confirm_restarts for a in design if a.times_again):
        lines.append(
            say("Confirming a faster setting takes up to {count} more restarts.", count=count)
        )
    for arm in (arm for arm in design if arm.key == TOPK):
        lengths = [*arm.settings.lengths, *arm.settings.timing_lengths]
        lines += redundant({length: list(arm.labs) for length in lengths})
        if near := [n for n in arm.settings.lengths if in_window(n, min(arm.settings.depths))]:
            lines.append(
                say(
                    "At {lengths} tokens every needle is in the sliding window, so nothing is "
                    "shown about index_topk. Add a depth nearer the start.",
                    lengths=lengths_label(near),
                )
            )
    return list(dict.fromkeys(lines))


def cell_size(settings: SweepSettings) -> int:
    return len(settings.depths) * settings.repeats


def whole_cell(settings: SweepSettings, length: int) -> list[Trial]:
    return [Trial(length, depth, n) for depth in settings.depths for n in range(settings.repeats)]


@dataclass
class FrontierSearch:
    """The search for the smallest value that passes every trial at each length.

    It climbs through the values, one restart each for all lengths together. A cell ends at its
    first miss, so a value that is too small costs about one request a length. Every value below
    the frontier has shown a miss or is reported as undecided, which makes the result the full
    grid's even where recall is not monotonic.
    """

    settings: SweepSettings
    misses: list[Trial] = field(default_factory=list)
    settled: set[int] = field(default_factory=set)
    to_check: set[int] = field(default_factory=set)  # settled at the value before this one

    @property
    def open_lengths(self) -> list[int]:
        """The lengths still to ask. A timed one stays, since a faster value must pass too."""
        timed = self.settings.timing_lengths
        return [n for n in self.settings.lengths if n not in self.settled or n in timed]

    def cells(self, is_own: bool) -> list[list[Trial]]:
        """The cells to ask at the next value. There are none when it is not worth a restart."""
        # The model's own value is the one to use wherever it passes, so it gets every length.
        lengths = self.settings.lengths if is_own else self.open_lengths
        whole = [self._hardest_first(length) for length in lengths]
        # One hard trial just above a boundary shows whether it holds there.
        checked = sorted(self.to_check - set(lengths)) if whole else []
        return [self._hardest_first(length)[:1] for length in checked] + whole

    def learn(self, trials: list[NeedleRecord]) -> None:
        wrong = [trial for trial in trials if trial["outcome"] == "wrong"]
        self.misses += [Trial(t["target_tokens"], t["depth"], t["repeat"]) for t in wrong]
        cells, planned = stats.cells(trials, "target_tokens"), cell_size(self.settings)
        self.to_check = {n for (n,), cell in cells.items() if cell.clean(planned)} - self.settled
        self.settled |= self.to_check

    def _hardest_first(self, length: int) -> list[Trial]:
        """Sort a cell's trials, so that those most like the latest misses come first."""
        latest = {miss: n for n, miss in enumerate(self.misses, 1)}
        latest_anywhere = {(miss.depth, miss.repeat): n for n, miss in enumerate(self.misses, 1)}
        at_depth = Counter(miss.depth for miss in self.misses)

        def hardness(t: Trial) -> tuple[int, int, int]:
            return latest.get(t, 0), latest_anywhere.get((t.depth, t.repeat), 0), at_depth[t.depth]

        return sorted(whole_cell(self.settings, length), key=hardness, reverse=True)
