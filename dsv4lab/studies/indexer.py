"""What recall against coverage says about the indexer. It is evidence, never proof."""

from __future__ import annotations

from dataclasses import dataclass

from dsv4lab.conclusion import Sentence, say, tokens_label
from dsv4lab.files import Json
from dsv4lab.studies import recall
from dsv4lab.studies.recall import Cell
from dsv4lab.studies.series import Series, coverage

WINDOW_TOKENS = 128  # the sliding window sees these whatever the indexer selects
LOW_COVERAGE = 1 / 8


@dataclass(frozen=True)
class Point:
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


def points(series: Series) -> list[Point]:
    """The cells, less the needles that lie within the sliding window."""
    if not series.is_topk:
        return []
    placed = [trial for trial in series.trials if trial["depth"] is not None]
    far = [t for t in placed if t["target_tokens"] * (1 - t["depth"]) > WINDOW_TOKENS]
    cells = recall.cells(far, "value", "target_tokens")
    found = [Point(value, length, cell) for (value, length), cell in cells.items() if cell.judged]
    return sorted(found, key=lambda point: (point.length, point.coverage))


def table(series: Series) -> list[Json]:
    return [
        {series.key: p.value, "target_tokens": p.length, "coverage": p.coverage, **p.cell.row()}
        for p in points(series)
    ]


def health(series: Series) -> Health:
    every = points(series)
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
    if best := min(
        (p for p in holds if p.length == longest), key=lambda p: p.coverage, default=None
    ):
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
        return Health(
            "sound", say(text, length=tokens_label(longest), coverage=best.coverage), boundary
        )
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
