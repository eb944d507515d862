"""The search, on simulated servers."""

import runpy
from random import Random

import pytest
from helpers import ROOT

from dsv4lab.experiments.bisect.evidence import RIGHT, UNJUDGED, WRONG, Evidence, by_chance
from dsv4lab.experiments.bisect.narrowing import Ending, Search, starts_expected

BENCH = runpy.run_path(str(ROOT / "scripts" / "bench_bisect.py"))


def searching(answer, num_changes=20, max_starts=200):
    """A search of servers whose judge says `answer(mixture)` each time that it is asked."""

    def start_server(mixture, enough):
        answers = [answer(mixture)]
        while not enough(answers):
            answers.append(answer(mixture))
        return answers

    return Search(Evidence(start_server, max_starts), num_changes)


def wrong_with(*changes):
    return lambda mixture: WRONG if mixture >= set(changes) else RIGHT


@pytest.mark.parametrize("num_changes", [*range(1, 26), 48, 49])
def test_one_change_is_found_anywhere_within_the_stated_starts(num_changes):
    for guilty in range(num_changes):
        search = searching(wrong_with(guilty), num_changes)
        result = search.run()
        assert (result.guilty, result.rest_outcome) == ([guilty], RIGHT)
        assert search.evidence.outcome(search.bad - {guilty}) is RIGHT
        assert len(search.evidence.starts) <= starts_expected(num_changes)
    assert starts_expected(20) == 8


@pytest.mark.parametrize(
    ("name", "seeds", "least_found"),
    [
        ("two that are wrong only together", 100, 1),
        ("three that are wrong only together", 30, 1),
        ("two that are each wrong", 100, 1),
        ("one, in one answer of three", 300, 0.98),
        ("a pair, in one answer of three", 100, 0.98),
        ("one, in one start of three", 200, 0.97),
        ("one, and 3 changes need another to start", 200, 0.98),
        ("a pair, and 3 changes need another to start", 100, 0.95),
        ("one, and another change whose cure BAD has too", 200, 0.98),
        ("one, and sound servers miss 1 answer in 50", 200, 0.9),
        ("one, in one answer of three, and 1 in 50 is missed", 200, 0.6),
        ("none: every server misses one answer in three", 300, 0),
    ],
)
def test_the_guilty_are_found_and_the_innocent_are_not_blamed(name, seeds, least_found):
    trials = [BENCH["simulate"](BENCH["WORLDS"][name], seed) for seed in range(seeds)]
    assert sum(trial.found for trial in trials) >= least_found * seeds
    assert sum(trial.blamed_an_innocent for trial in trials) <= 0.01 * seeds
    assert not any(trial.passed_a_wrong_profile for trial in trials)


@pytest.mark.parametrize(
    ("answer", "ending", "starts"),
    [
        (lambda mixture: RIGHT, Ending.BAD_IS_RIGHT, 12),
        (lambda mixture: WRONG, Ending.GOOD_IS_WRONG, 2),
        (lambda mixture: UNJUDGED, Ending.BAD_NOT_JUDGED, 1),
        (lambda mixture: WRONG if mixture else UNJUDGED, Ending.GOOD_NOT_JUDGED, 2),
    ],
)
def test_nothing_is_searched_unless_both_ends_hold(answer, ending, starts):
    search = searching(answer)
    result = search.run()
    assert (result.ending, result.guilty, len(search.evidence.starts)) == (ending, [], starts)


def test_a_mixture_that_is_not_judged_never_counts_as_right():
    def answer(mixture):
        return {0: RIGHT, 4: WRONG}.get(len(mixture), UNJUDGED)

    result = searching(answer, 4).run()
    assert (result.ending, result.guilty, result.suspects) == (Ending.INSEPARABLE, [], {0, 1, 2, 3})


def test_two_changes_that_only_start_together_are_named_and_not_blamed():
    def answer(mixture):
        return UNJUDGED if len(mixture & {3, 15}) == 1 else wrong_with(3)(mixture)

    result = searching(answer).run()
    assert (result.ending, result.guilty, result.suspects) == (Ending.INSEPARABLE, [], {3, 15})
    assert result.rest_outcome is RIGHT


def test_a_change_that_the_guilty_one_needs_to_start_is_not_blamed():
    def answer(mixture):
        return UNJUDGED if 11 in mixture and 0 not in mixture else wrong_with(11)(mixture)

    result = searching(answer).run()
    assert (result.guilty, result.causes[0].changes) == ([11], {0, 11})


def test_a_change_that_hides_the_fault_does_not_mislead():
    def answer(mixture):
        is_hidden = 2 in mixture and 17 not in mixture
        return RIGHT if is_hidden else wrong_with(6)(mixture)

    result = searching(answer).run()
    assert 6 in result.guilty and set(result.guilty) <= {6, 17}


def test_the_limit_of_starts_leaves_suspects_and_no_blame():
    result = searching(wrong_with(2), max_starts=4).run()
    assert (result.ending, result.guilty) == (Ending.OUT_OF_STARTS, [])
    assert result.suspects == set(range(5))


def test_a_fault_that_never_comes_back_ends_the_search():
    mishaps = [WRONG] * 3
    search = searching(lambda mixture: mishaps.pop() if mishaps else RIGHT)
    assert search.run().ending is Ending.TOO_RARE and len(search.evidence.starts) < 80


def test_any_judge_at_all_brings_the_search_to_an_end():
    for seed in range(200):
        rng = Random(seed)
        ends = {0: RIGHT, 6: WRONG}
        outcomes = [WRONG, RIGHT, UNJUDGED]
        search = searching(lambda m, r=rng, e=ends, o=outcomes: e.get(len(m)) or r.choice(o), 6, 40)
        result = search.run()
        assert bool(result.guilty) == (result.ending is Ending.FOUND)


def test_fishers_test():
    assert by_chance([WRONG] * 5, 5) == pytest.approx(1 / 252)
    assert by_chance([WRONG, RIGHT, UNJUDGED], 2) == pytest.approx(1 / 2)


@pytest.mark.parametrize(
    ("with_the_fix", "earlier", "ending", "starts"),
    [
        (RIGHT, [], Ending.MENDED, 6),
        (RIGHT, [WRONG] * 4, Ending.MENDED, 3),
        (WRONG, [], Ending.GOOD_IS_WRONG, 2),
        (UNJUDGED, [], Ending.GOOD_NOT_JUDGED, 2),
    ],
)
def test_a_fix_is_tried_against_the_failing_launch(with_the_fix, earlier, ending, starts):
    search = searching(lambda mixture: WRONG if mixture else with_the_fix, 1)
    assert (search.try_fix(earlier=earlier), len(search.evidence.starts)) == (ending, starts)


def test_a_useless_fix_seldom_passes_when_the_fault_hides():
    world = BENCH["World"](per_start=1 / 3)
    assert sum(BENCH["useless_fix_passes"](world, seed) for seed in range(1000)) <= 20
