"""Textbook intervals and tests. scipy is slow to load, so each function imports what it needs."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

Z95 = 1.959963984540054
STRAY_MISS_RATE = 0.05  # a sound server and model may miss so many needles for no reason


def wilson(passed: int, total: int) -> tuple[float, float]:
    """The 95% interval of a pass rate, by Wilson's method."""
    if total == 0:
        return 0.0, 1.0
    centre = (passed + Z95**2 / 2) / (total + Z95**2)
    half = Z95 * math.sqrt(passed * (total - passed) / total + Z95**2 / 4) / (total + Z95**2)
    low = centre - half if passed else 0.0
    high = centre + half if passed < total else 1.0
    return low, high


def chance(misses: int, trials: int, rate: float = STRAY_MISS_RATE) -> float:
    """The probability of so many misses or more, if each trial misses by itself at this rate."""
    if not misses:
        return 1.0
    from scipy.special import bdtrc

    return float(bdtrc(misses - 1, trials, rate))


def most_by_chance(trials: int, rate: float, level: float) -> int:
    """The most misses that chance gives more often than `level`, at this rate."""
    return sum(chance(misses, trials, rate) > level for misses in range(1, trials + 1))


def fisher(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The one-sided p-value that the second group passes less often than the first."""
    from scipy.stats import fisher_exact

    table = [[sum(side), len(side) - sum(side)] for side in (first, second)]
    return float(fisher_exact(table, alternative="greater").pvalue)


class Spread(NamedTuple):
    """A standard deviation that was estimated from samples."""

    deviation: float
    freedom: int  # its degrees of freedom

    def margin(self, scale: float, tail: float) -> float:
        """The half width of a t interval that leaves out `tail` at each end.

        `scale` is the standard error for a deviation of 1. For a mean of n, it is 1 / sqrt(n).
        """
        from scipy.special import stdtrit

        return float(stdtrit(self.freedom, 1 - tail)) * self.deviation * scale


def pooled_spread(groups: Iterable[Sequence[float]], fitted: int = 0) -> Spread:
    """The spread of values around the means of their own groups.

    `fitted` counts the further means that were already taken out of the values.
    """
    squares = 0.0
    freedom = -fitted
    for group in groups:
        mean = fmean(group)
        squares += sum((value - mean) ** 2 for value in group)
        freedom += len(group) - 1
    if freedom <= 0:
        return Spread(0.0, 0)
    return Spread(math.sqrt(squares / freedom), freedom)
