"""`compare`: its verdicts on stored runs, and its error rates on simulated timings."""

import json
import runpy
import shutil
from random import Random

import pytest
from helpers import ROOT, cli, cli_json
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.experiments import Duration
from dsv4lab.report import compare, published
from dsv4lab.report.compare import Comparison, pass_rates, timings
from dsv4lab.runs import Run
from dsv4lab.server.external import STARTED_KEY
from dsv4lab.verdicts import decide

simulated = runpy.run_path(str(ROOT / "scripts" / "bench_compare.py"))["verdicts"]


def new_run(stage, status, records, **facts):
    run = Run.create(profile.load("endpoint"), **facts)
    run.records.add(*({"stage": stage} | record for record in records))
    run.update_stage(stage, status=status)
    return run


def bench(tpot_ms=50, streams=8, requests=16, repeats=1, ttft_s=0.04, noise=0.01, **facts):
    rng, records = Random(f"{tpot_ms} {facts}"), []
    for repeat in range(repeats):
        head = {"outcome": "pass", "start": "one", "batch": f"batch {repeat}"}
        for index in range(requests):
            first, each = (s * rng.lognormvariate(0, noise) for s in (ttft_s, tpot_ms / 1000))
            times = {"sent_s": index, "ttft_s": first, "last_token_s": first + 255 * each}
            records.append({"kind": "stream", "completion_tokens": 256, **head, **times})
        level = {"max_concurrency": streams, "prompt_words": 400, "output_tokens": 256}
        level |= {"completed": requests, "failed": 0, "bad": 0, "doubtful": 0, "sure": 0}
        speed = streams * 1000 / tpot_ms * rng.lognormvariate(0, noise / 4)
        records.append({"kind": "load", "output_throughput": speed, **head, **level})
    return new_run("load", "passed", records, **facts)


def needles(status="passed", **outcomes):
    """A needle run. Each keyword is a length, such as k8, with its trials' outcomes."""
    records = [
        {"kind": "needle", "target_tokens": int(name[1:]) << 10, "depth": depth, "outcome": outcome}
        for name, trials in outcomes.items()
        for depth, outcome in enumerate(trials)
    ]
    return new_run("needle", status, records)


def verdict(first, second):
    sides = (side if isinstance(side, list) else [side] for side in (first, second))
    return decide(Comparison(*sides).checks)


def row(first, second, end):
    return next(row for row in compare.results(first, second) if row["what"].endswith(end))


PASS = ["pass"] * 3


@pytest.mark.parametrize(
    ("status", "outcome"), [("failed", "wrong"), ("not judged", "cut_off"), ("passed", "wrong")]
)
def test_a_lost_length_is_a_regression(status, outcome):
    first, second = needles(k2=PASS, k8=PASS), needles(status, k2=PASS, k8=[outcome] * 3)
    lost = row(first, second, "needle at 8K")
    assert (lost["first"], lost["second"], lost["verdict"]) == ("3/3", "0/3", "regression")
    assert (verdict(first, second), verdict(first, needles(k2=PASS, k8=PASS))) == (
        "failed",
        "passed",
    )


def test_a_few_trials_never_show_no_difference():
    first = needles(k2=PASS)
    assert row(first, needles(k2=PASS), "2K")["verdict"] == "no regression"
    one_miss = row(first, needles(k2=["pass", "pass", "wrong"]), "2K")
    assert one_miss["verdict"] == "too few runs" and "requests in each run" in one_miss["needs"]
    many = ["pass"] * 390 + ["wrong"] * 10
    assert row(needles(k2=many), needles(k2=many), "2K")["verdict"] == "no difference"


def test_one_stream_with_three_repeats_is_compared_and_throughput_leads():
    first, second = (bench(1000 / tok_s, 1, 2, repeats=3, noise=0.05) for tok_s in (214, 40))
    lead = compare.results(first, second)[0]
    assert lead["what"].endswith("output tok/s") and lead["verdict"] == "regression"
    assert lead["interval"][0] < 40 / 214 - 1 < lead["interval"][1] < -0.7


def test_a_fivefold_slowdown_is_found_in_two_noisy_timings():
    old, new = ({"it": [Duration("it", s * f) for s in (1, 1.4)]} for f in (1, 5))
    assert timings.rows(old, new)[0]["verdict"] == "regression"


@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_a_fifth_slower_is_stated_with_its_interval(noise):
    slower = row(*(bench(ms, requests=64, noise=noise) for ms in (50, 61)), "TPOT s")
    assert slower["verdict"] == "regression" and slower["change"] == pytest.approx(0.22, abs=0.04)
    assert slower["size"].startswith(f"{slower['change']:.0%} slower (+")


