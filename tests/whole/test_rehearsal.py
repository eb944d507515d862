"""Real vLLM 0.20.1, with our patches, serves the canary on an emulated gfx942 on this CPU."""

import json
import os
import random
import subprocess
import sys

import pytest
from helpers import ROOT, sets, spawned

from dsv4lab.base import files
from dsv4lab.runs import every_run
from dsv4lab.runs.results import Results

ONE_NEEDLE = ("--only", "canary", *sets("canary.needles=1", "canary.low_topk=false"))


def rehearse(*arguments):
    argv = [ROOT / "scripts" / "rehearse.sh", *arguments, "--device", "cpu"]
    env = os.environ | {"WORKBENCH_PYTHON": sys.executable}
    return subprocess.run(argv, env=env, capture_output=True, text=True)


@pytest.mark.needs("canary")
@pytest.mark.engine
@pytest.mark.slow
def test_it_finds_a_needle_beyond_its_window(tmp_path):
    done = rehearse("dsw", *ONE_NEEDLE)
    assert done.returncode == 0, done.stdout + done.stderr
    (run,) = every_run()
    cold, cached, *probes = run.records.of("canary")
    assert [probe["outcome"] for probe in probes] == ["pass"] * 7
    reach = files.read_json(run.path / "reach.json")["patches"]
    assert reach["sparse_decode_fallback"]["outcome"] == "request"
    assert reach["window_rope"]["outcome"] == "start"
    assert cold["answer"] == cached["answer"] == cold["key"] and cached["cached_tokens"] == 256
    assert cold["prompt_tokens"] == 300 and run.read()["machine"]["vllm"] == "0.20.1"
    assert "prompts beyond 300 tokens" in done.stdout
    assert "Emulated: canary-tiny" in (tmp_path / "outputs/site/index.html").read_text()
    assert spawned() == []


@pytest.mark.needs("canary")
@pytest.mark.engine
@pytest.mark.slow
def test_a_planted_fault_that_leaves_the_needle_right_makes_the_canary_fail():
    done = rehearse("dsw", *ONE_NEEDLE, *sets("engine.env.REHEARSAL_FAULT=no_swiglu_clamp"))
    assert done.returncode == 1, done.stdout + done.stderr
    (run,) = every_run()
    wrong = [record for record in run.records.of("canary") if record["outcome"] != "pass"]
    assert [record["probe"] for record in wrong] == ["<routed clamp>"]
    lines = Results(run, "canary").read()["conclusion"]["lines"]
    said = " ".join(line["text"] for line in lines)
    assert "suspect a fused SiLU" in said


@pytest.mark.needs("locate")
@pytest.mark.engine
@pytest.mark.slow
def test_locate_names_a_planted_fault_and_no_other_operator(tmp_path):
    draw = random.Random(1).randrange
    request = {"prompt": [draw(10, 800) for _ in range(126)], "max_tokens": 3, "ignore_eos": True}
    files.write_json(tmp_path / "request.json", request)
    settings = sets("engine.env.REHEARSAL_FAULT=topk_off_by_one", "model.overrides.index_topk=16")
    done = rehearse("dsw", "--locate", "--replay", tmp_path / "request.json", "--json", *settings)
    assert done.returncode == 1, done.stdout + done.stderr
    findings = json.loads(done.stdout)["findings"]
    assert [(each["operator"], each["layer"], each["condition"]) for each in findings] == [
        ("indexer_topk", 2, "prefill"),
        ("indexer_topk", 2, "decode"),
    ]
    assert findings[0]["token"] == 7  # the first with two entries, which the fault makes one
    (record,) = every_run()[0].records.of("locate")
    observation = record["observation"]
    assert (observation["tokens"], observation["gaps"]) == (128, [])
    assert len({each["operator"] for each in observation["readings"]}) == 24
    assert spawned() == []


@pytest.mark.engine
@pytest.mark.slow
def test_a_fault_is_refused_on_a_release_where_it_would_never_run():
    fault = sets("engine.env.REHEARSAL_FAULT=decode_cache_halved")
    done = rehearse("dsw", "--vllm", "0.28.0", *fault)
    assert done.returncode == 2 and "vLLM 0.20.1 only" in done.stderr and every_run() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mini"], "no GPU profile"),
        (["dsw", "--python", "no-such-python"], "no such interpreter"),
        (["dsw", "--set", f"engine.python={sys.executable}"], "has no torch"),
        ([], "name a profile"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    done = rehearse(*arguments)
    assert done.returncode == 2 and message in done.stderr
