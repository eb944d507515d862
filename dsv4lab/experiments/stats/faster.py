"""The rule for "faster": a gain counts only if it is larger than every bar that chance could reach.

Times are compared as logarithms, so a gain of 0.05 is about 5%. `judge` is the rule. Each case
below works out the gain and the bars from what it has measured:

    case                   what was measured                     the bars
    WithinASweep           each setting under one start          noise, drift, 5%
    holds_across_restarts  a winner and a rival, started in turn 5% in each turn, restart noise
    BetweenRuns            one timing in two runs                noise and drift together

docs/methods.md has the error rates of the first two, and docs/compare.md those of the third.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from dsv4lab.experiments.stats.changes import (
    BETTER,
    FASTER,
    NO_WORSE,
    SAME,
    SLOWER,
    TOO_FEW,
    WORSE,
    Change,
)
from dsv4lab.experiments.stats.distributions import Spread, pooled_spread
from dsv4lab.experiments.stats.timings import AGAIN, SWEEP, Block, blocks
from dsv4lab.runs.records import Timing

LEAST_GAIN = -math.log(0.95)  # a smaller one is no reason to change a setting
TAIL = 0.05  # at each end of an interval


def judge(gain: float, *bars: float) -> Change:
    """Faster or slower if the gain clears every bar in that direction, and else the same."""
    if abs(gain) <= max(bars):
        return SAME
    return FASTER if gain > 0 else SLOWER


def _two_means(first_count: int, second_count: int) -> float:
    """The standard error of a difference of two means, if each value has a deviation of 1."""
    return math.sqrt(1 / first_count + 1 / second_count)


# Case 1: each setting was timed under one start

FALSE_WINNER_RATE = 0.04
FEWEST_RUNS = 3


class WithinASweep:
    """Settings that were timed one after another, at one length.

    The first is the baseline, and `again` is its timing at the end. A line through those two gives
    the drift: what the baseline would have taken at any moment between.
    """

    def __init__(self, blocks: dict[str, Block], again: Block | None) -> None:
        self.blocks = blocks
        self.again = again
        self.baseline = next(iter(blocks))
        self.drift = again.log_mean - blocks[self.baseline].log_mean if again else 0.0

    def log_time(self, name: str) -> float:
        """The logarithm of a setting's time, with the drift up to its turn taken out."""
        return self.blocks[name].log_mean - self._elapsed_share(name) * self.drift

    def verdict(self, name: str, rival: str) -> Change:
        """Whether `name` is faster or slower than `rival`, beyond the noise and the drift."""
        if self.again is None:
            return TOO_FEW
        involved = [self.again, self.blocks[self.baseline], self.blocks[name], self.blocks[rival]]
        if min(block.runs for block in involved) < FEWEST_RUNS:
            return TOO_FEW
        gain = self.log_time(rival) - self.log_time(name)
        return judge(gain, self._noise(name, rival, self.again), abs(self.drift), LEAST_GAIN)

    def winner(self) -> tuple[str, str] | None:
        """The setting that is faster, and the one that it must beat again to be confirmed.

        The baseline wins only by beating every other setting.
        """
        best, *rest = sorted(self.blocks, key=self.log_time)
        rivals = rest if best == self.baseline else [self.baseline]
        if rivals and all(self.verdict(best, rival) == FASTER for rival in rivals):
            return best, rivals[0]
        return None

    def _noise(self, name: str, rival: str, again: Block) -> float:
        """The gain is a weighted sum of the blocks' means. The weights give its standard error."""
        apart = self._elapsed_share(name) - self._elapsed_share(rival)
        weights: dict[str, float] = defaultdict(float)
        weights[name] += 1
        weights[rival] -= 1
        weights[self.baseline] += apart
        variance = sum(weight**2 / self.blocks[each].runs for each, weight in weights.items())
        variance += apart**2 / again.runs
        spread = pooled_spread(block.logs for block in [*self.blocks.values(), again])
        num_challengers = max(len(self.blocks) - 1, 1)
        return spread.margin(math.sqrt(variance), FALSE_WINNER_RATE / num_challengers)

    def _elapsed_share(self, name: str) -> float:
        """When a setting had its turn: 0 at the baseline's first turn, and 1 at its second."""
        start = self.blocks[self.baseline].when
        span = self.again.when - start if self.again else 0
        if span <= 0:
            return 0.0
        return min(max((self.blocks[name].when - start) / span, 0), 1)


