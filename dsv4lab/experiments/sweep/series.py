"""A sweep's results on one model, by value and length."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.stats import Cell, WithinASweep
from dsv4lab.model import TOPK, in_window
from dsv4lab.runs.records import Failure, Timing


@dataclass
class Series:
    """One arm's results. Its values are text, in ascending order where they have one."""

    name: str
    key: str
    values: list[str]
    lengths: list[int]
    default: str | None = None  # the value that the model ships with, or the profile's flag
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
        """The values that have a needle or a timing at this length."""
        timed = {record["value"] for record in self.timings_at(length)}
        return [value for value in self.values if value in timed or self.cell(value, length).trials]

    def passing(self, length: int) -> list[str]:
        """The values that passed every trial, unless those trials show nothing."""
        clean = [value for value in self.values if self.cell(value, length).clean(self.planned)]
        return [value for value in clean if not self.shows_nothing(length, value)]

    def shows_nothing(self, length: int, *values: str) -> bool:
        """Whether these values' needles, or all, lay in the window, where index_topk is idle."""
        cells = [self.cell(value, length) for value in values or self.values]
        depths = [trial["depth"] for cell in cells for trial in cell.trials]
        if self.key != TOPK or not depths:
            return False
        return all(in_window(length, depth) for depth in depths)

    def usual(self, length: int) -> str:
        """The value to use where speed gives no reason to choose. Some value must pass."""
        passing = self.passing(length)
        return self.default if self.default in passing else passing[0]

    def frontier(self) -> dict[int, str | None]:
        """The smallest value that passes every trial, for each length."""
        return {length: next(iter(self.passing(length)), None) for length in self.lengths}

    def reversals(self) -> list[tuple[int, str, str]]:
        """Each length at which a value passed and a larger one missed, with the two values."""
        reversals = []
        for length, smallest in self.frontier().items():
            if smallest is None:
                continue
            for larger in self.values[self.values.index(smallest) :]:
                if self.cell(larger, length).missed:
                    reversals.append((length, smallest, larger))
        return reversals

    def timings_at(self, length: int) -> list[Timing]:
        """The timings at a length that were taken on the baseline's kind of hardware."""
        at_length = [record for record in self.timings if record["target_tokens"] == length]
        return list(filter(self.is_alike, at_length))

    def is_alike(self, record: Timing) -> bool:
        """Whether a timing is from the same kind of hardware as the first one."""
        baseline = next((first for first in self.timings if first["ttft_s"]), record)
        return record.get("hardware") == baseline.get("hardware")

    def comparisons(self) -> dict[int, WithinASweep]:
        """The values' times against each other, for each length that was timed."""
        by_length = {}
        for length in sorted({record["target_tokens"] for record in self.timings}):
            if comparison := stats.comparison(self.timings_at(length)):
                by_length[length] = comparison
        return by_length

    def turns(self, length: int, winner: str, rival: str) -> tuple[list[float], list[float]]:
        """The two values' log times, one for each restart that was made to confirm a winner."""
        log_times = defaultdict(list)
        for (value, phase), block in stats.blocks(self.timings_at(length)).items():
            if phase not in (stats.SWEEP, stats.AGAIN):
                log_times[value].append(block.log_mean)
        return log_times[winner], log_times[rival]