def test_another_name_hardware_or_variable_is_compared_and_listed():
    def facts(name, hardware, **variables):
        return {"served_model": name, "machine": {"hardware": hardware}, "surroundings": variables}

    first = bench(**facts("v4", "MI300X", source="a"))
    second = bench(ttft_s=1.06, **facts("flash", "MI308X", source="b", **{"$AITER": "1"}))
    assert row(first, second, "TTFT s")["verdict"] == "regression"
    listed = [change["what"] for change in compare.changes(first, second)]
    assert listed == ["hardware", "served model", "source", "$AITER"]
    silent = bench()
    assert compare.changes(first, silent) == [] and len(compare.unrecorded(first, silent)) >= 3


def test_passed_means_that_every_result_of_the_first_run_was_examined(tmp_path):
    first = needles(k2=PASS, k8=PASS)
    copy = Run(shutil.copytree(first.path, tmp_path / "copy"))
    for second in (
        first,
        copy,
        bench(),
        needles(k2=PASS),
        needles(k2=PASS, k8=["pass"]),
        needles("interrupted", k2=PASS, k8=PASS),
        needles("not judged", k2=PASS, k8=PASS),
    ):
        assert verdict(first, second) == "not judged"
    assert verdict(needles(k2=PASS), first) == "passed"
    assert verdict(needles("failed", k2=PASS), needles("failed", k2=PASS)) == "not judged"
    assert verdict(bench(), bench(streams=4)) == "not judged"


def test_the_runs_that_it_asks_for_settle_a_small_slowdown():
    needs = row(bench(50), bench(53), "TPOT s")["needs"]
    count = int(needs.split()[1])
    assert "restart" in needs and 2 <= count <= 4
    old, new = ([bench(ms, number=n) for n in range(count)] for ms in (50, 53))
    assert verdict(old, new) == "failed"
    one_process = {"surroundings": {STARTED_KEY: "1"}}
    old, new = ([bench(ms, number=n, **one_process) for n in range(count)] for ms in (50, 53))
    assert verdict(old, new) == "not judged"


def test_the_runs_of_a_side_must_be_alike_and_distinct():
    one = bench(served_model="a")
    for side, message in (([one, one], "twice"), ([one, bench(served_model="b")], "served model")):
        with pytest.raises(BadInput, match=message):
            Comparison(side, [bench()])


def test_starts_that_differ_more_than_is_assumed_widen_the_interval():
    old, new = ([bench(ms) for ms in side] for side in ((40, 50, 60), (46, 57, 69)))
    assert verdict(old, new) == "not judged"


def test_a_published_study_has_its_throughput_compared():
    study = published.run("mi300x")
    assert compare.results(study, study)[0]["what"].endswith("output tok/s")


def test_the_command_exits_by_its_verdict():
    first = bench().name
    status, answer = cli_json("compare", first, bench(61).name)
    assert (status, answer["ok"], len(answer["regressions"])) == (1, False, 2)
    assert {"changes", "results", "judged", "left_out", "summary"} <= answer.keys()
    json.dumps(answer, allow_nan=False)
    assert cli("compare", first, f"{bench(number=1).name},{bench(number=2).name}").returncode == 0
    done = cli("compare", first, bench(53).name)
    assert done.returncode == 3 and "To tell, it takes about" in done.stdout


times = st.lists(st.floats(1e-4, 1e4), min_size=1, max_size=6)


@given(times, times)
def test_a_change_lies_in_its_interval_and_turns_with_the_sides(first, second):
    old, new = ({"it": [Duration("it", s) for s in side]} for side in (first, second))
    (forth,), (back,) = timings.rows(old, new), timings.rows(new, old)
    assert forth["interval"][0] <= forth["change"] <= forth["interval"][1]
    assert (forth["verdict"] == "regression") == (back["verdict"] == "improvement")
    assert forth["verdict"] not in ("no difference", "no regression") or forth["interval"][1] < 0.1


trials = st.lists(st.booleans(), min_size=1, max_size=40)


@given(trials, trials)
def test_the_change_of_a_rate_lies_in_its_interval(old, new):
    found = pass_rates.row("it", old, new, 0.01)
    low, high = found["interval"]
    assert -1.0001 <= low <= found["change"] + 1e-9 and found["change"] - 1e-9 <= high <= 1.0001
    assert found["verdict"] != "no difference" or max(-low, high) < 0.1


@pytest.mark.parametrize("drift", [0, 0.01, 0.03, 0.05])
def test_a_slowdown_of_a_tenth_rarely_passes_and_alike_runs_rarely_fail(drift):
    noises = (0.01, 0.03, 0.1)
    alike, slower = ([simulated(f, drift, n, 1, 100) for n in noises] for f in (1, 1.1))
    assert sum(shares["failed"] for shares in alike) / len(noises) <= 0.05
    assert sum(shares["passed"] for shares in slower) / len(noises) <= 0.1


def test_it_is_of_use_on_a_steady_server():
    assert simulated(1.1, 0, 0.01, 1, 100)["failed"] >= 0.9
    assert simulated(1, 0.01, 0.01, 1, 100)["passed"] >= 0.9
    assert simulated(1.1, 0.01, 0.03, 3, 50)["failed"] >= 0.9
