"""The prefill in its three states, recall after eviction, and isolation."""

import itertools
import threading
import time

import pytest
from fake_model import FakeModel
from fake_server import find_keys
from helpers import lab_on

from dsv4lab.experiments import prefill


def test_each_state_is_timed_and_a_prefix_that_stayed_cached_is_not_judged(lab_for):
    plan = "load={prefill_tokens: 512, prefill_repeats: 1, evict_tokens: 1K}"
    lab = lab_for(plan, "load.restart_for_prefill=true")
    states = prefill.by_state(lab)
    assert list(states.state) == ["first after a start", "warm and cold", "cached"]
    assert set(states.confirmed) == {"yes"}
    conclusion = prefill.conclude(states, prefill.eviction(lab), [], lab.profile)
    assert len(lab.run.records.of("evict")) == 2
    assert [check.verdict for check in conclusion.checks] == [*["passed"] * 3, "not judged"]
    assert "not evicted" in conclusion.checks[-1].missing


def test_a_short_request_is_timed_behind_a_long_one(serve):
    short_requests = itertools.count()
    is_behind = threading.Event()

    def answer(prompt):
        if len(prompt) > 900:
            is_behind.wait(240)
            time.sleep(0.2)
            return find_keys(prompt)
        if next(short_requests):
            is_behind.set()
            time.sleep(0.2)
        return "Blue."

    lab = lab_on(serve(answer=answer), "load={isolation_tokens: 1K, prefill_repeats: 1}")
    waits = prefill.isolation(lab)
    assert waits.ttft_s[0] >= 0.2
    assert prefill.conclude([], [], waits, lab.profile).verdict == "passed"


def forgetful(serve, fault=lambda asked: None):
    """A server whose cache holds only the last prompt."""

    def evict(asked):
        server.seen = {asked.prompt}
        fault(asked)

    server = serve(FakeModel, evict)
    server.patience_s = 0
    return server


def evicted(server):
    lab = lab_on(server, "load={prefill_tokens: 512, evict_tokens: 1K}", stage="load")
    return prefill.conclude([], prefill.eviction(lab), [])


def test_recall_after_an_eviction_is_judged_only_if_all_of_it_happened(serve):
    def lost(asked):
        asked.status = 500 if asked.body["max_tokens"] == 1 else 200

    def missed(asked):
        asked.said = ["No", " idea"]

    turns = itertools.count()
    assert evicted(forgetful(serve)).verdict == "passed"
    assert evicted(forgetful(serve, lambda a: next(turns) and missed(a))).verdict == "failed"
    assert evicted(forgetful(serve, missed)).verdict == "not judged"
    conclusion = evicted(forgetful(serve, lost))
    assert conclusion.verdict == "failed" and "2 of 4 requests" in conclusion.lines[1]
    silent = forgetful(serve)
    silent.reports_cache = False
    assert "reports no cache hits" in evicted(silent).gaps()[0]


@pytest.mark.parametrize(
    ("cached", "verdicts"), [(True, ["not judged", "passed"]), (False, ["passed", "skipped"])]
)
def test_a_prefill_counts_only_in_the_state_that_the_server_confirms(serve, cached, verdicts):
    server = serve(FakeModel, lambda asked: setattr(asked, "cached", cached))
    lab = lab_on(server, "load={prefill_tokens: 512, prefill_repeats: 1}", stage="load")
    conclusion = prefill.conclude(prefill.by_state(lab), [], [])
    assert [check.verdict for check in conclusion.checks] == verdicts and len(conclusion.lines) == 1


def test_a_short_request_that_met_no_long_one_is_not_judged():
    row = {"target_tokens": 512, "alone_ttft_s": 0.1, "ttft_s": None, "long_ttft_s": 0.1}
    assert prefill.conclude([], [], [row, row | {"ttft_s": 1}]).verdict == "not judged"
    assert prefill.conclude([], [], [row | {"ttft_s": 1}]).verdict == "passed"


@pytest.mark.parametrize(("status", "verdict"), [(500, "failed"), (400, "not judged")])
def test_a_prefill_with_no_answer_is_shown_and_does_not_pass(serve, status, verdict):
    server = serve(answer=lambda text: {"status": status} if len(text) > 900 else "Paris")
    lab = lab_on(server, "load.prefill_tokens=512", "load.prefill_repeats=2", stage="load")
    rows = prefill.by_state(lab)
    found = prefill.conclude(rows, [], [])
    assert list(rows.state) == ["warm and cold"] * 2 and found.verdict == verdict
    assert (found.lines[0].values["count"], found.lines[0].values["total"]) == (2, 2)


@pytest.mark.slow
@pytest.mark.needs("sweep")
def test_a_sweep_can_time_isolation(lab_for):
    from dsv4lab.experiments import sweep

    swept = (
        "key=long-prefill-token-threshold",
        "values=0,64",
        "timing=isolation",
        "timing_lengths=512",
        "timing_repeats=1",
    )
    lab = lab_for(*(f"topk_sweep.{each}" for each in swept), "engine.env.FAKE_DELAY_S=0.4")
    (line,) = sweep.conclude(sweep.measure(lab)).lines
    assert line.startswith("TTFT behind a prefill of 512") and "effective prefill" not in line
