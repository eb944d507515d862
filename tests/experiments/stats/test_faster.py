"""The rule for "faster", on simulated timings. tests/report/test_compare.py has two whole runs."""

import itertools
import math
import subprocess
import sys
from random import Random

import pytest

from dsv4lab.experiments import stats
from dsv4lab.experiments.stats import faster


def timings(rng, factors, drift=0.0, sigma=0.1, repeats=4):
    """A sweep of settings that take `factors` as long, and then the first of them again."""
    visits = [*((name, "sweep") for name in factors), (next(iter(factors)), "again")]
    turns = [visit for visit in visits for _ in range(repeats)]
    records = []
    for tick, (value, phase) in enumerate(turns):
        drifted = 1 + drift * tick / (len(turns) - 1)
        seconds = factors[value] * drifted * math.exp(rng.gauss(0, sigma))
        records.append({"value": value, "phase": phase, "time": tick, "ttft_s": seconds})
    return records


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0.3, stats.FASTER), (-0.3, stats.SLOWER), (0.2, stats.SAME)]
)
def test_a_gain_must_clear_every_bar(gain, verdict):
    assert faster.judge(gain, 0.1, 0.2) == verdict


@pytest.mark.parametrize("drift", [0.1, -0.1])
def test_identical_settings_get_a_winner_at_most_5_percent_of_the_time(drift):
    rng, same = Random(1), dict.fromkeys("abcd", 1.0)
    winners = sum(bool(stats.comparison(timings(rng, same, drift)).winner()) for _ in range(2000))
    assert winners <= 100


@pytest.mark.parametrize(("drift", "fast"), list(itertools.product([0.1, -0.1], "abcd")))
def test_a_setting_at_0_7_is_found_at_least_90_percent_of_the_time(drift, fast):
    rng, factors = Random(2), dict.fromkeys("abcd", 1.0) | {fast: 0.7}
    winners = [stats.comparison(timings(rng, factors, drift)).winner() for _ in range(1000)]
    assert sum(bool(pair) and pair[0] == fast for pair in winners) >= 900


@pytest.mark.parametrize(
    ("drift", "repeats", "kept", "verdict"),
    [
        (0, 4, 12, stats.FASTER),
        (0.4, 4, 12, stats.SAME),
        (0, 2, 6, stats.TOO_FEW),
        (0, 4, 8, stats.TOO_FEW),  # the baseline was not timed again
    ],
)
def test_a_gain_within_the_drift_or_from_too_few_runs_is_no_win(drift, repeats, kept, verdict):
    records = timings(Random(0), {"a": 1.0, "b": 0.85}, drift, 0.001, repeats)
    assert stats.comparison(records[:kept]).verdict("b", "a") == verdict


@pytest.mark.parametrize(
    ("winner", "rival", "holds"),
    [
        ([0.0, 0.01, 0.0], [0.3, 0.31, 0.3], True),
        ([0.0, 0.28, 0.0], [0.3, 0.31, 0.3], False),  # one turn gained under 5%
        ([0.0, 0.5, 1.0], [0.1, 0.6, 1.1], False),  # restarts differ by more than the gain
        ([0.0], [0.3], None),
    ],
)
def test_a_win_must_hold_across_restarts(winner, rival, holds):
    assert stats.holds_across_restarts(winner, rival) is holds


def test_stats_loads_no_experiment_and_no_large_library():
    code = "import sys, dsv4lab.experiments.stats; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "numpy", "pandas"} & set(loaded)
    experiments = {name.split(".")[2] for name in loaded if name.startswith("dsv4lab.experiments.")}
    assert experiments == {"stats"}
