"""Every shipped profile runs all its stages, through the report.

test_real_engines runs `cpu` and `mini` on their own engines. The others get the fake one here,
and differ from what ships only in what this machine lacks.
"""

import json

import pytest
from helpers import cli, sets, spare_port, spawned

from dsv4lab import experiments, profile, workspace
from dsv4lab.runs import every_run
from dsv4lab.server import fitting

BY_NAME = {"accuracy", "profiling", "tuning", "gemms"}  # stages that run only when asked for
NO_TOOLS = ("tool_calls.pass_mark=0", "tool_calls.bfcl_pass_mark=0")  # the fake calls none
SLOW_PREFILL = (
    "engine.env.FAKE_PREFILL_S=0.4",
    "topk_sweep.confirm_restarts=0",
    "load.repeats=1",
    "engine.env.FAKE_CACHED_PROMPTS=3",
)
MI300X = (
    *NO_TOOLS,
    *SLOW_PREFILL,
    "engine.flags.kv-offloading-size=0.01",
    "engine.flags.moe-backend=triton_unfused",
    "load.evict_tokens=20K",
    "negative_cases.pool_30gb={expect: kv_budget, set: {engine.env.FAKE_FAULT: exit}}",
)
# The declared cases are the studies' faults, which the fake engine has only when it is told to.
DSW = ("negative_cases.batched_tokens_32k={set: {engine.env.FAKE_FAULT: exit}}",)


@pytest.fixture
def on_the_fake(toy, tmp_path):
    config = tmp_path / "weights" / "config.json"
    more = {"index_topk": 1 << 20, "dspark_block_size": 5}
    config.write_text(json.dumps(json.loads(config.read_text()) | more))
    return [
        *("model.source=local", f"model.dir={config.parent}", "model.size=null"),
        *(f"engine.python={tmp_path / 'engine' / 'python'}", "engine.stop_timeout_s=1"),
        *(f"engine.port={spare_port()}", "canary.size=tiny"),
    ]


def ran_whole(tmp_path, name, *arguments):
    """The stages that passed. Those that did not were skipped for a reason of their own."""
    done = cli("run", name, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    (run,) = every_run()
    states = {name: state["status"] for name, state in run.read()["stages"].items()}
    assert states == {
        name: "skipped" if stage.skip_reason(run.profile) else "passed"
        for name, stage in experiments.every().items()
    }
    assert (tmp_path / "outputs/site/runs" / run.name / "index.zh.html").is_file()
    assert spawned() == []
    return [name for name, state in states.items() if state == "passed"]


def test_no_shipped_profile_is_forgotten():
    shipped = ["cpu", "cpu-full", "dsw", "dsw-mtp", "endpoint", "mi300x", "mini"]
    assert profile.names() == list(workspace.PROFILES) == shipped


@pytest.mark.needs()
@pytest.mark.slow
def test_dsw(on_the_fake, tmp_path):
    passed = ran_whole(tmp_path, "dsw", *sets(*on_the_fake, *DSW, "topk_sweep.confirm_restarts=0"))
    assert passed[:3] == ["environment", "canary", "download"] and len(passed) == 11
    assert every_run()[0].profile.engine.flags["moe-backend"] == "triton_unfused"


@pytest.mark.needs()
@pytest.mark.slow
def test_dsw_mtp_compares_answers_with_and_without_its_drafter(on_the_fake, tmp_path):
    (tmp_path / "weights" / "config.json").write_text(json.dumps({"index_topk": 1 << 20}))
    done = cli("run", "dsw-mtp", "--only", "canary,tool_calls", *sets(*on_the_fake))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "With speculation the answers are the same" in done.stdout
    assert "With and without speculation" in done.stdout


@pytest.mark.needs()
@pytest.mark.slow
def test_dsw_with_the_canary_as_its_model(on_the_fake, tmp_path):
    settings = ("model.source=canary", "topk_sweep={values: [16, 4096], confirm_restarts: 0}")
    assert len(ran_whole(tmp_path, "dsw", *sets(*on_the_fake[3:], *DSW, *settings))) == 11
    (run,) = every_run()
    assert max(record["target_tokens"] for record in run.records.of("needle")) == 8192
    assert "stand-in" in (tmp_path / "outputs/site/runs" / run.name / "index.html").read_text()


@pytest.mark.needs()
@pytest.mark.slow
def test_mi300x(on_the_fake, tmp_path):
    no_gpu = "patches.gpu=null"  # the fake vLLM has no source in which to look for the fixes
    passed = ran_whole(tmp_path, "mi300x", *sets(*on_the_fake, *MI300X, no_gpu))
    assert set(experiments.every()) - set(passed) == BY_NAME


@pytest.mark.needs()
@pytest.mark.slow
def test_mi300x_by_compose(on_the_fake, compose, tmp_path):
    fewer = ("tool_calls.bfcl_cases=0", "tool_calls.suites=two_turn", "load.streams=2")
    fewer += (
        "audit.enabled=false",
        "engine.ignore_preflight=true",
    )  # the image's source is not here
    passed = ran_whole(tmp_path, "mi300x", *sets(*on_the_fake, *MI300X, *compose, *fewer))
    assert set(experiments.every()) - set(passed) == BY_NAME | {"patches", "audit"}
    assert "KNOWN WRONG ANSWERS" in (tmp_path / "outputs/site/index.html").read_text()


@pytest.mark.needs()
@pytest.mark.slow
def test_cpu_full(on_the_fake, tmp_path):
    passed = ran_whole(tmp_path, "cpu-full", *sets(*on_the_fake, *SLOW_PREFILL, "tuning.rounds=1"))
    assert len(passed) == 14 and {"profiling", "tuning"} < set(passed)


@pytest.mark.needs()
@pytest.mark.slow
def test_endpoint(serve, tmp_path):
    passed = ran_whole(tmp_path, "endpoint", "--url", serve().url)
    assert passed == ["environment", "launch", "needle", "audit", "load", "report"]


@pytest.mark.parametrize("name", profile.names())
def test_a_profile_can_be_compared_with_a_change_of_itself(name):
    loaded = fitting.load(name)
    changed = profile.change(loaded, {"load.output_tokens_at": {4: 9}})
    assert profile.differences(loaded, changed) == {"load.output_tokens_at.4": (None, 9)}
