"""Load at a rate, goodput, and the search for the highest rate."""

import threading

import pytest
from helpers import cli, cli_json, lab_on

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.experiments import rates


@pytest.mark.parametrize(
    "text",
    [
        "ttft:500,tpot:50",
        "TTFT: 0.5s tpot=50ms",
        {"ttft_ms": 500, "tpot": "50"},
        ["ttft:500", "tpot：50"],
        '{"ttft": 500, "tpot": 50}',
    ],
)
def test_targets_as_people_write_them(text):
    assert profile.load("endpoint", {"load.goodput": text}).load.goodput == {
        "ttft": 500,
        "tpot": 50,
    }


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("load.goodput=itl:5", "not ttft, tpot or e2el"),
        ("load.goodput=ttft", "not a time"),
        ("load.goodput=ttft:0", "greater than 0"),
        ("load.rates=0", "load.rates"),
        ("load.rates=nan", "load.rates"),
        ("load.rates=5000", "100,000 requests"),
        ("load.search_rate=true", "needs goodput"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(BadInput, match=message):
        profile.load("endpoint", [setting])


def test_requests_arrive_though_none_is_answered_and_count_from_the_plan(serve):
    everyone = threading.Barrier(30, timeout=60)
    server = serve(answer=lambda prompt: everyone.wait() is None or "Fine.")
    lab = lab_on(server, "load.arrivals=constant", "load.goodput=ttft:60s", stage="load")
    level = rates.level(lab, 100, requests=30)
    sent = sorted(lab.run.records.of("stream"), key=lambda r: r["sent_s"])
    assert [r["sent_s"] for r in sent] == pytest.approx([n / 100 for n in range(30)], abs=1e-5)
    assert all(r["sent_s"] + r["ttft_s"] >= 0.29 and r["ttft_s"] > r["late_s"] for r in sent)
    assert (level["peak_streams"], level["good_share"]) == (30, 1)
    stricter = rates.level(lab.at({"load.goodput": "ttft:0.001"}), 100, requests=30)
    assert stricter["good_share"] == 0 and len(server.requests) == 30


def test_the_command_reports_goodput_at_a_rate_and_with_streams(serve):
    url, targets = serve().url, ("--goodput", "ttft:60000,tpot:60000")
    for shape in (("--rate", 50, "--requests", 5), ("--streams", 1, "--requests", 5)):
        status, answer = cli_json("bench", "--url", url, *shape, *targets)
        assert (status, answer["completed"]) == (0, 5)
        assert answer["request_goodput"] == pytest.approx(answer["request_throughput"])
    assert cli("bench", "--url", url, "--rate", 0).returncode == 2


def searched(serve, monkeypatch, capacity, alone=False, above=None):
    """A search in which each level is a real one, with the figures that this capacity gives."""
    lab = lab_on(serve(), "load={goodput: 'ttft:500', search_rate: true}", stage="load")
    real = rates.level(lab, 1000, requests=10) | {"client_cpu_share": 0, "client_lag_ms": 0}

    def level(lab, rate, warm):
        figures = {"request_rate": rate, "ttft_trend_ms": None, "peak_streams": 1 if alone else 9}
        if rate <= capacity:
            return real | figures | {"good_share": 1.0}
        return real | figures | {"good_share": 0.0} | (above or {})

    monkeypatch.setattr(rates, "level", level)
    return lab, (levels := rates.search(lab)), rates.conclude(levels, lab.profile)


@pytest.mark.parametrize(
    ("above", "verdict"),
    [
        ({"completed": 8, "failed": 2, "lost": 2, "overloaded": 2}, "passed"),  # timeouts
        ({"completed": 8, "failed": 2, "overloaded": 2}, "passed"),  # HTTP 429
        ({"completed": 9, "failed": 1, "lost": 1, "good_share": 0.9}, "failed"),  # HTTP 500
        ({"duration": 30, "client_cpu_share": 1}, "not judged"),
        ({"good_share": 1.0, "ttft_trend_ms": [100, 400]}, "passed"),  # a queue that grows
    ],
)
def test_only_overload_may_end_a_search(serve, monkeypatch, above, verdict):
    conclusion = searched(serve, monkeypatch, 4, above=above)[2]
    assert (conclusion.verdict, conclusion.facts["highest_rate"]) == (verdict, 4)


@pytest.mark.parametrize("capacity", [0.07, 0.9, 1, 13, 200])
def test_the_search_ends_within_a_tenth_below_the_true_rate(serve, monkeypatch, capacity):
    lab, levels, conclusion = searched(serve, monkeypatch, capacity)
    assert capacity / 1.1 <= conclusion.facts["highest_rate"] <= capacity
    assert conclusion.verdict == "passed"
    assert "they did not" in conclusion.lines[0]
    assert len(rates.curves(levels, lab.profile).axes[0].lines[0].get_xdata()) == len(levels)


def test_the_search_fails_when_no_rate_meets_the_targets(serve, monkeypatch):
    _, levels, conclusion = searched(serve, monkeypatch, 0, alone=True)
    assert (len(levels), conclusion.verdict, conclusion.facts["highest_rate"]) == (
        1,
        "failed",
        None,
    )


def test_the_search_says_when_every_rate_meets_them(serve, monkeypatch):
    assert "No higher rate was tried" in searched(serve, monkeypatch, 1e9)[2].lines[0]


def test_a_fast_and_garbled_rate_is_never_the_highest(serve):
    server = serve(answer=lambda prompt: "<｜begin▁of▁sentence｜>" * 3)
    lab = lab_on(
        server, "load={goodput: 'ttft:60s', rates: '100,200', duration_s: 0.1}", stage="load"
    )
    conclusion = rates.conclude(rates.measure(lab), lab.profile)
    assert conclusion.verdict == "failed" and conclusion.facts["highest_rate"] is None
    assert "garbled" in conclusion.lines[-1]
