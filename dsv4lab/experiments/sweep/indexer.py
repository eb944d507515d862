"""What recall against coverage says about the indexer.

Coverage is the share of a prompt that the indexer may keep. A sound indexer finds the needle when
it keeps only 1/8. A weak one finds it only when it keeps nearly everything.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say, tokens_label
from dsv4lab.experiments import stats
from dsv4lab.experiments.stats import Cell
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.model import TOPK, coverage, in_window

LOW_COVERAGE = 1 / 8
SHORTEST_TELLING_TOKENS = 2048  # in shorter prompts even the miniature's weak indexer passes
FALSE_SUSPECT_RATE = 0.05
CHANCE_ABOVE_LOW = 0.1  # of the misses from 1/8 up, taken by themselves


class IndexerVerdict(StrEnum):
    SOUND = "sound"
    SUSPECT = "suspect"
    INCONCLUSIVE = "inconclusive"


class CoverageCell(NamedTuple):
    value: str
    length: int
    coverage: float
    cell: Cell
    passes: bool  # every planned trial


class Health(NamedTuple):
    verdict: IndexerVerdict
    sentence: Sentence
    boundary: tuple[float, float] | None = None  # the highest coverage that missed, and the next
    length: int = 0  # that the boundary belongs to


ByLength = dict[int, list[CoverageCell]]  # the longest first. Each list ascends by coverage


def coverage_cells(series: Series) -> list[CoverageCell]:
    """The cells with their coverage. A needle within the sliding window is left out."""
    if series.key != TOPK:
        return []
    far = [
        trial
        for trial in series.trials
        if trial["depth"] is not None and not in_window(trial["target_tokens"], trial["depth"])
    ]
    cells = []
    for (value, length), cell in stats.cells(far, "value", "target_tokens").items():
        if cell.judged:
            passes = value in series.passing(length)
            cells.append(CoverageCell(value, length, coverage(int(value), length), cell, passes))
    return sorted(cells, key=lambda each: (each.length, each.coverage))


def coverage_table(series: Series) -> Iterator[Json]:
    for value, length, share, cell, _ in coverage_cells(series):
        yield {series.key: value, "target_tokens": length, "coverage": share, **cell.row()}


def indexer_health(series: Series) -> Health:
    """Judge the indexer by its recall against its coverage. It is evidence, never proof.

    A verdict and its boundary come from one length, since a model's recall differs by length too.
    """
    lengths = sorted({trial["target_tokens"] for trial in series.trials}, reverse=True)
    if not lengths:
        return Health(IndexerVerdict.INCONCLUSIVE, _cannot_tell())
    by_length: ByLength = {length: [] for length in lengths}
    for each in coverage_cells(series):
        by_length[each.length].append(each)
    if suspect := _suspect(by_length):
        return suspect

    longest = lengths[0]
    held = [each for each in by_length[longest] if each.coverage <= LOW_COVERAGE and each.passes]
    if not held:
        why = _why_nothing_held(longest, by_length[longest])
    elif _highest_faulty_coverage(series) > LOW_COVERAGE:
        why = say(
            "Recall held at low coverage and missed at a higher one, so coverage does not "
            "explain the misses."
        )
    elif longest < SHORTEST_TELLING_TOKENS:
        why = say(
            "Recall held at low coverage, but at {length} tokens a weak indexer can do that too. "
            "Add a length of 2K or more.",
            length=tokens_label(longest),
        )
    else:
        sentence = say(
            "Recall holds at low coverage: every key was found at {length} tokens with "
            "{coverage:.2g} of the context kept. That is evidence, not proof, that the "
            "indexer is sound.",
            length=tokens_label(longest),
            coverage=held[0].coverage,
        )
        return Health(IndexerVerdict.SOUND, sentence, _boundary(by_length[longest]), longest)
    for length, cells in by_length.items():
        if boundary := _boundary(cells):
            return Health(IndexerVerdict.INCONCLUSIVE, why, boundary, length)
    return Health(IndexerVerdict.INCONCLUSIVE, why)


def _suspect(by_length: ByLength) -> Health | None:
    """The verdict at the longest length whose misses speak against the indexer, if any does."""
    num_tests = sum(len(_telling(cells)) for cells in by_length.values())
    for length, cells in by_length.items():
        telling = _telling(cells)
        if any(_is_beyond_chance(cells, cut, num_tests) for cut in telling):
            sentence = say(
                "Recall needs high coverage: it missed at {length} tokens with {coverage:.4g} "
                "of the context kept. That is evidence, not proof, that the indexer is "
                "suspect, and that a higher index_topk only hides it.",
                length=tokens_label(length),
                coverage=max(each.coverage for each in telling if each.cell.missed),
            )
            return Health(IndexerVerdict.SUSPECT, sentence, _boundary(cells), length)
    return None


def _highest_faulty_coverage(series: Series) -> float:
    """The highest coverage at which a needle was missed or garbled, at any length."""
    shares = [each.coverage for each in coverage_cells(series) if each.cell.missed]
    for trial in series.trials:
        if trial.get("flaw"):
            shares.append(coverage(int(trial["value"]), trial["target_tokens"]))
    return max(shares, default=0)


def _why_nothing_held(length: int, cells: list[CoverageCell]) -> Sentence:
    """Why there is no verdict, when no low coverage passed at the longest length."""
    if cells and all(each.cell.missed for each in cells):
        if cells[-1].coverage == 1:
            return say(
                "Keys were missed with the whole context kept, so the indexer's selection is "
                "not the cause."
            )
        return say(
            "At {length} tokens every value missed, so the indexer cannot be judged. Add a value "
            "that keeps the whole context.",
            length=tokens_label(length),
        )
    if any(each.cell.missed for each in _telling(cells)):
        return say(
            "At {length} tokens the misses are few enough to be chance, so the indexer cannot be "
            "judged. Raise topk_sweep.repeats.",
            length=tokens_label(length),
        )
    return _cannot_tell()


def _cannot_tell() -> Sentence:
    return say(
        "These cells cannot tell a sound indexer from a weak one. Add a value whose "
        "coverage is about 1/8 at the longest length."
    )


def _telling(cells: list[CoverageCell]) -> list[CoverageCell]:
    """The cells of one length at which misses would speak against the indexer.

    They keep at least 1/8 of the context, a higher coverage passes, and no low one does.
    """
    passing = [each.coverage for each in cells if each.passes]
    if not passing or min(passing) <= LOW_COVERAGE:
        return []
    return [each for each in cells if LOW_COVERAGE <= each.coverage < max(passing)]


def _is_beyond_chance(cells: list[CoverageCell], cut: CoverageCell, num_tests: int) -> bool:
    """Whether the misses up to the coverage of `cut` are too many to be stray ones.

    A sound indexer may miss below 1/8, so the cells from there on must also tell by themselves.
    """
    if not cut.cell.missed:
        return False
    above = [each for each in cells if each.coverage > cut.coverage]
    up_to = [each for each in cells if each.coverage <= cut.coverage]
    from_low = [each for each in up_to if each.coverage >= LOW_COVERAGE]
    missed_above, judged_above = _counts(above)
    stray_rate = max(stats.STRAY_MISS_RATE, missed_above / judged_above)
    if stats.chance(*_counts(up_to), stray_rate) * num_tests > FALSE_SUSPECT_RATE + 1e-9:
        return False
    return stats.chance(*_counts(from_low), stray_rate) <= CHANCE_ABOVE_LOW


def _counts(cells: list[CoverageCell]) -> tuple[int, int]:
    """The wrong trials of these cells, and the judged ones."""
    return sum(each.cell.wrong for each in cells), sum(each.cell.judged for each in cells)


def _boundary(cells: list[CoverageCell]) -> tuple[float, float] | None:
    """Within one length, the highest coverage that missed and the next that passed."""
    missed = max((each.coverage for each in cells if each.cell.missed), default=1)
    above = [each.coverage for each in cells if each.coverage > missed and each.passes]
    return (missed, min(above)) if above else None
