"""Pass rates with their intervals, and whether one thing is faster than another.

cell = stats.Cell([{"outcome": "pass"}] * 9 + [{"outcome": "wrong"}])
cell.score     # "9/10"
cell.interval  # (0.596, 0.982): the 95% interval of its pass rate

pass_rates.py     trials, counted and judged in groups
timings.py        the times of one setting under one start of the server
faster.py         the rule for "faster"
changes.py        the verdicts on a change, as they are stored
distributions.py  the textbook formulas that the others use
"""

from dsv4lab.experiments.stats.changes import (
    BETTER,
    CHANGED,
    FASTER,
    NO_WORSE,
    SAME,
    SLOWER,
    TOO_FEW,
    TURNS,
    UNLIKE,
    WORSE,
    Change,
)
from dsv4lab.experiments.stats.distributions import (
    STRAY_MISS_RATE,
    Z95,
    chance,
    fisher,
    most_by_chance,
    wilson,
)
from dsv4lab.experiments.stats.faster import (
    BetweenRuns,
    WithinASweep,
    comparison,
    holds_across_restarts,
    lost_a_turn,
)
from dsv4lab.experiments.stats.pass_rates import (
    Cell,
    Cells,
    cells,
    cold,
    excerpt,
    grouped,
    is_right,
    rates,
)
from dsv4lab.experiments.stats.timings import AGAIN, SWEEP, Block, blocks, usable

__all__ = [
    "AGAIN", "BETTER", "CHANGED", "FASTER", "NO_WORSE", "SAME", "SLOWER", "STRAY_MISS_RATE",
    "SWEEP", "TOO_FEW", "TURNS", "UNLIKE", "WORSE", "Z95",
    "BetweenRuns", "Block", "Cell", "Cells", "Change", "WithinASweep",
    "blocks", "cells", "chance", "cold", "comparison", "excerpt", "fisher", "grouped",
    "holds_across_restarts", "is_right", "lost_a_turn", "most_by_chance", "rates", "usable",
    "wilson",
]  # fmt: skip
