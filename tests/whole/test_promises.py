"""What was written against a release keeps working, and what it stored opens whole.

tests/stored holds each release's notebooks and profiles, and runs of its format. They are never
edited. format-1-patched is df79ab5's run of patched vLLM 0.28.0 on an emulated gfx942.
"""

import ast
import importlib
import itertools
import json
import shutil
from html import unescape

import pytest
from helpers import ROOT, cli, cli_json, papermill, sets, snapshot, spawned
from pydantic import TypeAdapter

import dsv4lab
from dsv4lab import pipeline, profile
from dsv4lab.base import files
from dsv4lab.experiments.load.records import Stream
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.report import site
from dsv4lab.runs import Run, every_run, find_run, records
from dsv4lab.runs.results import Results
from dsv4lab.server import pinning, surroundings

STORED = ROOT / "tests" / "stored"
NEWER_SECTIONS = ("canary", "releases", "audit", "accuracy", "profiling", "tuning", "gemms")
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
RELEASES = {"df79ab5": ("canary={enabled: true, size: tiny, needles: 2}",)}
# Off in the toy profile. Their notebooks are held to the names that they use.
LEFT_OFF = ("audit", "accuracy", "profiling", "tuning", "gemms")

RELEASED_NOTEBOOKS = sorted(STORED.glob("notebooks-*/*.ipynb"))


def stored(name, tmp_path):
    return Run(shutil.copytree(STORED / name, tmp_path / "outputs" / "runs" / "old"))


def with_former_defaults(head):
    """Make a new run.json as the releases wrote it. Their profiles set only other pass marks."""
    del head["defaults"]
    settings = head["profile"]
    settings["load"]["ignore_eos"] = True
    if settings["name"] not in ("dsw", "mi300x"):
        settings["needle"]["pass_mark"] = 0.0
    for section, key in itertools.product(
        ("accuracy", "tool_calls"), ("pass_mark", "bfcl_pass_mark")
    ):
        if key in settings[section]:
            settings[section][key] = settings[section][key] or 0.0


@pytest.mark.needs()
@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_released_notebooks_still_run(release, toy, tmp_path, monkeypatch):
    notebooks = shutil.copytree(STORED / f"notebooks-{release}", tmp_path / "home" / "notebooks")
    monkeypatch.setenv("DSV4LAB_HOME", str(notebooks.parent))
    slow_prefill = ("load.isolation_tokens=2000", "engine.env.FAKE_PREFILL_S=0.4")
    done = cli("run", toy, *sets(*EVERY_STAGE, *slow_prefill, *RELEASES[release]))
    assert done.returncode == 0, done.stdout
    (run,) = every_run()
    for notebook in sorted(notebooks.glob("[0-9]*"))[1:]:
        stage = notebook.stem.partition("_")[2]
        if stage in LEFT_OFF:
            continue
        released, executed = (
            [cell["source"] for cell in json.loads(path.read_text())["cells"]]
            for path in (notebook, run.path / "notebooks" / notebook.name)
        )
        assert all(cell in executed for cell in released)
        assert run.read()["stages"][stage]["status"] == "passed"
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
        index = Results(run, stage).read()
        for said in (*index["conclusion"]["lines"], *(e["title"] for e in index["exhibits"])):
            assert said["text"] in page
        for entry in (entry for entry in index["exhibits"] if entry["kind"] != "text"):
            assert list((folder / stage).glob(f"{entry['file']}.*"))
    assert cli_json("compare", "old", "old")[1]["results"]
    assert cli("bundle", "old").returncode == 0


@pytest.mark.needs("sweep", "tool_calls", "negative")
@pytest.mark.engine
@pytest.mark.slow
def test_a_stored_run_resumes_without_one_request(tmp_path, monkeypatch):
    run = stored("format-1-cpu", tmp_path)
    for name in surroundings.variables(run.profile):  # export what was exported then
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", ".")
    with run.editing() as head:
        here = pinning.machine(run.profile)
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


@pytest.mark.needs()
@pytest.mark.parametrize("name", ["cpu", "cpu-full", "dsw", "endpoint", "mi300x", "mini"])
def test_a_run_of_a_released_profile_resumes_by_the_profiles_name(name):
    run = Run.create(profile.load(STORED / "params-83a1bad" / f"{name}.yaml"))
    with run.editing() as head:
        with_former_defaults(head)
        for newer in NEWER_SECTIONS:
            del head["profile"][newer]
    assert [found.name for found in pipeline.to_resume([name], None)] == [run.name]


@pytest.mark.needs()
@pytest.mark.parametrize("name", ["cpu", "cpu-full", "dsw", "endpoint", "mi300x", "mini"])
def test_a_profile_of_df79ab5_still_loads_and_its_run_resumes_by_name(name):
    path = STORED / "params-df79ab5" / f"{name}.yaml"
    run = Run.create(profile.load(path))
    with run.editing() as head:
        with_former_defaults(head)
        del head["profile"]["canary"]["distances"]
    assert [found.name for found in pipeline.to_resume([str(path)], None)] == [run.name]


