"""The times of one setting under one start of the server.

Times are averaged as logarithms, because their noise is proportional.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from dsv4lab.client.reply import hit_cache
from dsv4lab.experiments.stats.distributions import pooled_spread
from dsv4lab.experiments.stats.pass_rates import grouped
from dsv4lab.runs.records import Timing

# The `phase` of a timing. Any other phase is a restart that confirms a winner.
SWEEP = "sweep"  # each setting's first turn
AGAIN = "again"  # the baseline's second turn, at the end of the sweep


class Block:
    """The timings of one setting under one start of the server."""

    def __init__(self, seconds: Sequence[float], when: float = 0.0) -> None:
        self.when = when
        self.runs = len(seconds)
        self.logs = [math.log(each) for each in seconds]
        self.log_mean = fmean(self.logs)
        self.typical_s = math.exp(self.log_mean)  # the geometric mean

    def interval_s(self) -> tuple[float, float] | tuple[None, None]:
        """The 95% interval of the typical time. One run has none."""
        if self.runs < 2:
            return None, None
        half = pooled_spread([self.logs]).margin(1 / math.sqrt(self.runs), tail=0.025)
        return math.exp(self.log_mean - half), math.exp(self.log_mean + half)

    def row(self) -> dict[str, float | None]:
        low, high = self.interval_s()
        return {"runs": self.runs, "ttft_s": self.typical_s, "low_95_s": low, "high_95_s": high}


def usable(records: Iterable[Timing]) -> list[Timing]:
    """The timings that finished, and that the prefix cache did not serve."""
    return [record for record in records if record["ttft_s"] and not hit_cache(record)]


def blocks(records: Iterable[Timing]) -> dict[tuple[str, str], Block]:
    """A block for each value and phase, in the order in which they were measured."""
    by_turn = {}
    for turn, group in grouped(usable(records), "value", "phase").items():
        when = fmean(record["time"] for record in group)
        by_turn[turn] = Block([record["ttft_s"] for record in group], when)
    return by_turn
