"""The results of sweeping one setting on one model, and what they say about the indexer."""

from dataclasses import dataclass, field
from functools import cached_property

from dsv4lab.conclusion import Sentence, say, tokens_label
from dsv4lab.experiments import stats
from dsv4lab.experiments.stats import Cell
from dsv4lab.files import Json
from dsv4lab.records import Failure, NeedleRecord, Timing

COMPRESSION = 4  # index_topk counts entries that each stand for four tokens
WINDOW_TOKENS = 128  # the sliding window sees these whatever the indexer selects
LOW_COVERAGE = 1 / 8


def coverage(index_topk: int, tokens: int) -> float:
    """The share of the context that the indexer may keep."""
    return min(1.0, COMPRESSION * index_topk / tokens)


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

    @property
    def is_topk(self) -> bool:
        return self.key == "index_topk"

    @property
    def times_prefill(self) -> bool:
        """Whether the timings are of prefills, and not of a short request behind one."""
        return not any(record.get("kind") == "isolation" for record in self.timings)

    @cached_property
    def cells(self) -> dict[tuple[str, int], Cell]:
        """The trials by value and length. It is cached, so read it only after the sweep."""
        return stats.cells(self.trials, "value", "target_tokens")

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
        return [(n, v) for (v, n), cell in self.cells.items() if not (cell.missed or cell.clean())]

    def reversals(self) -> list[tuple[int, str, str]]:
        """Each length at which a value passed and a larger one missed, with the two values."""
        return [
            (length, smallest, value)
            for length, smallest in self.frontier().items()
            if smallest is not None
            for value in self.values[self.values.index(smallest) :]
            if self.cell(value, length).missed
        ]

    def timings_at(self, length: int) -> list[Timing]:
        """The timings at a length that were taken on the baseline's kind of hardware."""
        return [r for r in self.timings if r["target_tokens"] == length and self._is_alike(r)]

    def _is_alike(self, record: Timing) -> bool:
        baseline = next((first for first in self.timings if first["ttft_s"]), record)
        return bool(record.get("hardware") == baseline.get("hardware"))

    def timed_elsewhere(self) -> list[str]:
        return list(dict.fromkeys(r["value"] for r in self.timings if not self._is_alike(r)))

    def comparisons(self) -> dict[int, stats.Comparison]:
        lengths = sorted({record["target_tokens"] for record in self.timings})
        return {n: found for n in lengths if (found := stats.comparison(self.timings_at(n)))}

    def turns(self, length: int, winner: str, rival: str) -> list[list[stats.Block]]:
        """The two values' timings under the fresh restarts that were made to confirm a winner."""
        timed = stats.blocks(
            r for r in self.timings_at(length) if r["phase"] not in ("sweep", "again")
        )
        return [[b for (value, _), b in timed.items() if value == side] for side in (winner, rival)]

    def confirmed(self, length: int, winner: str, rival: str) -> bool | None:
        return stats.holds_across_restarts(*self.turns(length, winner, rival))


@dataclass(frozen=True)
class CoverageCell:
    value: str
    length: int
    cell: Cell

    @property
    def coverage(self) -> float:
        return coverage(int(self.value), self.length)


@dataclass(frozen=True)
class Health:
    verdict: str  # sound, suspect or inconclusive
    sentence: Sentence
    boundary: tuple[float, float] | None = None  # the highest coverage that missed, and the next


def coverage_cells(series: Series) -> list[CoverageCell]:
    """The cells, less the needles that lie within the sliding window."""
    if not series.is_topk:
        return []
    placed = [trial for trial in series.trials if trial["depth"] is not None]
    far = [t for t in placed if t["target_tokens"] * (1 - t["depth"]) > WINDOW_TOKENS]
    cells = stats.cells(far, "value", "target_tokens")
    found = [
        CoverageCell(value, length, cell) for (value, length), cell in cells.items() if cell.judged
    ]
    return sorted(found, key=lambda point: (point.length, point.coverage))


def coverage_table(series: Series) -> list[Json]:
    return [
        {series.key: p.value, "target_tokens": p.length, "coverage": p.coverage, **p.cell.row()}
        for p in coverage_cells(series)
    ]


def indexer_health(series: Series) -> Health:
    """What recall against coverage says about the indexer. It is evidence, never proof."""
    every = coverage_cells(series)
    # Where the model misses with nothing left out, a miss says nothing about the selection.
    beyond = {p.length for p in every if p.coverage == 1 and p.cell.missed} - {
        p.length
        for p in every
        if p.coverage < 1 and series.cell(p.value, p.length).clean(series.planned)
    }
    usable = [p for p in every if p.length not in beyond]
    misses = [p for p in usable if p.cell.missed]
    passes = [p for p in usable if series.cell(p.value, p.length).clean(series.planned)]
    holds = [p for p in passes if p.coverage <= LOW_COVERAGE]
    highest = max((p.coverage for p in misses), default=0.0)
    above = min((p.coverage for p in passes if p.coverage > highest), default=None)
    boundary = (highest, above) if misses and above else None
    telling = [
        miss
        for miss in misses
        if LOW_COVERAGE <= miss.coverage < 1 and miss.length not in {p.length for p in holds}
    ]
    if telling and any(p.coverage > telling[0].coverage for p in passes):
        worst = max(telling, key=lambda point: (point.coverage, point.length))
        text = (
            "Recall needs high coverage: it missed at {length} tokens with {coverage:.4g} of the "
            "context kept. That is evidence, not proof, that the indexer is suspect, and that a "
            "higher index_topk only hides it."
        )
        said = say(text, length=tokens_label(worst.length), coverage=worst.coverage)
        return Health("suspect", said, boundary)
    longest = max((p.length for p in usable), default=0)
    if at_longest := [p for p in holds if p.length == longest]:
        best = min(at_longest, key=lambda p: p.coverage)
        if any(miss.coverage > LOW_COVERAGE for miss in misses):
            text = (
                "Recall held at low coverage and missed at a higher one, "
                "so coverage does not explain the misses."
            )
            return Health("inconclusive", say(text), boundary)
        text = (
            "Recall holds at low coverage: every key was found at {length} tokens with "
            "{coverage:.2g} of the context kept. That is evidence, not proof, "
            "that the indexer is sound."
        )
        said = say(text, length=tokens_label(longest), coverage=best.coverage)
        return Health("sound", said, boundary)
    if beyond and not usable:
        text = (
            "Keys were missed with the whole context kept, "
            "so the indexer's selection is not the cause."
        )
    else:
        text = (
            "These cells cannot tell a sound indexer from a weak one. "
            "Add a value whose coverage is about 1/8 at the longest length."
        )
    return Health("inconclusive", say(text), boundary)


def redundant(values_at: dict[int, list[str]]) -> list[Sentence]:
    """A warning for values that all keep the whole context, at the longest length where some do."""
    for length in sorted(values_at, reverse=True):
        whole = [value for value in values_at[length] if coverage(int(value), length) == 1]
        if len(whole) > 1:
            text = (
                "index_topk {values} all keep the whole context up to {length} tokens, so a "
                "difference between them there cannot come from sparser attention."
            )
            return [say(text, values=", ".join(whole), length=tokens_label(length))]
    return []
