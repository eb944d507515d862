"""Successive halving, on simulated servers."""

import itertools
import math
from random import Random

import pytest

from dsv4lab.experiments.points import rounds

GRID = list(itertools.product(range(3), repeat=3))
ROUNDS = 4


def simulated(seed, effect=0.10, noise=0.05, drift=0.10):
    """Each value and each pair of values has an effect. The baseline is any point."""
    rng, made = Random(seed), itertools.count()
    keys = [keys for size in (1, 2) for keys in itertools.combinations(range(3), size)]
    effects, truth = {}, {}
    for point in rng.sample(GRID, len(GRID)):
        parts = [(at, tuple(point[key] for key in at)) for at in keys]
        drawn = (effects.setdefault(p, rng.gauss(0, effect / len(p[0]) ** 2)) for p in parts)
        truth[str(point)] = sum(drawn)
    slope = rng.choice((-1, 1)) * drift / 45

    def score(point, turn):
        return truth[point] + rng.gauss(0, noise) + slope * next(made)

    scores = rounds.run(list(truth), ROUNDS, score, seed)
    chosen, own = rounds.ranking(scores)[0], next(iter(truth))
    claimed = chosen != own and bool(rounds.beats(scores, chosen, own))
    return math.exp(truth[chosen] - max(truth.values())), next(made), claimed


@pytest.mark.parametrize("effect", [0.03, 0.10, 0.30])
def test_the_choice_is_within_5_percent_of_the_best_for_half_the_requests(effect):
    shares, made, _ = zip(*(simulated(seed, effect) for seed in range(500)), strict=True)
    assert sum(share >= 0.95 for share in shares) >= 0.9 * 500
    assert max(made) <= len(GRID) * ROUNDS / 2


def test_among_equal_points_a_gain_is_rarely_confirmed():
    assert sum(simulated(seed, effect=0)[2] for seed in range(500)) <= 0.05 * 500


def test_a_clear_loser_is_measured_once_and_a_late_fault_puts_the_leader_out():
    def score(point, turn):
        return {"own": 0, "slow": -1, "good": 0.1, "best": None if turn == 2 else 0.2}[point]

    scores = rounds.run(["own", "slow", "good", "best"], ROUNDS, score, 0)
    assert len(scores["slow"]) == 1 and rounds.ranking(scores) == ["good", "own", "slow"]


def test_the_round_that_chose_a_point_does_not_make_it_the_winner():
    assert rounds.ranking({"own": [0, 0, 0], "lucky": [0.2, -0.03, -0.03]})[0] == "own"


def test_the_sizes_of_the_rounds():
    assert rounds.sizes(27, ROUNDS) == [27, 9, 5, 3]
    assert rounds.sizes(1, 2) == [1, 1]
