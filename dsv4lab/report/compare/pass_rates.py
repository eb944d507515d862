"""How far a pass rate moved between two runs, and whether that is more than chance."""

import math
from collections.abc import Iterator
from statistics import fmean

from dsv4lab.base.files import Json
from dsv4lab.experiments import row_of
from dsv4lab.experiments.stats import BETTER, SAME, TOO_FEW, UNLIKE, WORSE, Z95, fisher, wilson
from dsv4lab.report.compare.timings import NO_WORSE

CHANCE = 0.02  # of any false alarm among the rates. Fisher's test stays well below it
MARGIN = 0.1  # a rate that may have fallen so far does not pass
FEWEST_LOST = 3  # if so many trials all passed and now all fail, that needs no test

Row = tuple[bool, str]  # whether it is a total, and its name
Outcomes = dict[Row, dict[object, list[bool | None]]]  # whether each request passed, by cell


def interval(old: list[bool], new: list[bool]) -> tuple[float, float]:
    """The 95% interval of the change of a rate, by Newcombe's method."""
    before, after = fmean(old), fmean(new)
    old_low, old_high = wilson(sum(old), len(old))
    new_low, new_high = wilson(sum(new), len(new))
    down = math.hypot(after - new_low, old_high - before)
    up = math.hypot(new_high - after, before - old_low)
    return after - before - down, after - before + up


def _is_lost(old: list[bool], new: list[bool], chance: float) -> bool:
    if fmean(new) >= fmean(old):
        return False
    all_turned = all(old) and not any(new) and min(len(old), len(new)) >= FEWEST_LOST
    return all_turned or fisher(old, new) <= chance


def _verdict(old: list[bool], new: list[bool], chance: float) -> str:
    if _is_lost(old, new, chance):
        return WORSE
    if _is_lost(new, old, chance):
        return BETTER
    low, high = interval(old, new)
    if low > -MARGIN and high < MARGIN:
        return SAME
    return NO_WORSE if all(new) or low > -MARGIN else TOO_FEW


def _what_it_takes(old: list[bool], new: list[bool]) -> str:
    fall = fmean(old) - fmean(new)
    rate = (sum(old + new) + 1) / (len(old + new) + 2)
    trials = 2 * rate * (1 - rate) * (Z95 / max(fall, MARGIN - fall)) ** 2
    return f"about {max(math.ceil(trials), 2 * min(len(old), len(new)))} requests in each run"


def row(name: str, old: list[bool], new: list[bool], chance: float, bad: bool = False) -> Json:
    """The row of two rates of something good. With `bad`, its figures count the opposite."""
    verdict = _verdict(old, new, chance)
    if bad and not any(old + new):
        verdict = UNLIKE
    found = {"needs": _what_it_takes(old, new)} if verdict == TOO_FEW else {}
    old, new = ([each != bad for each in side] for side in (old, new))
    change, (low, high) = fmean(new) - fmean(old), interval(old, new)
    size = f"{100 * change:+.0f} points ({100 * low:+.0f} to {100 * high:+.0f})"
    scores = [f"{sum(side)}/{len(side)}" for side in (old, new)]
    figures = {"change": change, "interval": [low, high], "size": size}
    return row_of(name, scores, verdict) | figures | found


def rows(old: Outcomes, new: Outcomes) -> Iterator[Json]:
    """A row for each rate, over the cells that both sides have, and one for what got no verdict."""
    shared = {key: cells for key in old if (cells := old[key].keys() & new.get(key, {}).keys())}
    for key, cells in shared.items():
        is_total, name = key
        # The totals are few and have the most trials, so they get half of the allowance.
        chance = CHANCE / 2 / sum(other == is_total for other, _ in shared)
        first, second = ([p for cell in cells for p in side[key][cell]] for side in (old, new))
        if any(passed is not None for passed in first + second):
            yield row(name, list(map(bool, first)), list(map(bool, second)), chance)
        if None in first + second:
            judged = [[passed is not None for passed in side] for side in (first, second)]
            yield row(f"{name}, with no verdict", judged[0], judged[1], chance, bad=True)
