"""What recall against coverage says about the indexer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say, tokens_label
from dsv4lab.experiments import stats
from dsv4lab.experiments.stats import Cell
from dsv4lab.experiments.sweep.series import TEXT, Series
from dsv4lab.model import TOPK, coverage, in_window

LOW_COVERAGE = 1 / 8
SHORTEST_TELLING_TOKENS = 2048  # in shorter prompts even the miniature's weak indexer passes
FALSE_SUSPECT_RATE = 0.05


class CoverageCell(NamedTuple):
    value: str
    length: int
    coverage: float
    cell: Cell
    passes: bool  # every planned trial


class Health(NamedTuple):
    verdict: str  # sound, suspect or inconclusive
    sentence: Sentence
    boundary: tuple[float, float] | None = None  # the highest coverage that missed, and the next
    length: int = 0  # that the boundary belongs to


def coverage_cells(series: Series) -> list[CoverageCell]:
    """The cells with their coverage. A needle within the sliding window is left out."""
    placed = [t for t in series.trials if series.key == TOPK and t["depth"] is not None]
    far = [t for t in placed if not in_window(t["target_tokens"], t["depth"])]
    found = [
        CoverageCell(value, n, coverage(int(value), n), cell, value in series.passing(n))
        for (value, n), cell in stats.cells(far, "value", "target_tokens").items()
        if cell.judged
    ]
    return sorted(found, key=lambda point: (point.length, point.coverage))


def coverage_table(series: Series) -> Iterator[Json]:
    for value, length, share, cell, _ in coverage_cells(series):
        yield {series.key: value, "target_tokens": length, "coverage": share, **cell.row()}


def indexer_health(series: Series) -> Health:
    """Judge the indexer by its recall against its coverage. It is evidence, never proof.

    A verdict and its boundary come from one length, since a model's recall differs by length too.
    """
    if not (tried := sorted({trial["target_tokens"] for trial in series.trials}, reverse=True)):
        return Health(
            "inconclusive",
            say(
                "These cells cannot tell a sound indexer from a weak one. Add a value whose "
                "coverage is about 1/8 at the longest length."
            ),
        )
    cells = coverage_cells(series)
    at = {length: [point for point in cells if point.length == length] for length in tried}
    telling = {n: _telling(at[n]) for n in tried}
    chances = sum(map(len, telling.values()))
    for length in tried:
        if any(_beyond_chance(at[length], cut, chances) for cut in telling[length]):
            worst = max(point.coverage for point in telling[length] if point.cell.missed)
            said = say(
                "Recall needs high coverage: it missed at {length} tokens with {coverage:.4g} "
                "of the context kept. That is evidence, not proof, that the indexer is "
                "suspect, and that a higher index_topk only hides it.",
                length=tokens_label(length),
                coverage=worst,
            )
            return Health("suspect", said, _boundary(at[length]), length)
    longest = at[tried[0]]
    held = [point for point in longest if point.coverage <= LOW_COVERAGE and point.passes]
    misses = [point for point in cells if point.cell.missed]
    garbled = [t for t in series.trials if t.get("flaw") and series.key == TOPK]
    shares = [coverage(int(t["value"]), t["target_tokens"]) for t in garbled]
    if held and max([0, *shares, *(p.coverage for p in misses)]) > LOW_COVERAGE:
        why = "not_coverage"
    elif held and tried[0] < SHORTEST_TELLING_TOKENS:
        why = "too_short"
    elif held:
        said = say(
            "Recall holds at low coverage: every key was found at {length} tokens with "
            "{coverage:.2g} of the context kept. That is evidence, not proof, that the "
            "indexer is sound.",
            length=tokens_label(tried[0]),
            coverage=held[0].coverage,
        )
        return Health("sound", said, _boundary(longest), tried[0])
    elif longest and all(p.cell.missed for p in longest):
        why = "not_selection" if longest[-1].coverage == 1 else "every_value_missed"
    else:
        why = "too_few_misses" if any(p.cell.missed for p in telling[tried[0]]) else "cannot_tell"
    bounded = next((n for n in tried if _boundary(at[n])), 0)
    said = say(TEXT[why], length=tokens_label(tried[0]))
    return Health("inconclusive", said, _boundary(at.get(bounded, [])), bounded)


def _telling(points: list[CoverageCell]) -> list[CoverageCell]:
    """The cells of one length at which misses would speak against the indexer.

    They keep at least 1/8 of the context, a higher coverage passes, and no low one does.
    """
    passing = [point.coverage for point in points if point.passes]
    if not passing or min(passing) <= LOW_COVERAGE:
        return []
    return [point for point in points if LOW_COVERAGE <= point.coverage < max(passing)]


def _beyond_chance(points: list[CoverageCell], cut: CoverageCell, chances: int) -> bool:
    """Whether the misses up to this cell's coverage are too many to be stray ones.

    A sound indexer may miss below 1/8, so the cells from there on must also tell by themselves.
    """

    def counts(low: float, high: float) -> tuple[int, int]:
        cells = [point.cell for point in points if low <= point.coverage <= high]
        return sum(c.judged - c.passed for c in cells), sum(c.judged for c in cells)

    missed, judged = counts(math.nextafter(cut.coverage, 2), 1)
    rate = max(stats.STRAY_MISS_RATE, missed / judged)
    every, own = (stats.chance(*counts(low, cut.coverage), rate) for low in (0, LOW_COVERAGE))
    return cut.cell.missed and every * chances <= FALSE_SUSPECT_RATE + 1e-9 and own <= 0.1


def _boundary(points: list[CoverageCell]) -> tuple[float, float] | None:
    """Within one length, the highest coverage that missed and the next that passed."""
    missed = max((point.coverage for point in points if point.cell.missed), default=1)
    above = [point.coverage for point in points if point.coverage > missed and point.passes]
    return (missed, min(above)) if above else None
