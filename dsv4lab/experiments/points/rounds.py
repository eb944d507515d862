"""Successive halving: every point is measured once, and only the better ones again.

With 27 points and 4 rounds, at most 27, 9, 5 and 3 points contend. The baseline stays in every
round, as the control. A score is a logarithm, and higher is better.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from statistics import fmean
from typing import TypeVar

from dsv4lab.experiments import stats

T = TypeVar("T")
Scores = dict[str, list[float]]  # by point, one for each round that it was in
CLEAR_LOSS = math.log(1.25)  # a point that is so far behind the leader is dropped at once


def sizes(num_points: int, num_rounds: int) -> list[int]:
    """The most points that contend in each round: all, a third, and then half of the last."""
    counts = [num_points]
    for turn in range(1, num_rounds):
        divisor = 3 if turn == 1 else 2
        count = max(math.ceil(counts[-1] / divisor), 2)
        counts.append(min(count, num_points))
    return counts


def run(
    points: Sequence[str], num_rounds: int, score: Callable[[str, int], float | None], seed: int
) -> Scores:
    """Score the points, of which the first is the baseline. One that scores None is out.

    The order is shuffled and then turned round in each round, so that a drift favours no value.
    """
    baseline, *others = points
    order = [baseline, *Random(seed).sample(others, len(others))]  # the baseline's server may be up
    scores: Scores = {point: [] for point in points}
    contenders = list(points)
    for turn, size in enumerate(sizes(len(points), num_rounds)):
        if turn > 0:
            contenders = _best(contenders, scores, size)
            order.reverse()
        playing = [point for point in order if point in scores and point in (*contenders, baseline)]
        if turn > 0 and len(playing) < 2:
            break
        for point in playing:
            new_score = score(point, turn)
            if new_score is None:
                del scores[point]
            else:
                scores[point].append(new_score)
    return scores


def _best(contenders: list[str], scores: Scores, size: int) -> list[str]:
    """The points that go on: at most `size`, and none that has clearly lost."""
    means = {point: fmean(scores[point]) for point in contenders if point in scores}
    ranked = sorted(means, key=lambda point: -means[point])
    return [point for point in ranked[:size] if means[point] >= means[ranked[0]] - CLEAR_LOSS]


def unbiased(visits: list[T]) -> list[T]:
    """The visits after the first, if there are any. The first chose the point, so flatters it."""
    return visits[1:] or visits


def ranking(scores: Scores) -> list[str]:
    """Sort the points by the rounds that they lasted, then by score. The baseline wins a tie."""
    return sorted(scores, key=lambda point: (-len(scores[point]), -fmean(unbiased(scores[point]))))


def beats(scores: Scores, winner: str, rival: str) -> bool | None:
    """Whether the winner's gain held in the restarts after the first round, which chose it."""

    def log_times(point: str) -> list[float]:
        return [-score for score in scores[point][1:]]

    finalists = [point for point in scores if len(scores[point]) == len(scores[winner])]
    chosen_from = max(len(set(finalists) - {rival}), 1)
    return stats.holds_across_restarts(log_times(winner), log_times(rival), chosen_from=chosen_from)