@pytest.mark.needs()
def test_a_section_newer_than_a_run_does_not_keep_it_from_resuming(lab_for, toy):
    run = lab_for().run
    with run.editing() as head:
        for newer in NEWER_SECTIONS:
            del head["profile"][newer]
    done = cli("run", toy, "--resume", "--only", "canary", "--force", *sets("canary.enabled=true"))
    assert done.returncode == 3 and "[canary] skipped" in done.stdout


@pytest.mark.needs("accuracy", "tool_calls")
def test_an_old_run_goes_on_under_todays_pass_mark_and_a_chosen_zero_stays(lab_for):
    run = lab_for("needle.pass_mark=0").run
    assert run.profile.needle.pass_mark == 0
    with run.editing() as head:
        with_former_defaults(head)
    assert Run(run.path).profile.needle.pass_mark == 1


def test_a_newer_format_is_refused(tmp_path):
    run = stored(RUNS[0], tmp_path)
    (run.path / "run.json").write_text(json.dumps(run.read() | {"format": 2}))
    done = cli("run", "--resume", "old")
    assert done.returncode == 2 and "Upgrade dsv4lab" in done.stderr
    assert "has format 2" in site.build().read_text()


@pytest.mark.needs()
def test_every_name_that_a_released_notebook_uses_is_there():
    promised = set()
    for path in RELEASED_NOTEBOOKS:
        cells = [c for c in json.loads(path.read_text())["cells"] if c["cell_type"] == "code"]
        nodes = list(ast.walk(ast.parse("\n".join("".join(cell["source"]) for cell in cells))))
        homes = {a.name: n.module for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names}
        for node in nodes:
            if isinstance(node, ast.Attribute) and (name := ast.unparse(node.value)) in homes:
                promised.add((f"{homes[name]}.{name}", node.attr))
    assert ("dsv4lab.experiments.sweep", "measure") in promised
    for module, name in promised:
        assert hasattr(importlib.import_module(module), name), (module, name)


def released_program(toy):
    """Asks one of everything as the released notebooks do, and gives each kind's ids."""
    from dsv4lab.experiments import load, needle, negative, prefill, sweep, tool_calls

    def lab_of(stage):
        settings = [*EVERY_STAGE[1:], "engine.env={}", "topk_sweep.timing_repeats=1"]
        settings += ["load.prefill_repeats=1", "load.ignore_eos=true"]  # the default then
        return dsv4lab.open(toy, stage=stage, settings=settings)

    needle.measure(lab_of("needle"))
    tool_calls.measure(lab_of("tool_calls"))
    lab = lab_of("load")
    load.measure(lab)
    prefill.by_state(lab)
    prefill.isolation(lab)
    negative.run(lab_of("negative_cases"))
    lab = lab_of("topk_sweep")
    sweep.measure(lab)
    lab.release()
    kinds = ("needle", "tool_call", "tools_seen", "load", "prefill_pair", "isolation", "prefill")
    return lab.run, {
        kind: files.digest(sorted(record["id"] for record in lab.run.records.of(kind)))
        for kind in (*kinds, "long_prompt", "case", "count")
    }


@pytest.mark.needs("sweep", "tool_calls", "negative")
def test_a_released_program_gets_the_record_ids_that_it_got_then(toy):

    from dsv4lab.experiments.tool_calls.records import ToolCall

    run, ids = released_program(toy)
    assert ids == {
        "needle": "5c5016552d334bdd",
        "tool_call": "118464439e678996",
        "tools_seen": "238af09020e4ac97",
        "load": "a5e8894b00debf14",
        "prefill_pair": "01107a704a6a4271",
        "isolation": "1d3099dc8a94c2f8",
        "prefill": "20444da3881a54d0",
        "long_prompt": "6e617492785c419d",
        "case": "b058e30984933e2b",
        "count": "cba5f63449f9a71a",
    }
    typed = {"needle": NeedleRecord, "tool_call": ToolCall}
    typed |= {"stream": Stream, "case": records.Failure, "failure": records.Failure}
    typed |= dict.fromkeys(("prefill", "prefill_pair", "isolation", "warmup"), records.Timing)
    for record in run.records.of():
        TypeAdapter(typed.get(record["kind"], records.Request)).validate_python(record, strict=True)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("format-1-cpu", ["needles 2/2", "tool calls", "warm-up", "Provoked on purpose", "tok/s"]),
        ("format-1", ["weak: Use index_topk"]),
    ],
)
def test_a_stored_runs_card_is_migrated_in_memory(name, shown, tmp_path):
    run = stored(name, tmp_path)
    card = site.build().read_text().partition("Published studies")[0]
    assert [text for text in shown if text not in card] == []
    assert snapshot(run.path) == snapshot(STORED / name)


def test_a_stored_runs_patches_reach_its_bundle(tmp_path):
    stored("format-1-cpu", tmp_path)
    assert cli("bundle", "old", "--out", tmp_path / "made").returncode == 0
    assert "overlay loaded" in next((tmp_path / "made" / "patches").iterdir()).read_text()
