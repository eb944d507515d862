"""The whole flow, shortened, on real vLLM and on the real DeepSeek-V4 architecture."""

import re

import pytest
from helpers import cli, sets, spawned

import dsv4lab
from dsv4lab import profile
from dsv4lab.experiments import needle
from dsv4lab.lab import Lab
from dsv4lab.runs import Run, every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import kv_budget, preflight, weights
from dsv4lab.server.failures import ServerFailed

pytestmark = pytest.mark.engine
SMALL_AUDIT = "audit={enabled: true, lengths: 512, streams: 8, samples: 8, output_tokens: 64}"


def run_of(name, *settings):
    # The progress goes to pytest, which shows it also when the test runs out of time.
    done = cli("run", name, *sets(*settings), stdout=None)
    assert done.returncode == 0, done.stderr
    assert spawned() == []
    return every_run()[-1]


def said(run, stage):
    return "\n".join(line["text"] for line in Results(run, stage).read()["conclusion"]["lines"])


@pytest.mark.needs()
@pytest.mark.slow
def test_cpu(tmp_path):
    run = run_of("cpu", "needle.lengths=512", SMALL_AUDIT, "profiling.enabled=true")
    launch, *later = run.records.of("launch")
    assert [each["stage"] for each in later] == ["profiling", "negative_cases"]
    for phase, steps in (("prefill", range(1, 2)), ("decode", range(4, 40))):
        trace = Results(run, "profiling").fact(phase)
        shares = {row["path"]: row["share"] for row in trace["paths"]}
        assert trace["steps"] in steps and {"gemm", "attention", "norm_rope"} < shares.keys()
        assert shares["gemm"] > shares["other"]
    log = (run.path / "logs" / launch["log"]).read_text()
    engine = re.search(r"\(EngineCore pid=(\d+)\)", log)[1]
    loaded = re.findall(r"overlay loaded in process (\d+)", log)
    assert engine in loaded and len(set(loaded)) >= 2
    planned = kv_budget.budget_of(run.profile).plan.to_json()
    for name in ("kv_cache_tokens", "max_concurrency"):
        assert launch["figures"][name] == planned[name]
    trials = run.records.of("needle")
    assert [trial["outcome"] for trial in trials] == ["pass"] * 6
    assert all(504 <= trial["prompt_tokens"] <= 512 for trial in trials)
    assert "confirms a cold and a cached run for 3" in said(run, "needle")
    assert ("pass", 2) in {(r["outcome"], r["turns"]) for r in run.records.of("tool_call")}
    assert [r["completed"] for r in run.records.of("load")] == [1, 4]
    assert run.records.of("load")[0]["preemptions"] == 0
    checks = Results(run, "audit").fact("checks")
    assert {check["check"] for check in checks if check["status"] != "passed"} == {"thinking"}
    cases = {case["name"]: case for case in run.records.of("case")}
    assert {case["result"] for case in cases.values()} == {"failed as expected"}
    figures = cases["kv_budget"]["diagnosis"]["figures"]
    small = kv_budget.budget_of(
        profile.change(run.profile, cases["kv_budget"]["settings"])
    ).plan.to_json()
    for name in ("needed_gib", "available_gib", "estimated_max_model_len"):
        assert figures[name] == small[name]
    assert cases["kv_budget"]["predicted"] == "kv_budget"
    page = (tmp_path / "outputs" / "site" / "runs" / run.name / "index.html").read_text()
    assert f"estimated_max_model_len = {figures['estimated_max_model_len']}" in page
    assert "a stand-in for DeepSeek-V4-Flash" in page


def test_a_question_of_ones_own_on_the_miniature():
    weights.fetch(profile.load("mini").model)
    lab = dsv4lab.open("mini", stage="mine", keep_server=False)
    assert "Paris" in lab.ask("What is the capital of France?", max_tokens=8)["answer"]
    assert needle.ask(lab, needle.Trial(tokens=1024, depth=0))["outcome"] == "pass"
    lab.conclude("It answers.")
    assert list(lab.frame().kind) == ["ask", "needle"] and spawned() == []


@pytest.mark.needs()
@pytest.mark.slow
def test_mini():
    grid = ("lengths=2K", "depths=0", "values=128,512", "timing_lengths=[]", "search=frontier")
    run = run_of("mini", "needle.lengths=1K", *(f"topk_sweep.{setting}" for setting in grid))
    lines = said(run, "topk_sweep").splitlines()
    assert any(line.startswith("sound:") and "indexer is sound" in line for line in lines)
    assert any(line.startswith("weak:") and "indexer is suspect" in line for line in lines)
    assert "weak: Use index_topk 512 at 2K tokens." in lines
    (case,) = run.records.of("case")
    assert (case["result"], case["diagnosis"]["figures"]["http_status"]) == (
        "failed as expected",
        200,
    )


@pytest.mark.needs()
@pytest.mark.slow
def test_a_third_kv_setting_and_other_provoked_failures_on_real_vllm():
    third = {
        "dtype": "bfloat16",
        "block-size": 32,
        "max-model-len": 6000,
        "kv-cache-memory-bytes": "100MB",
    }
    changes = {
        "kv_budget": third,
        "bad_argument": {"made-up": 1},
    }
    loaded = profile.load("cpu")
    for kind, flags in changes.items():
        lab = Lab(Run.create(loaded), loaded).at({"engine.flags": flags}, planned=True)
        with pytest.raises(ServerFailed) as raised:
            lab.server()
        found = raised.value.diagnosis
        assert (
            [found.kind]
            == [p.kind for p in preflight.check(lab.profile) if p.level == "error"]
            == [kind]
        )
        if kind == "kv_budget":
            planned = kv_budget.budget_of(lab.profile).plan.to_json()
            for name in ("needed_gib", "available_gib", "estimated_max_model_len"):
                assert found.figures[name] == planned[name]
