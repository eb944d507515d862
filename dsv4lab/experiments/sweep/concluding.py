"""A sweep's conclusion, in sentences."""

import math
from collections.abc import Iterator

from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, joined, lengths_label, say, tokens_label
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.sweep import analysis, checks
from dsv4lab.experiments.sweep.analysis import Standing
from dsv4lab.experiments.sweep.indexer import IndexerVerdict, coverage_cells, indexer_health
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.model import TOPK, coverage


def conclude(results: list[Series]) -> Conclusion:
    """Sum up every arm."""
    conclusion = Conclusion([])
    for series in results:
        conclusion.lines += map(series.named, _findings(series))
        conclusion.warnings += map(series.named, _warnings(series))
    for series in results:
        if series.engine:
            line = say("{arm} ran on {engine}.", arm=series.name, engine=series.engine)
            conclusion.lines.append(line)
        if series.key == TOPK:
            lengths = {*series.lengths, *series.comparisons()}
            lines = redundant({length: series.tried(length) for length in lengths})
            conclusion.warnings += [line for line in lines if line not in conclusion.warnings]
        if headline := _in_plain_words(series):
            conclusion.headlines.append(("What to use", headline))
    return conclusion + checks.conclude(results)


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


def all_in_the_window(lengths: list[int]) -> Sentence:
    return say(
        "At {lengths} tokens every needle is in the sliding window, so nothing is "
        "shown about index_topk. Add a depth nearer the start.",
        lengths=lengths_label(lengths),
    )


def _choices(series: Series) -> dict[str | None, list[int]]:
    """The lengths at which each value is the one to use. Under None, those that have none."""
    lengths_of: dict[str | None, list[int]] = {}
    for length in series.lengths:
        lengths_of.setdefault(analysis.choose(series, length).value, []).append(length)
    return lengths_of


def _findings(series: Series) -> Iterator[Sentence]:
    for value, lengths in _choices(series).items():
        if value is None:
            yield from _why_no_value(series, lengths)
        else:
            yield _advice(series, value, lengths)
    for length, timed in series.comparisons().items():
        if len(timed.blocks) > 1:
            yield _fastest(series, length, timed)
    if coverage_cells(series):
        health = indexer_health(series)
        yield health.sentence
        if health.boundary:
            low, high = health.boundary
            yield say(
                "At {length} tokens the boundary lies between coverage {low:.4g}, the highest "
                "that missed, and {high:.4g}.",
                low=low,
                high=high,
                length=tokens_label(health.length),
            )


def _advice(series: Series, value: str, lengths: list[int]) -> Sentence:
    facts = {"value": value, "key": series.key, "lengths": lengths_label(lengths)}
    if unsafe := analysis.unsafe_lengths(series, value):
        return say(
            "Use {key} {value} at {lengths} tokens. It is not safe at {unsafe}.",
            unsafe=lengths_label(unsafe),
            **facts,
        )
    return say("Use {key} {value} at {lengths} tokens.", **facts)


def _none_passed(series: Series, lengths: list[int]) -> Sentence:
    return say(
        "At {lengths} tokens no value of {key} passed every trial.",
        key=series.key,
        lengths=lengths_label(lengths),
    )


def _why_no_value(series: Series, lengths: list[int]) -> Iterator[Sentence]:
    near = []
    failing = []
    unjudged = []
    for length in lengths:
        if series.shows_nothing(length):
            near.append(length)
        elif any(series.cell(value, length).missed for value in series.values):
            failing.append(length)
        else:
            unjudged.append(length)
    if near:
        yield all_in_the_window(near)
    if failing:
        yield _none_passed(series, failing)
    if unjudged:
        yield say(
            "At {lengths} tokens too few answers came to judge any value.",
            lengths=lengths_label(unjudged),
        )


