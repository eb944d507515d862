"""Which value to use at each length, and which is the fastest."""

from collections.abc import Iterator
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, lengths_label, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.stats import WithinASweep
from dsv4lab.experiments.sweep.series import Series


class Standing(StrEnum):
    """How a value's time stands against a rival's. A run's tables hold these codes."""

    FASTER_CONFIRMED = "faster, confirmed"  # by fresh restarts
    FASTER_PROVISIONAL = "faster, provisional"
    SLOWER_CONFIRMED = "slower, confirmed"
    SLOWER_PROVISIONAL = "slower, provisional"
    SAME = stats.SAME
    TOO_FEW = stats.TOO_FEW
    NOT_TIMED = "not timed"


WINS = (Standing.FASTER_CONFIRMED, Standing.FASTER_PROVISIONAL)
IN_WORDS = {
    Standing.FASTER_CONFIRMED: say("faster, confirmed"),
    Standing.FASTER_PROVISIONAL: say("faster, provisional"),
    Standing.SLOWER_CONFIRMED: say("slower, confirmed"),
    Standing.SLOWER_PROVISIONAL: say("slower, provisional"),
    Standing.SAME: say("no difference"),
    Standing.TOO_FEW: say("too few runs"),
    Standing.NOT_TIMED: say("not timed"),
}


class Duel(NamedTuple):
    """A win at one length that fresh restarts have to confirm."""

    length: int
    winner: str
    rival: str


class Choice(NamedTuple):
    value: str | None
    why: Sentence


def standing(series: Series, length: int, timed: WithinASweep, value: str, rival: str) -> Standing:
    """Whether a value is faster or slower than a rival, and whether restarts confirmed that."""
    verdict = timed.verdict(value, rival)
    if verdict == stats.TOO_FEW:
        return Standing.TOO_FEW
    if verdict == stats.SAME:
        return Standing.SAME
    is_faster = verdict == stats.FASTER
    duel = Duel(length, value, rival) if is_faster else Duel(length, rival, value)
    holds = stats.holds_across_restarts(*series.turns(*duel))
    if holds is None:
        return Standing.FASTER_PROVISIONAL if is_faster else Standing.SLOWER_PROVISIONAL
    if holds:
        return Standing.FASTER_CONFIRMED if is_faster else Standing.SLOWER_CONFIRMED
    return Standing.SAME


def duels(series: Series) -> Iterator[Duel]:
    """At each length, the win of the fastest value, and that of the fastest that passes."""
    for length, timed in series.comparisons().items():
        for pair in (timed.winner(), _fastest_passing(series, length, timed)):
            if pair and timed.verdict(*pair) == stats.FASTER:
                yield Duel(length, *pair)


def _fastest_passing(series: Series, length: int, timed: WithinASweep) -> tuple[str, str] | None:
    """The fastest of the values that pass at this length, and the one that it has to beat."""
    candidates = [value for value in series.passing(length) if value in timed.blocks]
    if len(candidates) < 2:
        return None
    fastest, *slower = sorted(candidates, key=timed.log_time)
    usual = series.usual(length)
    return fastest, usual if usual in slower else slower[0]


def choose(series: Series, length: int) -> Choice:
    """The value to use at this length. Speed decides only among the values that pass."""
    if series.shows_nothing(length):
        return Choice(None, say("every needle was in the window"))
    passing = series.passing(length)
    if not passing:
        if any(series.cell(value, length).judged for value in series.values):
            return Choice(None, say("no value passed every trial"))
        return Choice(None, say("not tested"))
    usual = series.usual(length)
    if len(series.tried(length)) == 1:
        return Choice(usual, say("the only value that was tried, and it passes"))
    if len(passing) == 1:
        return Choice(usual, say("the only value that passed every trial"))

    speed = Standing.NOT_TIMED
    timed = series.comparisons().get(length)
    pair = _fastest_passing(series, length, timed) if timed else None
    if timed and pair:
        fastest, rival = pair
        speed = standing(series, length, timed, fastest, rival)
        if speed is Standing.TOO_FEW:
            why = say("the lowest TTFT observed among those that pass; too few runs")
            return Choice(fastest, why)
        if speed in WINS:
            why = say("the fastest that passes; {verdict}", verdict=IN_WORDS[speed])
            return Choice(fastest, why)
    if usual == series.default:
        return Choice(usual, say("the default, and it passes; {verdict}", verdict=IN_WORDS[speed]))
    return Choice(usual, say("the smallest that passes; {verdict}", verdict=IN_WORDS[speed]))


def unsafe_lengths(series: Series, value: str) -> list[int]:
    """The lengths at which this value missed a needle."""
    return [length for length in series.lengths if series.cell(value, length).missed]


def _unproven_lengths(series: Series, value: str) -> list[int]:
    """The lengths at which this value missed nothing, and did not pass every trial either."""
    cells = {length: series.cell(value, length) for length in series.lengths}
    return [n for n, cell in cells.items() if not cell.missed and not cell.clean(series.planned)]


def recommend(series: Series) -> list[Json]:
    """A table's rows: for each length, the value to use and why."""
    rows = []
    for length in series.lengths:
        value, why = choose(series, length)
        row: Json = {"target_tokens": length, series.key: value, "why": why}
        row |= {"passed": None, "low_95": None, "not_safe_at": "", "not_shown_at": ""}
        if value:
            cell = series.cell(value, length)
            row["passed"] = cell.label
            row["low_95"] = cell.interval[0]
            row["not_safe_at"] = lengths_label(unsafe_lengths(series, value))
            row["not_shown_at"] = lengths_label(_unproven_lengths(series, value))
        rows.append(row)
    return rows


def timing_table(series: Series) -> Iterator[Json]:
    """A table's rows: one for each value, length and start of the server."""
    for length, timed in series.comparisons().items():
        records = stats.usable(series.timings_at(length))
        groups = stats.grouped(records, "value", "phase")
        for (value, phase), block in stats.blocks(records).items():
            tokens = fmean(record["prompt_tokens"] or length for record in groups[value, phase])
            rate = tokens / block.typical_s if series.times_prefill else None
            if value == timed.baseline:
                verdict = "baseline"
            elif phase == stats.SWEEP:
                verdict = standing(series, length, timed, value, timed.baseline).value
            else:
                verdict = ""
            row = {series.key: value, "target_tokens": length, "phase": phase, **block.row()}
            yield row | {"prefill_tok_s": rate, "verdict": verdict}
