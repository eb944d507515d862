"""The three ways to have a server, and how little each of them loads."""

import json
import subprocess
import sys

import pytest
from helpers import lab_on

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.runs import Run
from dsv4lab.server import canary_fitting, continuing, external, launcher, provenance, stack

IMAGE = "stack.image=vllm/vllm-openai-rocm:v0.26.0@sha256:" + "0" * 64
STARTING = ("server.starting", "server.launch", "server.preflight", "tools.diagnosis")
OF_A_DEPLOYMENT = ("server.stack", "tools.deploy")
OF_THE_WEIGHTS = ("server.weights.hubs", "server.weights.canary", "server.weights.download")


def loaded_by(code):
    """The modules of the package that a new interpreter has after this code."""
    script = f"import sys, json, dsv4lab\n{code}\nprint(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name.removeprefix("dsv4lab.") for name in json.loads(done.stdout.splitlines()[-1])}


def test_opening_a_profile_that_has_asked_nothing_loads_only_the_doors():
    loaded = loaded_by("dsv4lab.open('mini'); dsv4lab.open('mini')")
    doors = {f"server.{name}" for name in ("continuing", "fitting", "launcher", "patching")}
    assert {name for name in loaded if name.startswith(("server.", "patches"))} == doors


def test_asking_someone_elses_server_loads_nothing_that_starts_one(serve):
    opening = f"dsv4lab.open('endpoint', settings='engine.url={serve().url}')"
    loaded = loaded_by(f"lab = {opening}; lab.ask('Hi'); lab.conclude('Asked.'); {opening}")
    assert "server.launcher.external" in loaded
    assert not loaded & {*STARTING, *OF_A_DEPLOYMENT, *OF_THE_WEIGHTS, "patches"}


def test_reading_a_stored_answer_loads_nothing_that_starts_a_server(lab_for, toy):
    lab = lab_for(stage="scratch")
    lab.ask("Hi")
    lab.release()
    loaded = loaded_by(f"dsv4lab.open({str(toy)!r}).ask('Hi')")
    assert "server.launcher.native" in loaded and len(lab.run.records.of("ask")) == 1
    assert not loaded & {*STARTING, *OF_A_DEPLOYMENT, *OF_THE_WEIGHTS}


def test_someone_elses_server_is_never_started(serve):
    with pytest.raises(BadInput, match="someone else's"):
        lab_on(serve()).server()


def test_a_containers_traces_land_in_a_folder_that_is_mounted(toy, compose):
    loaded = profile.load(toy, [*compose, IMAGE])
    ours = launcher.load_ours(loaded)
    inside = ours.traces_flag().removesuffix("/traces")
    outside = ours.traces_folder(server=None).parent.relative_to(stack.Project(loaded).folder)
    mount = f"source: ./{outside}\n      target: {inside}\n      read_only: false"
    assert mount in stack.make(loaded).files["compose.yaml"].decode()


def test_a_run_goes_on_until_someone_elses_server_is_restarted(serve, monkeypatch):
    monkeypatch.setattr(external, "FRESH_S", 0)
    monkeypatch.setattr(external, "IDLE_RATIO", 0)
    server = serve()
    server.started = 1000.0
    lab = lab_on(server, stage="scratch")
    assert continuing.continuable(lab.profile) == lab.run
    first = lab.ask("Hi")
    assert continuing.continuable(lab.profile) == lab.run
    assert (lab.backend.gave(first), lab.backend.changed([first])) == (True, None)
    server.started = 2000.0
    assert continuing.continuable(lab.profile) is None
    assert lab.backend.gave(first) is False and lab.backend.changed([first])
    assert (first["process"], lab.ask("Bye")["process"]) == ("1000.0", "2000.0")


@pytest.mark.parametrize(("started", "asks_again"), [(1000.0, False), (None, True)])
def test_a_concluded_stage_asks_again_unless_the_process_is_known(serve, started, asks_again):
    server = serve()
    server.started = started
    lab = lab_on(server, stage="scratch")
    lab.ask("Hi")
    assert not continuing.must_ask_again(lab.run, lab.stage)  # it has not concluded yet
    lab.conclude("Asked.")
    assert continuing.must_ask_again(lab.run, lab.stage) == asks_again


@pytest.mark.parametrize(
    ("name", "settings", "is_recast"),
    [
        ("endpoint", [], False),
        ("endpoint", ["name=mine", "model.served_name=any"], False),
        ("dsw", [], False),
        ("dsw", ["engine.kind=external"], True),
        ("dsw", ["engine.kind=external", "name=endpoint"], True),
        ("dsw", ["model.source=canary", "model.id=canary-tiny"], True),
    ],
)
def test_a_run_is_recast_by_its_settings_and_not_by_its_name(name, settings, is_recast):
    assert provenance.is_recast(Run.create(profile.load(name, settings))) == is_recast


def test_a_canary_with_no_drafter_is_spared_only_the_drafters_milestones():
    drafting = profile.load("mi300x")
    assert "engine.milestones" not in canary_fitting.canary_engine(drafting)
    milestones = [*drafting.engine.milestones, "My first draft is loaded"]
    changes = {"engine.flags.speculative-config": None, "engine.milestones": milestones}
    kept = canary_fitting.canary_engine(profile.change(drafting, changes))["engine.milestones"]
    assert set(milestones) - set(kept) == {"DSpark draft model loaded"}
