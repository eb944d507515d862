"""The whole flow, shortened, on real vLLM and on the real DeepSeek-V4 architecture."""

import pytest
from helpers import cli, spawned

from dsv4lab.runs import every_run
from dsv4lab.views.exhibits import Exhibits

pytestmark = pytest.mark.engine


def run_of(name, *settings):
    done = cli("run", name, *(word for setting in settings for word in ("--set", setting)))
    assert done.returncode == 0, done.stdout
    assert spawned() == []
    return every_run()[-1]


def said(run, stage):
    return "\n".join(line["text"] for line in Exhibits(run, stage).read()["conclusion"]["lines"])


def test_cpu(tmp_path):
    run = run_of("cpu", "needle.lengths=512")
    trials = run.records.of("needle")
    assert [trial["outcome"] for trial in trials] == ["pass"] * 6
    assert all(504 <= trial["prompt_tokens"] <= 512 for trial in trials)
    assert "confirms a cold and a cached run for 3" in said(run, "needle")
    cases = {case["name"]: case for case in run.records.of("case")}
    assert {case["result"] for case in cases.values()} == {"failed as expected"}
    figures = cases["kv_budget"]["diagnosis"]["figures"]
    assert (figures["needed_gib"], figures["available_gib"]) == (0.35, 0.06)
    page = (tmp_path / "outputs" / "site" / "runs" / run.name / "index.html").read_text()
    assert f"estimated_max_model_len = {figures['estimated_max_model_len']}" in page
    assert "a stand-in for DeepSeek-V4-Flash" in page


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
