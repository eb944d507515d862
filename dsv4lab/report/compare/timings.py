"""How far a timing moved between two runs, and whether that is more than noise.

A time varies from request to request, from level to level, and from one start of the server to the
next. Times are compared as logarithms:

    change = mean(second) - mean(first), each a mean over starts of a mean over levels
    half   = sqrt(drift^2 + noise^2), the half width of its interval

One start on each side cannot show the drift, and one level cannot show what its requests share.
Both are assumed then. docs/compare.md has the error rates that follow.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from dsv4lab.base.files import Json
from dsv4lab.experiments import Duration, row_of
from dsv4lab.experiments.stats import BETTER, SAME, TOO_FEW, WORSE, t_quantile

NO_WORSE = "no regression"
MARGIN = math.log(1.1)  # a slowdown of this size must not pass
LARGE = math.log(1.5)  # an interval wholly beyond this needs no stricter test
TAIL = 0.05  # at each end of an interval
# The chance of a false alarm from a drift, which moves all timings together, and from noise.
DRIFT_CHANCE, NOISE_CHANCE = 0.016, 0.005
DRIFT = 0.03  # the standard deviation of one start, unless the runs show more
SHARED_NOISE = 0.25  # what a level's requests share, as a part of their own standard deviation
UNKNOWN_NOISE = 0.15  # of a timing that was taken once
ENOUGH_FREEDOM = 4  # with it, the spread between levels needs no help from their requests
LEAST_FREEDOM = 3
FEWEST_TO_PAIR = 4  # requests of a level

Level = dict[int, float]  # the logarithm of each request's time, by its place in the level
Start = list[Level]


def _starts(timings: Iterable[Duration]) -> list[Start]:
    """Group timings by start and level. One that is part of no level is a level by itself."""
    found: dict[str | None, dict[object, Level]] = defaultdict(lambda: defaultdict(dict))
    for index, timing in enumerate(timings):
        found[timing.start][timing.batch or index][timing.place] = math.log(timing.seconds)
    return [list(levels.values()) for levels in found.values()]


def _level_means(start: Start) -> list[float]:
    return [fmean(level.values()) for level in start]


def _start_means(side: list[Start]) -> list[float]:
    return [fmean(_level_means(start)) for start in side]


def _pooled(groups: Iterable[Sequence[float]], fitted: int = 0) -> tuple[float, int]:
    """The standard deviation within groups, and its degrees of freedom."""
    squares, freedom = 0.0, -fitted
    for group in groups:
        mean = fmean(group)
        squares += sum((value - mean) ** 2 for value in group)
        freedom += len(group) - 1
    return (math.sqrt(squares / freedom), freedom) if freedom > 0 else (0.0, 0)


def _request_spread(levels: list[Level]) -> tuple[float, int]:
    """The spread between requests. The eighth always waits for seven others, which is no noise."""
    plain = _pooled(list(level.values()) for level in levels)
    if min(map(len, levels)) < FEWEST_TO_PAIR:
        return plain
    by_place = defaultdict(list)
    for level in levels:
        mean = fmean(level.values())
        for place, value in level.items():
            by_place[place].append(value - mean)
    paired = _pooled(by_place.values(), fitted=len(levels) - 1)
    return paired if paired[1] else plain


def _quantile(tail: float, freedom: int) -> float:
    return t_quantile(1 - tail, max(freedom, LEAST_FREEDOM))


@dataclass
class Shift:
    """The change of one timing. Each side is a list of starts."""

    first: list[Start]
    second: list[Start]

    @property
    def change(self) -> float:
        return fmean(_start_means(self.second)) - fmean(_start_means(self.first))

    @property
    def _of_starts(self) -> float:
        """The standard error of the change, if starts have a standard deviation of 1."""
        return math.sqrt(1 / len(self.first) + 1 / len(self.second))

    def _weighted_levels(self) -> list[tuple[float, Level]]:
        """Each level, with its weight in the mean of its side."""
        weighted = []
        for side in (self.first, self.second):
            for start in side:
                weighted += [(1 / (len(side) * len(start)), level) for level in start]
        return weighted

    def noise(self, tail: float) -> float:
        """The half width that the noise within a start causes."""
        weighted = self._weighted_levels()
        of_levels = math.sqrt(sum(weight**2 for weight, _ in weighted))
        spread, freedom = _pooled(map(_level_means, self.first + self.second))
        seen = _quantile(tail, freedom) * spread * of_levels
        if freedom >= ENOUGH_FREEDOM:
            return seen
        spread, freedom = _request_spread([level for _, level in weighted])
        if not freedom:
            return max(seen, NormalDist().inv_cdf(1 - tail) * UNKNOWN_NOISE * of_levels)
        variance = sum(w**2 * (1 / len(level) + SHARED_NOISE**2) for w, level in weighted)
        return max(seen, _quantile(tail, freedom) * spread * math.sqrt(variance))

    def drift(self, tail: float) -> float:
        """The half width that the assumed drift between starts causes."""
        return NormalDist().inv_cdf(1 - tail) * DRIFT * self._of_starts

    def half(self, drift_tail: float, noise_tail: float) -> float:
        """The half width of an interval. It is wider if the starts differ more than is assumed."""
        spread, freedom = _pooled([_start_means(self.first), _start_means(self.second)])
        seen = _quantile(drift_tail, freedom) * spread * self._of_starts
        return max(seen, math.hypot(self.drift(drift_tail), self.noise(noise_tail)))


def _what_it_takes(shift: Shift, alarm: float, half: float, noise_tail: float) -> str:
    """What would settle a change of this size: more repeats on each start, or more starts."""
    change = shift.change
    repeats = []
    for room, drift, noise in (
        (change, shift.drift(DRIFT_CHANCE), shift.noise(noise_tail)),  # to show a regression
        (MARGIN - change, shift.drift(TAIL), shift.noise(TAIL)),  # to rule one out
    ):
        if room > drift:
            repeats.append(math.ceil(noise**2 / (room**2 - drift**2)))
    if repeats and min(repeats) > 1 and min(repeats) <= 10:
        return f"about {min(repeats)} times as many repeats"
    shrink = max(change / alarm, (MARGIN - change) / half)
    starts = min(len(shift.first), len(shift.second))
    needed = max(math.ceil(starts / shrink**2), starts + 1)
    return f"about {needed} runs of each, with a restart before each run"


def _verdict(change: float, alarm: float, half: float) -> str:
    if abs(change) > alarm:
        return WORSE if change > 0 else BETTER
    if change + half >= MARGIN:
        return TOO_FEW
    return SAME if change - half > -MARGIN else NO_WORSE


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def _row(name: str, first: list[Duration], second: list[Duration], noise_tail: float) -> Json:
    shift = Shift(_starts(first), _starts(second))
    change, half = shift.change, shift.half(TAIL, TAIL)
    alarm = min(shift.half(DRIFT_CHANCE, noise_tail), half + LARGE)
    sign = -1 if first[0].per_second else 1
    means = [fmean(_start_means(side)) for side in (shift.first, shift.second)]
    row = row_of(name, [_figure(math.exp(sign * m)) for m in means], _verdict(change, alarm, half))
    share = math.expm1(sign * change)
    low, high = sorted(math.expm1(sign * (change + way * half)) for way in (-1, 1))
    words = ("higher", "lower") if sign < 0 else ("slower", "faster")
    moved = f"{abs(share):.0%} {words[share < 0]}" if round(share, 2) else "under 1% apart"
    size = f"{moved} ({low:+.0%} to {high:+.0%})"
    row |= {"change": share, "interval": [low, high], "size": size}
    if row["verdict"] == TOO_FEW:
        row["needs"] = _what_it_takes(shift, alarm, half, noise_tail)
    return row


def rows(first: dict[str, list[Duration]], second: dict[str, list[Duration]]) -> list[Json]:
    """A row for each timing that both sides have."""
    shared = [name for name in first if name in second]
    return [_row(name, first[name], second[name], NOISE_CHANCE / len(shared)) for name in shared]
