"""The results of sweeping one setting on one model, measured or published."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from dsv4lab.conclusion import Sentence
from dsv4lab.files import Json
from dsv4lab.studies import recall, timing
from dsv4lab.studies.recall import Cell

COMPRESSION = 4  # index_topk counts entries that each stand for four tokens


def coverage(index_topk: int, tokens: int) -> float:
    """The share of the context that the indexer may keep."""
    return min(1.0, COMPRESSION * index_topk / tokens)


@dataclass
class Series:
    """Values are kept as the text that names them, in ascending order where they have one."""

    name: str
    key: str
    values: list[str]
    lengths: list[int]
    own: str | None = None  # the value that the model ships with, or the profile's flag
    planned: int = 1  # the trials of a whole cell
    trials: list[Json] = field(default_factory=list)
    timings: list[Json] = field(default_factory=list)
    failures: dict[str, Json] = field(default_factory=dict)  # by value
    notes: list[Sentence] = field(default_factory=list)

    @property
    def is_topk(self) -> bool:
        return self.key == "index_topk"

    @property
    def times_prefill(self) -> bool:
        """Otherwise the times are a short request's, behind a prefill of that length."""
        return not any(record.get("kind") == "isolation" for record in self.timings)

    @cached_property
    def cells(self) -> dict[tuple[str, int], Cell]:
        """Read this only once the sweep has ended."""
        found = recall.cells(self.trials, "value", "target_tokens")
        return {(value, length): cell for (value, length), cell in found.items()}

    def cell(self, value: str, length: int) -> Cell:
        return self.cells.get((value, length), Cell([]))

    def tried(self, length: int) -> list[str]:
        timed = {record["value"] for record in self.timings_at(length)}
        return [value for value in self.values if value in timed or self.cell(value, length).trials]

    def passing(self, length: int) -> list[str]:
        return [value for value in self.values if self.cell(value, length).clean(self.planned)]

    def frontier(self) -> dict[int, str | None]:
        """The smallest value that passes every trial, for each length."""
        return {length: next(iter(self.passing(length)), None) for length in self.lengths}

    def undecided(self) -> list[tuple[int, str]]:
        """Cells that an error, a timeout or a cut-off kept from passing."""
        return [
            (n, value)
            for (value, n), cell in self.cells.items()
            if not cell.missed and not cell.clean()
        ]

    def reversals(self) -> list[tuple[int, str, str]]:
        """Each length at which a value passed and a larger one missed, with the two values."""
        return [
            (length, smallest, value)
            for length, smallest in self.frontier().items()
            if smallest is not None
            for value in self.values[self.values.index(smallest) :]
            if self.cell(value, length).missed
        ]

    def timings_at(self, length: int) -> list[Json]:
        """Only those taken on the same kind of hardware as the baseline's."""
        return [r for r in self.timings if r["target_tokens"] == length and self._is_alike(r)]

    def _is_alike(self, record: Json) -> bool:
        baseline = next((first for first in self.timings if first["ttft_s"]), record)
        return bool(record.get("hardware") == baseline.get("hardware"))

    def timed_elsewhere(self) -> list[str]:
        return list(dict.fromkeys(r["value"] for r in self.timings if not self._is_alike(r)))

    def races(self) -> dict[int, timing.Race]:
        lengths = sorted({record["target_tokens"] for record in self.timings})
        return {n: race for n in lengths if (race := timing.race(self.timings_at(n)))}

    def turns(self, length: int, winner: str, rival: str) -> list[list[timing.Block]]:
        """The two values' timings under the fresh restarts that were made to confirm a winner."""
        timed = timing.blocks(
            r for r in self.timings_at(length) if r["phase"].startswith("confirm")
        )
        return [[b for (value, _), b in timed.items() if value == side] for side in (winner, rival)]

    def confirmed(self, length: int, winner: str, rival: str) -> bool | None:
        return timing.holds_across_restarts(*self.turns(length, winner, rival))
