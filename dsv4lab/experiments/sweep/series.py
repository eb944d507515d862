"""A sweep's results on one model, by value and length."""

from dataclasses import dataclass, field
from functools import cached_property

from dsv4lab.base import files
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.stats import Cell, Comparison
from dsv4lab.model import TOPK, in_window
from dsv4lab.runs.records import Failure, Timing

TEXT = files.data_beside(__file__, "sentences.yaml")


@dataclass
class Series:
    """One arm's results. Its values are text, in ascending order where they have one."""

    name: str
    key: str
    values: list[str]
    lengths: list[int]
    own: str | None = None  # the value that the model ships with, or the profile's flag
    planned: int = 1  # the trials of a whole cell
    trials: list[NeedleRecord] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)  # by value
    notes: list[Sentence] = field(default_factory=list)
    engine: str = ""  # with its patches, where the arms do not all run the profile's own

    @property
    def title(self) -> str:
        return f"{self.name}\n{self.engine}" if self.engine else self.name

    def named(self, line: Sentence) -> Sentence:
        """A sentence about this arm, with its name if it has one."""
        return say("{arm}: {line}", arm=self.name, line=line) if self.name else line

    @property
    def times_prefill(self) -> bool:
        """Whether the timings are of prefills, and not of a short request behind one."""
        return not any(record.get("kind") == "isolation" for record in self.timings)

    @cached_property
    def cells(self) -> stats.Cells:
        """The trials by value and length. It is cached, so read it only after the sweep."""
        return stats.cells(self.trials, "value", "target_tokens")

    def cell(self, value: str, length: int) -> Cell:
        return self.cells.get((value, length), Cell([]))

    def tried(self, length: int) -> list[str]:
        timed = {record["value"] for record in self.timings_at(length)}
        return [value for value in self.values if value in timed or self.cell(value, length).trials]

    def passing(self, length: int) -> list[str]:
        """The values that passed every trial, unless those trials show nothing."""
        clean = [value for value in self.values if self.cell(value, length).clean(self.planned)]
        return [value for value in clean if not self.shows_nothing(length, value)]

    def shows_nothing(self, length: int, *values: str) -> bool:
        """Whether these values' needles all lay within the window, where index_topk is idle."""
        trials = [t for value in values or self.values for t in self.cell(value, length).trials]
        near = trials and all(in_window(length, trial["depth"]) for trial in trials)
        return self.key == TOPK and bool(near)

    def usual(self, length: int) -> str:
        """The value to use where speed gives no reason to choose. Some value must pass."""
        return self.own if self.own in self.passing(length) else self.passing(length)[0]

    def frontier(self) -> dict[int, str | None]:
        """The smallest value that passes every trial, for each length."""
        return {length: next(iter(self.passing(length)), None) for length in self.lengths}

    def reversals(self) -> list[tuple[int, str, str]]:
        """Each length at which a value passed and a larger one missed, with the two values."""
        found = []
        for length, smallest in self.frontier().items():
            if smallest is not None:
                larger = self.values[self.values.index(smallest) :]
                found += [(length, smallest, v) for v in larger if self.cell(v, length).missed]
        return found

    def timings_at(self, length: int) -> list[Timing]:
        """The timings at a length that were taken on the baseline's kind of hardware."""
        return [r for r in self.timings if r["target_tokens"] == length and self.is_alike(r)]

    def is_alike(self, record: Timing) -> bool:
        baseline = next((first for first in self.timings if first["ttft_s"]), record)
        return bool(record.get("hardware") == baseline.get("hardware"))

    def comparisons(self) -> dict[int, Comparison]:
        lengths = sorted({record["target_tokens"] for record in self.timings})
        return {n: found for n in lengths if (found := stats.comparison(self.timings_at(n)))}

    def turns(self, length: int, winner: str, rival: str) -> list[list[stats.Block]]:
        """The two values' timings under the fresh restarts that were made to confirm a winner."""
        later = [r for r in self.timings_at(length) if r["phase"] not in ("sweep", "again")]
        timed = stats.blocks(later)
        return [[b for (value, _), b in timed.items() if value == side] for side in (winner, rival)]
