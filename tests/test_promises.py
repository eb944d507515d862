"""What was written against a release keeps working, and what it stored opens whole.

tests/stored holds 83a1bad's notebooks and profiles, and runs of its format. They are never edited.
"""

import json
import shutil
from html import unescape

import pytest
from helpers import ROOT, cli, cli_json, papermill, sets, spawned

from dsv4lab import profile, provenance
from dsv4lab.runs import Run, batches, every_run, find_run
from dsv4lab.views import site
from dsv4lab.views.exhibits import Exhibits

STORED = ROOT / "tests" / "stored"
RUNS = sorted(path.name for path in STORED.glob("format-*"))
MEASURING = ("needle", "tool_calls", "load", "topk_sweep", "negative_cases")
EVERY_STAGE = (
    "patches.enable=load_marker",
    "needle.compare_cached=true",
    "tool_calls={suites: two_turn, speculation_lengths: 512}",
    "tool_calls.speculation_toggle={engine.flags.speculative-config: {method: ngram}}",
    "load={streams: 2, output_tokens: 4, prefill_tokens: 256, isolation_tokens: 512}",
    "topk_sweep={values: 64, lengths: 1K, depths: 0, timing_lengths: 512, confirm_restarts: 0}",
    "negative_cases={long: {provoke: long_prompt, expect: prompt_too_long}}",
)


def stored(name, tmp_path):
    return Run(shutil.copytree(STORED / name, tmp_path / "outputs" / "runs" / "old"))


def test_the_released_notebooks_still_run(toy, tmp_path, monkeypatch):
    notebooks = shutil.copytree(STORED / "notebooks-83a1bad", tmp_path / "home" / "notebooks")
    monkeypatch.setenv("DSV4LAB_HOME", str(notebooks.parent))
    done = cli("run", toy, *sets(*EVERY_STAGE))
    assert done.returncode == 0, done.stdout
    (run,) = every_run()
    for notebook in sorted(notebooks.iterdir())[1:]:
        released, executed = (
            [cell["source"] for cell in json.loads(path.read_text())["cells"]]
            for path in (notebook, run.path / "notebooks" / notebook.name)
        )
        assert all(cell in executed for cell in released)
        assert run.read()["stages"][notebook.stem[3:]]["status"] == "passed"
    first = notebooks / "00_start_here"
    done = papermill(first, tmp_path / "out.ipynb", tmp_path, profile=toy, keep_server=False)
    assert done.returncode == 0, done.stderr
    assert "Found 4 of 4 keys" in (tmp_path / "out.ipynb").read_text() and spawned() == []


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_whole(name, tmp_path):
    run = stored(name, tmp_path)
    assert len(find_run("old").records.of()) == (run.path / "records.jsonl").read_text().count("\n")
    folder = site.build().parent / "runs" / "old"
    page = unescape((folder / "index.html").read_text())
    for stage in {path.name for path in (run.path / "stages").iterdir()} - {"report"}:
        index = Exhibits(run, stage).read()
        for said in (*index["conclusion"]["lines"], *(e["title"] for e in index["exhibits"])):
            assert said["text"] in page
        for entry in (entry for entry in index["exhibits"] if entry["kind"] != "text"):
            assert list((folder / stage).glob(f"{entry['file']}.*"))
    assert cli_json("compare", "old", "old")[1]["results"]
    assert cli("bundle", "old").returncode == 0


@pytest.mark.engine
def test_a_stored_run_resumes_without_one_request(tmp_path):
    run = stored("format-1-cpu", tmp_path)
    with run.editing() as head:
        here = provenance.machine(run.profile)
        head["machine"] |= {key: here[key] for key in ("hardware", "python")}  # as if made here
        reopened = [s for s in MEASURING if head["stages"].get(s, {}).get("status") == "passed"]
        for stage in reopened:
            head["stages"][stage]["status"] = "interrupted"
    records, logs = (run.path / "records.jsonl").read_bytes(), list(run.path.glob("logs/*"))
    done = cli("run", "--resume", "old")
    assert done.returncode == 0, done.stdout
    assert {run.read()["stages"][stage]["status"] for stage in reopened} == {"passed"}
    assert (run.path / "records.jsonl").read_bytes() == records
    assert list(run.path.glob("logs/*")) == logs and len(reopened) >= 3


@pytest.mark.parametrize("name", ["cpu", "cpu-full", "dsw", "endpoint", "mi300x", "mini"])
def test_a_run_of_a_released_profile_resumes_by_the_profiles_name(name):
    run = Run.create(profile.load(STORED / "params-83a1bad" / f"{name}.yaml"))
    with run.editing() as head:
        del head["profile"]["canary"], head["profile"]["releases"]
    assert [found.name for found in batches.to_resume([name], None, profile.load)] == [run.name]


def test_a_section_newer_than_a_run_does_not_keep_it_from_resuming(lab_for, toy):
    run = lab_for().run
    with run.editing() as head:
        del head["profile"]["canary"], head["profile"]["releases"]
    done = cli("run", toy, "--resume", "--only", "canary", "--force", *sets("canary.enabled=true"))
    assert done.returncode == 0 and "[canary] skipped" in done.stdout


def test_a_newer_format_is_refused(tmp_path):
    run = stored(RUNS[0], tmp_path)
    (run.path / "run.json").write_text(json.dumps(run.read() | {"format": 2}))
    done = cli("run", "--resume", "old")
    assert done.returncode == 2 and "Upgrade dsv4lab" in done.stderr
    assert "has format 2" in site.build().read_text()
