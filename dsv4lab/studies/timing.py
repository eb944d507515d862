"""Whether one setting is faster than another, beyond the noise and the drift.

Times are compared as logarithms, because their noise is proportional. The baseline is timed first
and again last, and a line through the two gives what it would have taken at any moment between.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from dsv4lab.files import Json
from dsv4lab.probes import prefill

FALSE_WINNER_RATE = 0.04
LEAST_GAIN = -math.log(0.95)
FEWEST_RUNS = 3
FASTER, SLOWER, SAME, TOO_FEW = "faster", "slower", "no difference", "too few runs"


def t_quantile(probability: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, probability))


@dataclass(frozen=True)
class Block:
    """The timings of one setting under one start of the server."""

    seconds: Sequence[float]
    when: float = 0.0

    def __len__(self) -> int:
        return len(self.seconds)

    @property
    def level(self) -> float:
        return fmean(map(math.log, self.seconds))

    @property
    def typical_s(self) -> float:
        return math.exp(self.level)

    def interval_s(self) -> tuple[float, float] | None:
        if len(self) < 2:
            return None
        spread, freedom = pooled_spread([self])
        half = t_quantile(0.975, freedom) * spread / math.sqrt(len(self))
        return math.exp(self.level - half), math.exp(self.level + half)


def pooled_spread(blocks: Sequence[Block]) -> tuple[float, int]:
    squares = sum((math.log(s) - block.level) ** 2 for block in blocks for s in block.seconds)
    freedom = sum(len(block) - 1 for block in blocks)
    return math.sqrt(squares / freedom), freedom


@dataclass(frozen=True)
class Race:
    """Settings timed at one length. The first is the baseline, and `again` its second timing."""

    blocks: dict[str, Block]
    again: Block | None = None

    @property
    def baseline(self) -> str:
        return next(iter(self.blocks))

    @property
    def drift(self) -> float | None:
        return self.again.level - self.blocks[self.baseline].level if self.again else None

    def level(self, name: str) -> float:
        """The logarithm of a setting's time, less the drift up to its turn."""
        return self.blocks[name].level - self._progress(name) * (self.drift or 0.0)

    def verdict(self, name: str, other: str) -> str:
        """How `name` fares against `other`."""
        first, again = self.blocks[self.baseline], self.again
        involved = (first, again or (), self.blocks[name], self.blocks[other])
        if again is None or min(map(len, involved)) < FEWEST_RUNS:
            return TOO_FEW
        # The difference is a weighted sum of block means; the weights give its standard error.
        apart = self._progress(name) - self._progress(other)
        weights: dict[str, float] = defaultdict(float)
        for setting, weight in ((name, 1), (other, -1), (self.baseline, apart)):
            weights[setting] += weight
        variance = sum(w**2 / len(self.blocks[n]) for n, w in weights.items()) + apart**2 / len(
            again
        )
        spread, freedom = pooled_spread([*self.blocks.values(), again])
        chance = FALSE_WINNER_RATE / max(len(self.blocks) - 1, 1)
        noise = t_quantile(1 - chance, freedom) * spread * math.sqrt(variance)
        gain = self.level(other) - self.level(name)
        if abs(gain) <= max(noise, abs(self.drift or 0.0), LEAST_GAIN):
            return SAME
        return FASTER if gain > 0 else SLOWER

    def winner(self) -> tuple[str, str] | None:
        """The setting that is faster, and the one it has to beat again to be confirmed.

        The baseline wins only by beating every other setting.
        """
        best, *rest = sorted(self.blocks, key=self.level)
        rivals = rest if best == self.baseline else [self.baseline]
        if rivals and all(self.verdict(best, rival) == FASTER for rival in rivals):
            return best, rivals[0]
        return None

    def _progress(self, name: str) -> float:
        start = self.blocks[self.baseline].when
        span = self.again.when - start if self.again else 0
        return min(max((self.blocks[name].when - start) / span, 0), 1) if span > 0 else 0.0


def lost_a_turn(winner: Sequence[Block], rival: Sequence[Block]) -> bool:
    turns = zip(winner, rival, strict=False)
    return any(theirs.level - ours.level <= LEAST_GAIN for ours, theirs in turns)


def holds_across_restarts(winner: Sequence[Block], rival: Sequence[Block]) -> bool | None:
    """The winner must win every turn, and beyond the spread between restarts.

    None when there are too few restarts to tell.
    """
    if lost_a_turn(winner, rival):
        return False
    if min(len(winner), len(rival)) < 2:
        return None
    ours, theirs = (Block([block.typical_s for block in side]) for side in (winner, rival))
    spread, freedom = pooled_spread([ours, theirs])
    noise = t_quantile(0.95, freedom) * spread * math.sqrt(1 / len(ours) + 1 / len(theirs))
    return theirs.level - ours.level > noise


def usable(records: Iterable[Json]) -> list[Json]:
    """The timings that finished, and that the prefix cache did not serve."""
    return [record for record in records if record["ttft_s"] and not prefill.hit_cache(record)]


def blocks(records: Iterable[Json]) -> dict[tuple[str, str], Block]:
    """A block for each setting and phase, in the order in which they were measured."""
    groups = defaultdict(list)
    for record in usable(records):
        groups[record["value"], record["phase"]].append(record)
    return {
        place: Block([r["ttft_s"] for r in group], fmean(r["time"] for r in group))
        for place, group in groups.items()
    }


def race(records: Iterable[Json]) -> Race | None:
    timed = blocks(records)
    swept = {value: block for (value, phase), block in timed.items() if phase == "sweep"}
    return Race(swept, timed.get((next(iter(swept)), "again"))) if swept else None
