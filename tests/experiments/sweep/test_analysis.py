"""Which value to use, the frontier search, indexer health and the published figures."""

import itertools
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.experiments import sweep
from dsv4lab.experiments.sweep import analysis, design
from dsv4lab.experiments.sweep.frontier import FrontierSearch
from dsv4lab.experiments.sweep.indexer import indexer_health
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.experiments.sweep.studies import published_series
from dsv4lab.model import coverage
from dsv4lab.report import published
from dsv4lab.server.weights.canary import MINIATURE

VALUES = [8, 16, 32, 64, 128, 256, 512, 1024]
LENGTHS = [512, 1024, 2048, 4096]


def timings(seconds, *phases):
    """Four steady timings of each value in each phase. Only the first value is timed "again"."""
    turns = [(value, phase) for phase in phases for value in seconds]
    turns = [turn for turn in turns if turn[1] != "again" or turn[0] == next(iter(seconds))]
    records = []
    for tick, ((value, phase), noise) in enumerate(itertools.product(turns, (1, 1.01, 0.99, 1))):
        record = {"value": value, "phase": phase, "time": tick, "ttft_s": seconds[value] * noise}
        records.append(record | {"target_tokens": 512, "prompt_tokens": 510})
    return records


def trial(value, length, passed, depth=0.0, repeat=0):
    place = {"value": str(value), "target_tokens": length, "depth": depth, "repeat": repeat}
    return place | {"outcome": "pass" if passed else "wrong"}


def series_of(passes, values=VALUES, lengths=LENGTHS, **more):
    trials = [trial(v, n, passes(v, n)) for v in values for n in lengths]
    return Series("", "index_topk", list(map(str, values)), lengths, trials=trials, **more)


@pytest.mark.parametrize(
    ("later", "value", "why"),
    [(None, "16", "provisional"), (0.7, "16", "confirmed"), (1.0, "8", "no difference")],
)
def test_a_winner_is_provisional_until_restarts_confirm_it(later, value, why):
    series = series_of(lambda v, n: True, [8, 16], [512])
    series.timings = timings({"8": 1.0, "16": 0.7}, "sweep", "again")
    if later:
        series.timings += timings({"8": 1.0, "16": later}, "confirm 1", "confirm 2", "confirm 3")
    (row,) = analysis.recommend(series)
    assert row["index_topk"] == value and why in row["why"]


def test_the_fastest_value_is_not_recommended_where_it_misses():
    series = series_of(lambda v, n: v > 8 and (n == 512 or v == 32), [8, 16, 32], [512, 1024])
    series.timings = timings({"32": 1.0, "16": 0.7, "8": 0.3}, "sweep", "again")
    rows = analysis.recommend(series)
    assert [(row["index_topk"], row["not_safe_at"]) for row in rows] == [("16", "1K"), ("32", "")]


@given(st.randoms(use_true_random=True), st.floats(0, 0.3))
def test_the_search_finds_the_grids_frontier_whatever_the_answers(rng, miss_rate):
    settings = SweepSettings(values=VALUES, lengths=LENGTHS, repeats=4)
    cells = [design.whole_cell(settings, length) for length in LENGTHS]
    truth = {
        (v, t): trial(v, t.tokens, rng.random() > miss_rate, t.depth, t.repeat)
        for v in VALUES
        for t in itertools.chain(*cells)
    }
    search, asked = FrontierSearch(settings), []
    for value in VALUES:
        answers = []
        for cell in search.cells(value == 128):
            for each in cell:
                answers.append(truth[value, each])
                if answers[-1]["outcome"] != "pass":
                    break
        search.learn(answers)
        asked += answers
    found, whole = (
        Series("", "index_topk", list(map(str, VALUES)), LENGTHS, "128", 12, trials)
        for trials in (asked, list(truth.values()))
    )
    assert found.frontier() == whole.frontier()
    advice = [[row["index_topk"] for row in analysis.recommend(s)] for s in (found, whole)]
    assert advice[0] == advice[1]
    assert set(found.reversals()) <= set(whole.reversals())


@pytest.mark.parametrize(
    ("passes", "values", "verdict"),
    [
        (lambda v, n: True, VALUES, "sound"),
        (lambda v, n: coverage(v, n) > 0.02, VALUES, "sound"),
        (lambda v, n: coverage(v, n) >= 0.5, VALUES, "suspect"),
        (lambda v, n: n < 2048 or coverage(v, n) == 1, VALUES, "suspect"),
        (lambda v, n: True, [512, 1024], "inconclusive"),
        (lambda v, n: v > 8, [8, 1024], "inconclusive"),
        (lambda v, n: False, VALUES, "inconclusive"),
        (lambda v, n: (v, n) != (512, 4096), VALUES, "inconclusive"),
    ],
)
def test_indexer_health_claims_only_what_the_cells_show(passes, values, verdict):
    assert indexer_health(series_of(passes, values)).verdict == verdict


def test_needles_in_the_sliding_window_say_nothing_of_the_indexer():
    series = Series("", "index_topk", ["8"], [4096], trials=[trial(8, 4096, True, depth=1.0)])
    assert indexer_health(series).verdict == "inconclusive"


def test_a_reversal_and_redundant_values_are_warned_of():
    warnings = sweep.conclude([series_of(lambda v, n: v != 256, [128, 256], [512])]).warnings
    assert "128 passed, and the larger 256 missed" in warnings[0]
    assert "128, 256 all keep the whole context" in warnings[1]


