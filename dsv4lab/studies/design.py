"""What a sweep will do, worked out and checked before the first restart."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from dsv4lab.conclusion import Sentence, lengths_label, say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.prepare import download, tree
from dsv4lab.profile import Profile
from dsv4lab.profile.schema import Sweep
from dsv4lab.serving import preflight
from dsv4lab.studies import indexer
from dsv4lab.studies.series import Series


def label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Arm:
    """One model's part of a sweep."""

    name: str
    key: str
    settings: Sweep
    labs: dict[str, Lab]  # by value, ascending
    own: str | None
    baseline: str

    @property
    def order(self) -> list[str]:
        """A search climbs. A grid starts with the profile's value, whose server may be up."""
        if self.settings.search == "frontier":
            return list(self.labs)
        return sorted(self.labs, key=lambda value: value != self.baseline)

    @property
    def times_again(self) -> bool:
        return bool(self.settings.timing_lengths) and len(self.labs) > 1

    @property
    def planned(self) -> int:
        return len(self.settings.depths) * self.settings.repeats

    def work(self, points: int) -> tuple[int, Counter[int]]:
        """The restarts, and the requests by length, of `points` values and the closing baseline."""
        restarts = points + self.times_again
        requests = Counter(dict.fromkeys(self.settings.lengths, points * self.planned))
        for length in self.settings.timing_lengths:
            requests[length] += restarts * (self.settings.timing_repeats + 1)
        return restarts, requests

    def series(self) -> Series:
        lengths = self.settings.lengths
        return Series(self.name, self.key, list(self.labs), lengths, self.own, self.planned)


def arms(lab: Lab) -> list[Arm]:
    if not lab.profile.launches:
        raise BadInput("A sweep restarts the server, so it needs a profile that launches one.")
    declared = lab.profile.topk_sweep.arms or {"": {}}
    return [_arm(name, lab.at(changes)) for name, changes in declared.items()]


def _arm(name: str, lab: Lab) -> Arm:
    sweep = lab.profile.topk_sweep
    if not sweep.values or not (sweep.lengths or sweep.timing_lengths):
        raise BadInput("A sweep needs topk_sweep.values, and lengths or timing_lengths.")
    config = download.config(lab.profile.model)
    path = preflight.swept_path(lab.profile, config)
    key = path.rpartition(".")[2]
    current = _read(lab.profile, path)
    own = config.get(key) if path.startswith("model.overrides.") else current
    current = own if current is None else current
    labs: dict[str, Lab] = {}
    ranks: dict[str, Any] = {}
    for value in [*sweep.values, *[own] * (own is not None)]:
        point = lab.at({path: value})
        tree.overridden(point.profile.model, config)
        value = _read(point.profile, path)  # as the profile reads it: 2K is 2048
        labs[label(value)], ranks[label(value)] = lab if value == current else point, value
    if all(isinstance(rank, int | float) for rank in ranks.values()):
        labs = {value: labs[value] for value in sorted(labs, key=ranks.__getitem__)}
    elif sweep.search == "frontier":
        raise BadInput(f"A frontier search needs numbers, and {key} has {', '.join(labs)}.")
    baseline = label(current) if label(current) in labs else next(iter(labs))
    return Arm(name, key, sweep, labs, None if own is None else label(own), baseline)


def _read(profile: Profile, path: str) -> Any:
    value: Any = profile.model_dump()
    for part in path.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def table(design: list[Arm]) -> list[Json]:
    rows = []
    for arm in design:
        restarts, requests = arm.work(len(arm.labs))
        rows.append(
            ({"arm": arm.name} if arm.name else {})
            | {
                arm.key: ", ".join(arm.labs),
                "own_value": arm.own,
                "lengths": lengths_label(arm.settings.lengths),
                "search": arm.settings.search,
                "restarts": restarts,
                "requests": requests.total(),
            }
        )
    return rows


def summary(design: list[Arm]) -> list[Sentence]:
    rows = table(design)
    totals = {name: sum(row[name] for row in rows) for name in ("restarts", "requests")}
    lines = [say("The sweep takes at most {restarts} restarts and {requests} requests.", **totals)]
    if confirming := max(2 * a.settings.confirm_restarts * a.times_again for a in design):
        lines.append(
            say("Confirming a faster setting takes up to {count} more restarts.", count=confirming)
        )
    for arm in (arm for arm in design if arm.key == "index_topk"):
        lengths = [*arm.settings.lengths, *arm.settings.timing_lengths]
        lines += indexer.redundant({length: list(arm.labs) for length in lengths})
    return list(dict.fromkeys(lines))