def _fastest(series: Series, length: int, timed: stats.WithinASweep) -> Sentence:
    """Which value had the lowest time at one length, and whether that is more than chance."""
    if series.times_prefill:
        what = say("TTFT at {length}", length=tokens_label(length))
    else:
        what = say("TTFT behind a prefill of {length}", length=tokens_label(length))
    best = min(timed.blocks, key=timed.log_time)
    facts = {"what": what, "key": series.key, "value": best}
    pair = timed.winner()
    rival = pair[1] if pair else timed.baseline
    standing = analysis.standing(series, length, timed, best, rival)
    if standing is Standing.SAME and pair:
        return say(
            "{what}: no difference. {key} {value} looked faster, and fresh restarts did not "
            "confirm it.",
            **facts,
        )
    if standing is Standing.SAME:
        return say(
            "{what}: no difference. No setting is fastest beyond the noise and the drift of "
            "{drift:+.0%}.",
            what=what,
            drift=math.expm1(timed.drift),
        )
    if best == rival:
        return say(
            "{what}: the lowest observed is with {key} {value}. Verdict: too few runs.", **facts
        )
    ratio = math.exp(timed.log_time(best) - timed.log_time(rival))
    return say(
        "{what}: the lowest observed is with {key} {value}, {gain}. Verdict: {verdict}.",
        **facts,
        gain=_gain(series, rival, ratio),
        verdict=analysis.IN_WORDS[standing],
    )


def _gain(series: Series, rival: str, ratio: float) -> Sentence:
    """`ratio` is the best time over the rival's. An article may cite `higher` in either case."""
    facts: dict[str, str | float] = {"rival": rival, "lower": 1 - ratio, "higher": 1 / ratio - 1}
    if series.times_prefill:
        return say(
            "{lower:.1%} lower than with {rival} (effective prefill {higher:.1%} higher)", **facts
        )
    return say("{lower:.1%} lower than with {rival}", **facts)


def _warnings(series: Series) -> Iterator[Sentence]:
    yield from series.notes
    yield from needle.caveats([trial for trial in series.trials if not server_fault(trial)])
    yield from stats.Cell(checks.garbled(series, starved=True)).flaws()
    if series.key != TOPK:
        return
    for length, passed, missed in series.reversals():
        yield say(
            "Not monotonic at {length} tokens: {passed} passed, and the larger {missed} missed.",
            length=tokens_label(length),
            passed=passed,
            missed=missed,
        )


def _in_plain_words(series: Series) -> Sentence | None:
    """For the run's card: what to use at each length, and what that says of the indexer."""
    choices = _choices(series)
    without_a_value = choices.pop(None, [])
    with_a_miss = {length for (_, length), cell in series.cells.items() if cell.missed}
    lines = []
    if choices:
        each = [
            say("{value} at {lengths} tokens", value=str(value), lengths=lengths_label(lengths))
            for value, lengths in choices.items()
        ]
        lines.append(
            say(
                "The model found every hidden key with {key} {choices}.",
                key=series.key,
                choices=joined(each, "{first}; {second}"),
            )
        )
        if with_a_miss - set(without_a_value):
            lines.append(say("Some other values missed keys."))
    if failing := [length for length in without_a_value if length in with_a_miss]:
        lines.append(_none_passed(series, failing))
    if unknown := [length for length in without_a_value if length not in with_a_miss]:
        lines.append(
            say("At {lengths} tokens the trials decide nothing.", lengths=lengths_label(unknown))
        )
    lines += _indexer_in_plain_words(series)
    if not lines:
        return None
    if series.name:
        return say("Variant “{arm}”: {line}", arm=series.name, line=joined(lines))
    return joined(lines)


def _indexer_in_plain_words(series: Series) -> Iterator[Sentence]:
    verdict = indexer_health(series).verdict if coverage_cells(series) else None
    if verdict is IndexerVerdict.SOUND:
        yield say(
            "A small part of the prompt was enough, which suggests that the indexer picks well."
        )
    elif verdict is IndexerVerdict.SUSPECT:
        yield say("It has to keep much of the prompt, which suggests that the indexer picks badly.")
