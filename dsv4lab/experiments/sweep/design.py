"""What a sweep will do, worked out and checked before the first restart."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, lengths_label, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.needle import Trial
from dsv4lab.experiments.points.keys import OVERRIDES, swept_path
from dsv4lab.experiments.points.point import Point, grid
from dsv4lab.experiments.sweep.concluding import all_in_the_window, redundant
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.model import TOPK, in_window
from dsv4lab.server import launcher, provenance, weights


class Work(NamedTuple):
    restarts: int
    requests: Counter[int]  # by length


@dataclass(frozen=True)
class Arm:
    """One model's or engine's part of a sweep. Its values are text, as its records hold them."""

    name: str
    path: str  # of the swept setting in the profile
    key: str  # the last part of that path
    settings: SweepSettings
    points: dict[str, Point]  # by value, ascending
    default: str | None  # the value that the model ships with, or the profile's flag
    baseline: str  # the value that the profile has, or else the first
    engine: str = ""  # with its patches, where the arms do not all run the profile's own

    @property
    def baseline_lab(self) -> Lab:
        return self.points[self.baseline].lab

    @property
    def times_again(self) -> bool:
        """Whether the baseline is timed again at the end, which shows the drift."""
        return bool(self.settings.timing_lengths) and len(self.points) > 1

    def labels(self, value: str) -> Json:
        """What marks the records of one value."""
        return {"arm": self.name, "value": value}

    def work(self, num_values: int, open_lengths: list[int] | None = None) -> Work:
        """What so many values and the baseline's second turn take. A search gives its lengths."""
        restarts = num_values + int(self.times_again)
        trials = cell_size(self.settings)
        if open_lengths is None:
            requests = Counter(dict.fromkeys(self.settings.lengths, num_values * trials))
        else:  # a search asks one whole cell at each length, and about one trial of each value
            requests = Counter(dict.fromkeys(open_lengths, trials + num_values))
        for length in self.settings.timing_lengths:
            requests[length] += restarts * (self.settings.timing_repeats + 1)  # and a warm-up
        return Work(restarts, requests)


def arms(lab: Lab) -> list[Arm]:
    """Plan the profile's sweep, and check each of its values."""
    if not launcher.of(lab.profile).starts_server:
        raise BadInput("A sweep restarts the server, so it needs a profile that launches one.")
    declared = SweepSettings.of(lab.profile).arms or {"": {}}
    labs = {name: lab.at(changes) for name, changes in declared.items()}
    design = [_arm(name, each) for name, each in labs.items()]
    if not any(each.backend.engine_label for each in labs.values()):
        return design
    return [replace(arm, engine=provenance.engine_label(labs[arm.name].profile)) for arm in design]


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _arm(name: str, lab: Lab) -> Arm:
    settings = SweepSettings.of(lab.profile)
    if not settings.values or not (settings.lengths or settings.timing_lengths):
        raise BadInput("A sweep needs topk_sweep.values, and lengths or timing_lengths.")
    config = weights.config(lab.profile.model)
    path = swept_path(lab.profile, config, settings.key, "topk_sweep.key")
    key = path.rpartition(".")[2]
    current = profile.value(lab.profile, path)
    default = config.get(key) if path.startswith(OVERRIDES) else current
    if current is None:
        current = default

    values = settings.values if default is None else [*settings.values, default]
    points = {}
    for point in grid(lab, {path: values}):
        value = point.settings[path]
        # The profile's current value keeps its own lab, whose server may be up.
        its_lab = lab if value == current else point.lab
        points[_label(value)] = Point(its_lab, _label(value), point.settings)
    if all(isinstance(point.settings[path], int | float) for point in points.values()):
        points = dict(sorted(points.items(), key=lambda item: item[1].settings[path]))
    elif settings.search == "frontier":
        raise BadInput(f"A frontier search needs numbers, and {key} has {', '.join(points)}.")

    baseline = _label(current) if _label(current) in points else next(iter(points))
    default_label = None if default is None else _label(default)
    return Arm(name, path, key, settings, points, default_label, baseline)


def cell_size(settings: SweepSettings) -> int:
    """The number of trials at one value and length."""
    return len(settings.depths) * settings.repeats


def whole_cell(settings: SweepSettings, length: int) -> list[Trial]:
    return [
        Trial(length, depth, repeat)
        for depth in settings.depths
        for repeat in range(settings.repeats)
    ]


def table(design: list[Arm]) -> Frame:
    """A row for each arm."""
    rows = []
    for arm in design:
        row: Json = {}
        if arm.name:
            row["arm"] = arm.name
        if arm.engine:
            row["engine"] = arm.engine
        work = arm.work(len(arm.points))
        row |= {
            arm.key: ", ".join(arm.points),
            "own_value": arm.default,
            "lengths": lengths_label(arm.settings.lengths),
            "search": arm.settings.search,
            "restarts": work.restarts,
            "requests": work.requests.total(),
        }
        rows.append(row)
    return to_frame(rows)


def summary(design: list[Arm]) -> list[Sentence]:
    """What the sweep will cost, and which of its values cannot differ."""
    works = [arm.work(len(arm.points)) for arm in design]
    lines = [
        say(
            "The sweep takes at most {restarts} restarts and {requests} requests.",
            restarts=sum(work.restarts for work in works),
            requests=sum(work.requests.total() for work in works),
        )
    ]
    timed_arms = [arm for arm in design if arm.times_again]
    if count := sum(len(arm.points) * arm.settings.confirm_restarts for arm in timed_arms):
        lines.append(
            say("Confirming a faster setting takes up to {count} more restarts.", count=count)
        )
    for arm in design:
        if arm.key == TOPK:
            lines += _idle_values(arm)
    return list(dict.fromkeys(lines))


def _idle_values(arm: Arm) -> list[Sentence]:
    """Warn where index_topk can make no difference."""
    settings = arm.settings
    lengths = [*settings.lengths, *settings.timing_lengths]
    lines = redundant({length: list(arm.points) for length in lengths})
    if near := [length for length in settings.lengths if in_window(length, min(settings.depths))]:
        lines.append(all_in_the_window(near))
    return lines
