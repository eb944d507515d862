"""A sweep's conclusion: which value to use at each length, and which is the fastest."""

import math
from collections.abc import Iterator
from statistics import fmean

from dsv4lab.base.files import Json
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, joined, lengths_label, say, tokens_label
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.stats import FASTER, SAME, SLOWER, TOO_FEW, Cell, Comparison
from dsv4lab.experiments.sweep import checks
from dsv4lab.experiments.sweep.indexer import coverage_cells, indexer_health
from dsv4lab.experiments.sweep.series import TEXT, Series
from dsv4lab.model import TOPK, coverage

WINS = (f"{FASTER}, confirmed", f"{FASTER}, provisional")


def redundant(values_at: dict[int, list[str]]) -> list[Sentence]:
    """Warn of values that all keep the whole context. Only the longest such length is named."""
    for length in sorted(values_at, reverse=True):
        whole = [value for value in values_at[length] if coverage(int(value), length) == 1]
        if len(whole) > 1:
            return [
                say(
                    "index_topk {values} all keep the whole context up to {length} tokens, so "
                    "a difference between them there cannot come from sparser attention.",
                    values=", ".join(whole),
                    length=tokens_label(length),
                )
            ]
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
    if series.shows_nothing(length):
        return None, say("every needle was in the window")
    if not series.passing(length):
        tried = any(series.cell(value, length).judged for value in series.values)
        return None, say("no value passed every trial" if tried else "not tested")
    usual, timed = series.usual(length), series.comparisons().get(length)
    if len(series.tried(length)) == 1:
        return usual, say("the only value that was tried, and it passes")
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
        return say(
            "{what}: no difference. {key} {value} looked faster, and fresh restarts did not "
            "confirm it.",
            **facts,
        )
    if verdict == SAME:
        return say(
            "{what}: no difference. No setting is fastest beyond the noise and the drift of "
            "{drift:+.0%}.",
            what=facts["what"],
            drift=math.expm1(timed.drift),
        )
    if best == rival:
        return say(
            "{what}: the lowest observed is with {key} {value}. Verdict: too few runs.", **facts
        )
    ratio = math.exp(timed.level(best) - timed.level(rival))
    gain = (
        "{lower:.1%} lower than with {rival} (effective prefill {higher:.1%} higher)"
        if series.times_prefill
        else "{lower:.1%} lower than with {rival}"
    )
    facts["gain"] = say(gain, rival=rival, lower=1 - ratio, higher=1 / ratio - 1)
    return say(
        "{what}: the lowest observed is with {key} {value}, {gain}. Verdict: {verdict}.",
        **facts,
        verdict=say(verdict),
    )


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
            if near := [n for n in lengths if series.shows_nothing(n)]:
                yield say(
                    "At {lengths} tokens every needle is in the sliding window, so nothing is "
                    "shown about index_topk. Add a depth nearer the start.",
                    lengths=lengths_label(near),
                )
            lengths = [n for n in lengths if n not in near]
            failing = [n for n in lengths if any(series.cell(v, n).missed for v in series.values)]
            if failing:
                yield say(
                    "At {lengths} tokens no value of {key} passed every trial.",
                    key=series.key,
                    lengths=lengths_label(failing),
                )
            if unjudged := [n for n in lengths if n not in failing]:
                yield say(
                    "At {lengths} tokens too few answers came to judge any value.",
                    lengths=lengths_label(unjudged),
                )
        elif unsafe := [n for n in series.lengths if series.cell(value, n).missed]:
            yield say(
                "Use {key} {value} at {lengths} tokens. It is not safe at {unsafe}.",
                value=value,
                unsafe=lengths_label(unsafe),
                **facts,
            )
        else:
            yield say("Use {key} {value} at {lengths} tokens.", value=value, **facts)
    for length, timed in series.comparisons().items():
        if len(timed.blocks) > 1:
            yield _timing_line(series, length, timed)
    if coverage_cells(series):
        yield (health := indexer_health(series)).sentence
        if health.boundary:
            (low, high), length_label = health.boundary, tokens_label(health.length)
            yield say(
                "At {length} tokens the boundary lies between coverage {low:.4g}, the highest "
                "that missed, and {high:.4g}.",
                low=low,
                high=high,
                length=length_label,
            )


def _warnings(series: Series) -> Iterator[Sentence]:
    yield from series.notes
    yield from needle.caveats([trial for trial in series.trials if not server_fault(trial)])
    yield from Cell(checks.garbled(series, starved=True)).flaws()
    for length, passed, missed in series.reversals() if series.key == TOPK else ():
        yield say(
            "Not monotonic at {length} tokens: {passed} passed, and the larger {missed} missed.",
            length=tokens_label(length),
            passed=passed,
            missed=missed,
        )


def _in_plain_words(series: Series) -> Sentence | None:
    """What to use at each length, and what that says of the indexer."""
    chosen, lines = _choices(series), []
    lost = chosen.pop(None, [])
    missed = {length for (_, length), cell in series.cells.items() if cell.missed}
    if chosen:
        each = (
            say("{value} at {lengths} tokens", value=str(v), lengths=lengths_label(n))
            for v, n in chosen.items()
        )
        lines.append(
            say(
                "The model found every hidden key with {key} {choices}.",
                key=series.key,
                choices=joined(each, "{first}; {second}"),
            )
        )
        lines += [say("Some other values missed keys.")] if missed - set(lost) else []
    if failing := [n for n in lost if n in missed]:
        lines.append(
            say(
                "At {lengths} tokens no value of {key} passed every trial.",
                key=series.key,
                lengths=lengths_label(failing),
            )
        )
    if unknown := [n for n in lost if n not in missed]:
        lines.append(
            say("At {lengths} tokens the trials decide nothing.", lengths=lengths_label(unknown))
        )
    verdict = indexer_health(series).verdict if coverage_cells(series) else None
    if verdict in ("sound", "suspect"):
        lines.append(say(TEXT["seems_sound" if verdict == "sound" else "seems_suspect"]))
    return joined(lines) if lines else None


def conclude(results: list[Series]) -> Conclusion:
    """Sum up every arm."""
    lines = [series.named(line) for series in results for line in _findings(series)]
    lines += [
        say("{arm} ran on {engine}.", arm=s.name, engine=s.engine) for s in results if s.engine
    ]
    warnings = [series.named(line) for series in results for line in _warnings(series)]
    headlines = []
    for series in results:
        if series.key == TOPK:
            tried = {n: series.tried(n) for n in {*series.lengths, *series.comparisons()}}
            warnings += [line for line in redundant(tried) if line not in warnings]
        if line := _in_plain_words(series):
            named = (
                say("Variant “{arm}”: {line}", arm=series.name, line=line) if series.name else line
            )
            headlines.append(("What to use", named))
    return Conclusion(lines, warnings, headlines=headlines) + checks.conclude(results)