def test_the_published_figures_through_the_same_analysis():
    matrix, timed = results = published_series(published.load("dsw"))
    conclusion = sweep.conclude(results)
    assert conclusion.verdict == "passed"
    (line,) = (line for line in conclusion.lines if "TTFT" in line)
    for part in ("index_topk 2048", "16.9% lower", "20.3% higher", "Verdict: too few runs"):
        assert part in line
    assert any("profiler" in warning for warning in conclusion.warnings)
    assert analysis.recommend(timed)[0]["index_topk"] == "2048"
    chosen = {
        row["target_tokens"]: (row["index_topk"], row["not_safe_at"])
        for row in analysis.recommend(matrix)
    }
    assert (chosen[8192], chosen[32768]) == (("2048", "32K"), ("4096", ""))
    health = indexer_health(matrix)
    assert (health.verdict, health.boundary) == ("suspect", (0.4375, 0.5))
    assert len(matrix.cells) == 9


def test_a_cell_with_no_verdict_never_reads_as_a_failure():
    series = series_of(lambda v, n: True, [8, 16], [512, 1024])
    for each in series.trials[:2] + series.trials[3:]:
        each |= {"outcome": "timeout", "error": "no answer"}
    conclusion = sweep.conclude([series])
    assert "At 1K tokens too few answers came to judge any value." in conclusion.lines
    assert not any("no value of" in line for line in conclusion.lines)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"outcome": "wrong"}, "passed"),
        ({"outcome": "cut_off"}, "not judged"),
        ({"outcome": "error", "error": "busy", "http_status": 429}, "not judged"),
        ({"outcome": "error", "error": "broken", "http_status": 500}, "failed"),
        ({"outcome": "wrong", "flaw": "a loop", "answer": "a a"}, "failed"),  # it keeps everything
    ],
)
def test_only_a_plain_miss_leaves_a_sweep_passed(change, verdict):
    series = grid_of(lambda v, n: True, [128, 256], [512], 2)
    series.trials[0] |= change
    assert sweep.conclude([series]).verdict == verdict


def test_a_length_at_which_no_value_finds_a_key_is_not_judged():
    conclusion = sweep.conclude([series_of(lambda v, n: n < 4096)])
    assert conclusion.verdict == "not judged" and "the values at 4K" in conclusion.gaps()[0]
    assert sweep.conclude([]).verdict == "not judged"


def grid_of(passes, values, lengths, trials=1):
    cells = itertools.product(values, lengths, range(trials))
    asked = [trial(v, n, passes(v, n), repeat=r) for v, n, r in cells]
    return Series("", "index_topk", list(map(str, values)), lengths, planned=trials, trials=asked)


def miniature(indexer):
    recall = files.read_json(MINIATURE / "recall.json")[indexer]
    return lambda value, length: recall[str(value)][str(length)] > 0.9


@pytest.mark.parametrize("rate", [0.02, 0.05])
@pytest.mark.parametrize(("name", "own"), [("dsw", 512), ("mini", 16)])
def test_stray_misses_make_a_shipped_grid_suspect_at_most_5_percent_of_the_time(name, own, rate):
    settings, rng = profile.load(name).topk_sweep, Random(0)
    shape = sorted({own, *settings.values}), settings.lengths, design.cell_size(settings)
    sweeps = (grid_of(lambda v, n: rng.random() >= rate, *shape) for _ in range(2000))
    assert sum(indexer_health(series).verdict == "suspect" for series in sweeps) <= 100


@pytest.mark.parametrize(
    ("passes", "values", "lengths", "verdict"),
    [
        (miniature("sound"), [16, 256, 1024], [1024, 2048, 4096], "sound"),
        (miniature("weak"), [16, 256, 1024], [1024, 2048, 4096], "suspect"),
        (miniature("weak"), [16, 256, 1024], [1024], "inconclusive"),
        (lambda v, n: n <= 8192, [512, 1024, 2048, 4096], [8192, 32768], "inconclusive"),
        (lambda v, n: n <= 4096, [64, 512, 4096], [4096, 16384], "inconclusive"),
    ],
)
def test_the_indexers_verdict_comes_from_one_length(passes, values, lengths, verdict):
    assert indexer_health(grid_of(passes, values, lengths, 4)).verdict == verdict


def test_a_longer_length_with_no_verdict_is_not_sound():
    series = grid_of(lambda v, n: True, [64, 512], [4096, 16384])
    for each in series.trials[1::2]:
        each["outcome"] = "cut_off"
    assert indexer_health(series).verdict == "inconclusive"


def test_the_boundary_lies_within_one_length():
    health = indexer_health(grid_of(miniature("weak"), [16, 1024], [1024, 2048], 4))
    assert (health.length, health.boundary) == (2048, (1 / 32, 1))


def test_needles_in_the_window_recommend_nothing_and_no_key_at_all_fails():
    series = Series("", "index_topk", ["1"], [16384], trials=[trial(1, 16384, True, depth=1.0)])
    (line,) = sweep.conclude([series]).lines
    assert "nothing is shown" in line and analysis.recommend(series)[0]["index_topk"] is None
    assert sweep.conclude([series]).verdict == "not judged"
    assert sweep.conclude([series_of(lambda v, n: False)]).verdict == "failed"


@pytest.mark.parametrize(("garbled", "verdict"), [({"64"}, "passed"), ({"64", "512"}, "failed")])
def test_garbage_fails_a_sweep_only_where_no_value_cures_it(garbled, verdict):
    series = grid_of(lambda v, n: n == 4096 or str(v) not in garbled, [64, 512], [4096, 16384])
    for each in (each for each in series.trials if each["outcome"] == "wrong"):
        each |= {"flaw": "a loop", "answer": "the the"}
    assert sweep.conclude([series]).verdict == verdict