def comparison(records: Iterable[Timing]) -> WithinASweep | None:
    """Compare the timings of one length. None if no setting has a usable one."""
    timed = blocks(records)
    swept = {value: block for (value, phase), block in timed.items() if phase == SWEEP}
    if not swept:
        return None
    baseline = next(iter(swept))
    return WithinASweep(swept, timed.get((baseline, AGAIN)))


# Case 2: a winner and its rival were started in turn. Each side has one log time for each start.


def lost_a_turn(winner: Sequence[float], rival: Sequence[float]) -> bool:
    """Whether the winner failed to gain 5% in some turn."""
    gains = (theirs - ours for ours, theirs in zip(winner, rival, strict=False))
    return any(judge(gain, LEAST_GAIN) != FASTER for gain in gains)


def holds_across_restarts(
    winner: Sequence[float], rival: Sequence[float], *, chosen_from: int = 1
) -> bool | None:
    """Whether the winner won every turn, and by more than the spread between restarts.

    None when there are too few restarts to tell. The test is stricter for the best of several.
    """
    if lost_a_turn(winner, rival):
        return False
    if min(len(winner), len(rival)) < 2:
        return None
    spread = pooled_spread([winner, rival])
    noise = spread.margin(_two_means(len(winner), len(rival)), TAIL / chosen_from)
    return judge(fmean(rival) - fmean(winner), noise) == FASTER


# Case 3: one timing in two runs

MARGIN = math.log(1.1)  # a slowdown of this size must not pass
LARGE = math.log(1.5)  # an interval wholly beyond this needs no stricter test
DRIFT_CHANCE = 0.016  # of a false alarm from a drift, which moves all timings together
NOISE_CHANCE = 0.005  # of a false alarm from noise, among all the timings
DRIFT = 0.03  # the standard deviation of one start, unless the runs show more
SHARED_NOISE = 0.25  # what a level's requests share, as a part of their own standard deviation
UNKNOWN_NOISE = 0.15  # of a timing that was taken once
ENOUGH_FREEDOM = 4  # with it, the spread between levels needs no help from their requests
LEAST_FREEDOM = 3
FEWEST_TO_PAIR = 4  # requests of a level
MOST_REPEATS = 10  # that are worth asking for, as a multiple of those that were made

Level = dict[int, float]  # the logarithm of each request's time, by its place in the level
Start = list[Level]


