"""A sweep's results on one model: which value to use, and what they say about the indexer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from dsv4lab import files
from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say, tokens_label
from dsv4lab.experiments import Json, needle, stats
from dsv4lab.experiments.stats import FASTER, SAME, SLOWER, TOO_FEW, Cell, Comparison
from dsv4lab.records import Failure, NeedleRecord, Timing

TOPK = "index_topk"
COMPRESSION = 4  # index_topk counts entries that each stand for four tokens
WINDOW_TOKENS = 128  # the sliding window sees these whatever the indexer selects
LOW_COVERAGE = 1 / 8
WINS = (f"{FASTER}, confirmed", f"{FASTER}, provisional")
TEXT = files.data_beside(__file__, "sentences.yaml")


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
        return [value for value in self.values if self.cell(value, length).clean(self.planned)]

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


class CoverageCell(NamedTuple):
    value: str
    length: int
    coverage: float
    cell: Cell


class Health(NamedTuple):
    verdict: str  # sound, suspect or inconclusive
    sentence: Sentence
    boundary: tuple[float, float] | None = None  # the highest coverage that missed, and the next


def coverage_cells(series: Series) -> list[CoverageCell]:
    """The cells with their coverage. A needle within the sliding window is left out."""
    placed = [t for t in series.trials if series.key == TOPK and t["depth"] is not None]
    far = [t for t in placed if t["target_tokens"] * (1 - t["depth"]) > WINDOW_TOKENS]
    cells = stats.cells(far, "value", "target_tokens")
    found = [CoverageCell(v, n, coverage(int(v), n), c) for (v, n), c in cells.items() if c.judged]
    return sorted(found, key=lambda point: (point.length, point.coverage))


def coverage_table(series: Series) -> Iterator[Json]:
    for value, length, share, cell in coverage_cells(series):
        yield {series.key: value, "target_tokens": length, "coverage": share, **cell.row()}


def indexer_health(series: Series) -> Health:
    """Judge the indexer by its recall against its coverage. It is evidence, never proof."""
    every = coverage_cells(series)
    clean = [p for p in every if p.value in series.passing(p.length)]
    # Where the model misses with nothing left out, a miss says nothing about the selection.
    beyond = {p.length for p in every if p.coverage == 1 and p.cell.missed}
    beyond -= {p.length for p in clean if p.coverage < 1}
    usable = [p for p in every if p.length not in beyond]
    misses = [p for p in usable if p.cell.missed]
    passes = [p for p in clean if p.length not in beyond]
    holds = [p for p in passes if p.coverage <= LOW_COVERAGE]
    highest = max((p.coverage for p in misses), default=0.0)
    above = min((p.coverage for p in passes if p.coverage > highest), default=None)
    boundary = (highest, above) if misses and above else None
    held_at = {p.length for p in holds}
    telling = [p for p in misses if LOW_COVERAGE <= p.coverage < 1 and p.length not in held_at]
    if telling and any(p.coverage > telling[0].coverage for p in passes):
        worst = max(telling, key=lambda point: (point.coverage, point.length))
        said = say(TEXT["suspect"], length=tokens_label(worst.length), coverage=worst.coverage)
        return Health("suspect", said, boundary)
    longest = max((p.length for p in usable), default=0)
    if longest in held_at and highest <= LOW_COVERAGE:
        lowest = min(p.coverage for p in holds if p.length == longest)
        said = say(TEXT["sound"], length=tokens_label(longest), coverage=lowest)
        return Health("sound", said, boundary)
    if longest in held_at:
        return Health("inconclusive", say(TEXT["not_coverage"]), boundary)
    if beyond and not usable:
        return Health("inconclusive", say(TEXT["not_selection"]), boundary)
    return Health("inconclusive", say(TEXT["cannot_tell"]), boundary)


def redundant(values_at: dict[int, list[str]]) -> list[Sentence]:
    """Warn of values that all keep the whole context. Only the longest such length is named."""
    for length in sorted(values_at, reverse=True):
        whole = [value for value in values_at[length] if coverage(int(value), length) == 1]
        if len(whole) > 1:
            return [say(TEXT["redundant"], values=", ".join(whole), length=tokens_label(length))]
    return []


def standing(series: Series, length: int, timed: Comparison, value: str, rival: str) -> str:
    """Whether a value is faster or slower than a rival, and whether restarts confirmed that."""
    verdict = timed.verdict(value, rival)
    if verdict not in (FASTER, SLOWER):
        return verdict
    pair = (value, rival) if verdict == FASTER else (rival, value)
    held = stats.holds_across_restarts(*series.turns(length, *pair))
    return {True: f"{verdict}, confirmed", None: f"{verdict}, provisional", False: SAME}[held]


def contests(series: Series) -> Iterator[tuple[int, str, str]]:
    """Each length, winner and rival that fresh restarts have to confirm."""
    for length, timed in series.comparisons().items():
        for pair in (timed.winner(), _contenders(series, length, timed)):
            if pair and timed.verdict(*pair) == FASTER:
                yield length, *pair


def _contenders(series: Series, length: int, timed: Comparison) -> tuple[str, str] | None:
    """The fastest of the values that pass at this length, and the one it has to beat."""
    ranked = sorted((v for v in series.passing(length) if v in timed.blocks), key=timed.level)
    if len(ranked) < 2:
        return None
    usual = series.usual(length)
    return ranked[0], usual if usual in ranked[1:] else ranked[1]


def _choose(series: Series, length: int) -> tuple[str | None, Sentence]:
    if not series.passing(length):
        tried = any(series.cell(value, length).judged for value in series.values)
        return None, say("no value passed every trial" if tried else "not tested")
    usual, timed = series.usual(length), series.comparisons().get(length)
    if len(series.passing(length)) == 1:
        return usual, say("the only value that passed every trial")
    pair = _contenders(series, length, timed) if timed else None
    verdict = standing(series, length, timed, *pair) if timed and pair else "not timed"
    if pair and verdict == TOO_FEW:
        return pair[0], say("the lowest TTFT observed among those that pass; too few runs")
    if pair and verdict in WINS:
        return pair[0], say("the fastest that passes; {verdict}", verdict=say(verdict))
    if usual == series.own:
        return usual, say("the default, and it passes; {verdict}", verdict=say(verdict))
    return usual, say("the smallest that passes; {verdict}", verdict=say(verdict))


def recommend(series: Series) -> list[Json]:
    """For each length, the value to use and why."""
    rows = []
    for length in series.lengths:
        value, why = _choose(series, length)
        cells = {n: series.cell(value, n) for n in series.lengths} if value else {}
        unsafe = [n for n, cell in cells.items() if cell.missed]
        unknown = [n for n, c in cells.items() if not (c.missed or c.clean(series.planned))]
        row: Json = {"target_tokens": length, series.key: value, "why": why}
        row["passed"] = cells[length].label if value else None
        row["low_95"] = cells[length].interval[0] if value else None
        row.update(not_safe_at=lengths_label(unsafe), not_shown_at=lengths_label(unknown))
        rows.append(row)
    return rows


def _timing_line(series: Series, length: int, timed: Comparison) -> Sentence:
    best, pair = min(timed.blocks, key=timed.level), timed.winner()
    what = "TTFT at {length}" if series.times_prefill else "TTFT behind a prefill of {length}"
    facts: Json = {"what": say(what, length=tokens_label(length)), "key": series.key, "value": best}
    rival = pair[1] if pair else timed.baseline
    verdict = standing(series, length, timed, *pair) if pair else timed.verdict(best, rival)
    if verdict == SAME and pair:
        return say(TEXT["not_confirmed"], **facts)
    if verdict == SAME:
        return say(TEXT["within_noise"], what=facts["what"], drift=math.expm1(timed.drift))
    if best == rival:
        return say(TEXT["too_few_runs"], **facts)
    ratio = math.exp(timed.level(best) - timed.level(rival))
    gain = TEXT["prefill_gain"] if series.times_prefill else TEXT["gain"]
    facts["gain"] = say(gain, rival=rival, lower=1 - ratio, higher=1 / ratio - 1)
    return say(TEXT["fastest"], **facts, verdict=say(verdict))


def timing_table(series: Series) -> Iterator[Json]:
    for length, timed in series.comparisons().items():
        records = stats.usable(series.timings_at(length))
        groups = stats.grouped(records, "value", "phase")
        for (value, phase), block in stats.blocks(records).items():
            tokens = fmean(record["prompt_tokens"] or length for record in groups[value, phase])
            rate = tokens / block.typical_s if series.times_prefill else None
            verdict = "baseline" if value == timed.baseline else ""
            if phase == "sweep" and not verdict:
                verdict = standing(series, length, timed, value, timed.baseline)
            row = {series.key: value, "target_tokens": length, "phase": phase, **block.row()}
            yield row | {"prefill_tok_s": rate, "verdict": verdict}


def _choices(series: Series) -> dict[str | None, list[int]]:
    """The lengths at which each value is the one to use. Under None, those that have none."""
    chosen: dict[str | None, list[int]] = {}
    for length in series.lengths:
        chosen.setdefault(_choose(series, length)[0], []).append(length)
    return chosen


def _findings(series: Series) -> Iterator[Sentence]:
    for value, lengths in _choices(series).items():
        facts = {"key": series.key, "lengths": lengths_label(lengths)}
        if value is None:
            failing = [n for n in lengths if any(series.cell(v, n).missed for v in series.values)]
            if failing:
                yield say(TEXT["none_passed"], key=series.key, lengths=lengths_label(failing))
            if unjudged := [n for n in lengths if n not in failing]:
                yield say(TEXT["too_few_answers"], lengths=lengths_label(unjudged))
        elif unsafe := [n for n in series.lengths if series.cell(value, n).missed]:
            yield say(TEXT["use_with_care"], value=value, unsafe=lengths_label(unsafe), **facts)
        else:
            yield say(TEXT["use"], value=value, **facts)
    for length, timed in series.comparisons().items():
        if len(timed.blocks) > 1:
            yield _timing_line(series, length, timed)
    if coverage_cells(series):
        yield (health := indexer_health(series)).sentence
        if health.boundary:
            yield say(TEXT["boundary"], low=health.boundary[0], high=health.boundary[1])


def _warnings(series: Series) -> Iterator[Sentence]:
    yield from (*series.notes, *needle.caveats(series.trials))
    for length, passed, missed in series.reversals() if series.key == TOPK else ():
        yield say(TEXT["not_monotonic"], length=tokens_label(length), passed=passed, missed=missed)
    for value, failure in series.failures.items():
        kind = failure["diagnosis"]["kind"]
        yield say(TEXT["unfinished"], key=series.key, value=value, kind=kind, what=failure["what"])
    for (value, length), cell in series.cells.items():
        if not (cell.missed or cell.clean()):
            yield say(TEXT["undecided"], key=series.key, value=value, length=tokens_label(length))
    if elsewhere := dict.fromkeys(r["value"] for r in series.timings if not series.is_alike(r)):
        yield say(TEXT["other_hardware"], values=", ".join(elsewhere))
    if lost := len(series.timings) - len(stats.usable(series.timings)):
        yield say(TEXT["timings_left_out"], count=lost)


def _in_arm(series: Series, line: Sentence) -> Sentence:
    return say("{arm}: {line}", arm=series.name, line=line) if series.name else line


def conclude(results: list[Series]) -> Conclusion:
    """Sum up every arm. It fails only when no point gave a result."""
    lines = [_in_arm(series, line) for series in results for line in _findings(series)]
    warnings = [_in_arm(series, line) for series in results for line in _warnings(series)]
    headlines = []
    for series in results:
        if series.key == TOPK:
            tried = {n: series.tried(n) for n in {*series.lengths, *series.comparisons()}}
            warnings += [line for line in redundant(tried) if line not in warnings]
        chosen = [f"{lengths_label(n)}\u00a0→\u00a0{v or '✗'}" for v, n in _choices(series).items()]
        if chosen:
            line = say("{key} by length: {choices}", key=series.key, choices="; ".join(chosen))
            headlines.append(("What to use", _in_arm(series, line)))
    measured = any(stats.Cell(s.trials).judged or stats.usable(s.timings) for s in results)
    if not measured:
        lines.insert(0, say("No point of the sweep gave a result."))
    return Conclusion(lines, warnings, measured, headlines=headlines)
