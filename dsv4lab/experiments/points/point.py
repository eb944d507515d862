"""A point: one choice of settings, with the lab that serves it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.experiments.points.keys import FLAGS, OVERRIDES
from dsv4lab.lab import Lab
from dsv4lab.server import preflight, weights

MENDED_BY_A_LAUNCH = "patches_not_built"


@dataclass(frozen=True)
class Point:
    """For changes that form no grid, make one directly: `Point(lab.at(changes), "its name")`."""

    lab: Lab
    name: str
    settings: Json = field(default_factory=dict)  # by dotted key, as the profile reads them
    columns: dict[str, str] = field(default_factory=dict)  # the same, as a table shows them
    refusal: str | None = None  # why the preflight rules it out, once it is `checked`

    @classmethod
    def of(cls, lab: Lab, settings: Json, more_columns: Mapping[str, str] | None = None) -> Self:
        """A point that is named after its settings, such as "index_topk 512, max-num-seqs 16".

        A name may be a label of records, and so a part of their ids. Its form must not change.
        """
        columns = {}
        for key, value in settings.items():
            short_key = key.removeprefix(FLAGS).removeprefix(OVERRIDES)
            columns[short_key] = "unset" if value is None else profile.written(value)
        columns.update(more_columns or {})
        name = ", ".join(f"{key} {text}" for key, text in columns.items())
        return cls(lab, name, settings, columns)

    def checked(self) -> Self:
        """This point, with a `refusal` if its launch is certain to fail. Nothing is started."""
        problems = preflight.check(self.lab.profile)
        errors = preflight.blocking(self.lab.profile, problems, self.lab.backend.compares_patches)
        for error in errors:
            if error.kind != MENDED_BY_A_LAUNCH:
                return replace(self, refusal=f"{error.kind}: {error.message}")
        return self


def grid(lab: Lab, values: Mapping[str, Sequence[object]]) -> list[Point]:
    """A point for each combination of values, which are given by dotted key. A bad one raises."""
    config = weights.config(lab.profile.model)
    points = []
    for combination in itertools.product(*values.values()):
        changed = lab.at(dict(zip(values, combination, strict=True)))
        weights.overridden(changed.profile.model, config)  # raises on a value of the wrong kind
        settings = {key: profile.value(changed.profile, key) for key in values}  # 2K is 2048
        points.append(Point.of(changed, settings))
    return points
