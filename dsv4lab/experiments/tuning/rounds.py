"""Successive halving: every point is measured once, and only the better ones again.

A score is a logarithm, and higher is better. The baseline stays in every round, as the control.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from statistics import fmean
from typing import TypeVar

from dsv4lab.experiments import stats

T = TypeVar("T")
Scores = dict[str, list[float]]  # by point, one for each round that it was in
CLEAR_LOSS = math.log(1.25)


def sizes(points: int, rounds: int) -> list[int]:
    """The most points that contend in each round: all, a third, and then half of the last."""
    found = [points]
    while len(found) < rounds:
        found.append(min(points, max(math.ceil(found[-1] / (2 if found[1:] else 3)), 2)))
    return found


def run(
    points: Sequence[str], rounds: int, score: Callable[[str, int], float | None], seed: int
) -> Scores:
    """Score the points, of which the first is the baseline. One that scores None is out.

    The order is shuffled and then turned round in each round, so that a drift favours no value.
    """
    order = Random(seed).sample(points[1:], len(points) - 1)
    order.insert(0, baseline := points[0])  # its server may be up
    scores: Scores = {point: [] for point in points}
    contenders = list(points)
    for turn, size in enumerate(sizes(len(points), rounds)):
        if turn:
            ranked = sorted((p for p in contenders if p in scores), key=lambda p: -fmean(scores[p]))
            lowest = fmean(scores[ranked[0]]) - CLEAR_LOSS if ranked else 0
            contenders = [point for point in ranked[:size] if fmean(scores[point]) >= lowest]
            if len({*contenders, baseline} & scores.keys()) < 2:
                break
        for point in order[:: -1 if turn % 2 else 1]:
            if point in scores and (point in contenders or point == baseline):
                if (found := score(point, turn)) is None:
                    del scores[point]
                else:
                    scores[point].append(found)
    return scores


def unbiased(visits: list[T]) -> list[T]:
    """The visits after the first, if there are any. The first chose the point, so flatters it."""
    return visits[1:] or visits


def ranking(scores: Scores) -> list[str]:
    """Sort the points by the rounds that they lasted, then by score. The baseline wins a tie."""
    return sorted(scores, key=lambda point: (-len(scores[point]), -fmean(unbiased(scores[point]))))


def beats(scores: Scores, winner: str, rival: str) -> bool | None:
    """Whether the winner's gain held in the restarts after the first round, which chose it."""
    sides = ([stats.Block([math.exp(-s)]) for s in scores[point][1:]] for point in (winner, rival))
    finalists = sum(len(scores[p]) == len(scores[winner]) for p in scores if p != rival)
    return stats.holds_across_restarts(next(sides), next(sides), chosen_from=max(finalists, 1))