@dataclass
class BetweenRuns:
    """The change of one timing. Each side is a list of starts of the server.

    A time varies from request to request, from level to level, and from start to start:

        change = mean(second) - mean(first), each a mean over starts of a mean over levels
        half   = sqrt(drift^2 + noise^2), the half width of its interval

    One start on each side cannot show the drift, and one level cannot show what its requests share.
    Both are assumed then.
    """

    first: list[Start]
    second: list[Start]
    num_timings: int = 1  # in the whole comparison. They share one allowance for false alarms

    def __post_init__(self) -> None:
        self.first_mean = fmean(_start_means(self.first))
        self.second_mean = fmean(_start_means(self.second))
        self.change = self.second_mean - self.first_mean
        self._scale_of_starts = _two_means(len(self.first), len(self.second))
        self._noise_tail = NOISE_CHANCE / self.num_timings
        self.half = self._half_width(TAIL, TAIL)
        self._alarm = min(self._half_width(DRIFT_CHANCE, self._noise_tail), self.half + LARGE)

    def verdict(self) -> Change:
        """Unlike the other cases, this one says "the same" only if a slowdown is ruled out."""
        direction = judge(-self.change, self._alarm)
        if direction != SAME:
            return BETTER if direction == FASTER else WORSE
        if self.change + self.half >= MARGIN:
            return TOO_FEW
        return SAME if self.change - self.half > -MARGIN else NO_WORSE

    def repeats_needed(self) -> int | None:
        """How many times as many repeats would settle this change. None if repeats cannot."""
        to_show_it = (self.change, self._drift(DRIFT_CHANCE), self._noise(self._noise_tail))
        to_rule_it_out = (MARGIN - self.change, self._drift(TAIL), self._noise(TAIL))
        factors = []
        for room, drift, noise in (to_show_it, to_rule_it_out):
            if room > drift:
                factors.append(math.ceil(noise**2 / (room**2 - drift**2)))
        if factors and 1 < min(factors) <= MOST_REPEATS:
            return min(factors)
        return None

    def starts_needed(self) -> int:
        """How many starts on each side would settle this change."""
        shrink = max(self.change / self._alarm, (MARGIN - self.change) / self.half)
        starts = min(len(self.first), len(self.second))
        return max(math.ceil(starts / shrink**2), starts + 1)

    def _half_width(self, drift_tail: float, noise_tail: float) -> float:
        """The half width of an interval. It is wider if the starts differ more than is assumed."""
        between_starts = pooled_spread([_start_means(self.first), _start_means(self.second)])
        observed = _margin(between_starts, self._scale_of_starts, drift_tail)
        assumed = math.hypot(self._drift(drift_tail), self._noise(noise_tail))
        return max(observed, assumed)

    def _drift(self, tail: float) -> float:
        """The half width that the assumed drift between starts causes."""
        return NormalDist().inv_cdf(1 - tail) * DRIFT * self._scale_of_starts

    def _noise(self, tail: float) -> float:
        """The half width that the noise within a start causes."""
        weighted = self._weighted_levels()
        scale = math.sqrt(sum(weight**2 for weight, _ in weighted))
        between_levels = pooled_spread(map(_level_means, self.first + self.second))
        observed = _margin(between_levels, scale, tail)
        if between_levels.freedom >= ENOUGH_FREEDOM:
            return observed
        between_requests = _request_spread([level for _, level in weighted])
        if not between_requests.freedom:
            return max(observed, NormalDist().inv_cdf(1 - tail) * UNKNOWN_NOISE * scale)
        variance = sum(weight**2 * (1 / len(level) + SHARED_NOISE**2) for weight, level in weighted)
        return max(observed, _margin(between_requests, math.sqrt(variance), tail))

    def _weighted_levels(self) -> list[tuple[float, Level]]:
        """Each level, with its weight in the mean of its side."""
        weighted = []
        for side in (self.first, self.second):
            for start in side:
                weighted += [(1 / (len(side) * len(start)), level) for level in start]
        return weighted


def _margin(spread: Spread, scale: float, tail: float) -> float:
    """A t margin that stays of use when there are very few samples."""
    return Spread(spread.deviation, max(spread.freedom, LEAST_FREEDOM)).margin(scale, tail)


def _level_means(start: Start) -> list[float]:
    return [fmean(level.values()) for level in start]


def _start_means(side: list[Start]) -> list[float]:
    return [fmean(_level_means(start)) for start in side]


def _request_spread(levels: list[Level]) -> Spread:
    """The spread between requests. The eighth always waits for seven others, which is no noise."""
    plain = pooled_spread(list(level.values()) for level in levels)
    if min(map(len, levels)) < FEWEST_TO_PAIR:
        return plain
    by_place = defaultdict(list)
    for level in levels:
        mean = fmean(level.values())
        for place, value in level.items():
            by_place[place].append(value - mean)
    paired = pooled_spread(by_place.values(), fitted=len(levels) - 1)
    return paired if paired.freedom else plain
