"""Runs that are killed at random moments, and resumed."""

import contextlib
import resource
import shutil
import subprocess
import time
from random import Random

import psutil
import pytest
from helpers import BIN, answered, cli, papermill, sets, spawned, wait_for

from dsv4lab import profile
from dsv4lab.base import processes
from dsv4lab.errors import Failed
from dsv4lab.experiments import needle
from dsv4lab.lab import Lab
from dsv4lab.runs import Run, every_run
from dsv4lab.server import registry

ROLES = ("runner", "kernel", "api", "engine")
TOY = (
    "engine.env.FAKE_DELAY_S=0.1",
    "needle.repeats=8",
    "topk_sweep={values: [64, 128], lengths: [1K], depths: [0], repeats: 24}",
)


def undisturbed(loaded):
    """The trials of a run that nothing happens to, made in this process to save its kernels."""
    from dsv4lab.experiments import sweep

    lab = Lab(Run.create(loaded), loaded, "needle")
    needle.asking.ask_planned(lab)
    if loaded.topk_sweep.values:
        lab = Lab(lab.run, loaded, "topk_sweep")
        sweep.measure(lab)
    lab.release()
    trials = answered(lab.run)
    shutil.rmtree(lab.run.path)
    return trials


def victim(role, runner):
    if role == "runner":
        return runner
    with contextlib.suppress(psutil.Error):
        if role == "kernel":
            templates = [
                p for p in runner.children() if "dsv4lab.pipeline.jupyter" in str(p.cmdline())
            ]
            return next((kernel for p in templates for kernel in p.children()), None)
        for server in registry.known():
            api = server.leader and server.leader.process()
            others = [p for p in processes.members(server.mark, server.leader) if p != api]
            return (
                api
                if role == "api"
                else max(others, key=lambda p: p.memory_info().rss, default=None)
            )
    return None


def run_with_kills(arguments, roles, rng):
    """Each kill comes a random while after the runner starts, or after it next stores a trial."""
    argv = [BIN / "dsv4lab", "run", *map(str, arguments)]
    runner = psutil.Popen(argv, stdout=subprocess.DEVNULL)
    run = wait_for(every_run)[0]
    for role in roles:
        stored, soon = len(run.records.of("needle")), rng.random() < 0.3
        wanted, killed = stored + rng.randrange(1, 12) * (not soon), False
        while not killed:
            if runner.poll() is not None:
                assert runner.returncode != 0, "the run ended before its last kill"
                runner = psutil.Popen(
                    [BIN / "dsv4lab", "run", "--resume"], stdout=subprocess.DEVNULL
                )
            time.sleep(rng.uniform(0, 2 if soon else 0.15))
            if len(run.records.of("needle")) >= wanted and (process := victim(role, runner)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
                    killed = True
    runner.wait()
    done = cli("run", "--resume")
    assert done.returncode == 0, done.stdout
    assert every_run() == [run]
    wait_for(lambda: spawned() == [], 10)
    return answered(run)


@pytest.mark.needs("sweep")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_eight_kills_lose_and_double_nothing(toy, seed):
    rng, settings = Random(seed), TOY
    expected = undisturbed(profile.load(toy, [*settings, "engine.env.FAKE_DELAY_S=0"]))
    arguments = [toy, "--only", "needle,topk_sweep", *sets(*settings, "engine.max_restarts=9")]
    assert run_with_kills(arguments, rng.sample(ROLES * 2, 8), rng) == expected


@pytest.mark.engine
@pytest.mark.parametrize(
    ("name", "grid", "roles"),
    [
        ("mini", "needle={lengths: [512], repeats: 12}", ["runner", "api", "kernel"]),
        ("cpu", "needle={lengths: [128], repeats: 5, compare_cached: false}", ["engine"]),
    ],
    ids=["mini", "cpu"],
)
@pytest.mark.slow
def test_kills_of_the_real_engines(name, grid, roles):
    trials = run_with_kills([name, "--only", "needle", *sets(grid)], roles, Random(0))
    planned = profile.load(name, [grid]).needle
    assert len(trials) == len({trial[:6] for trial in trials}) == planned.trials


@pytest.mark.slow
def test_wiped_weights_and_a_torn_record_do_not_stop_a_resume(toy, tmp_path):
    miniature = (
        "model={source: miniature, id: mini-sound, overrides: {index_topk: 512}}",
        f"model.dir={tmp_path / 'w'}",
        f"model.run_dir={tmp_path / 'r'}",
    )
    assert (
        cli("run", toy, "--only", "download,runtime_tree,needle", *sets(*miniature)).returncode == 0
    )
    (run,) = every_run()
    whole, lines = answered(run), (run.path / "records.jsonl").read_bytes()
    (run.path / "records.jsonl").write_bytes(lines[:-40])
    run.update_stage("needle", status="interrupted")
    for folder in "wr":
        shutil.rmtree(tmp_path / folder)
    assert cli("run", f"--resume={run.name}").returncode == 0
    assert answered(Run(run.path)) == whole and len(Run(run.path).records.of("needle")) == 4
    assert (tmp_path / "r" / "backbone.safetensors").exists()


def test_a_request_that_ends_on_a_full_disk_is_not_lost(lab_for):
    lab = lab_for()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    needle.ask(lab, needle.Trial(512, 0))
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((lab.run.path / "records.jsonl").stat().st_size + 99, limits[1])
    )
    try:
        with pytest.raises(Failed, match="This one waits in"):
            needle.ask(lab, needle.Trial(512, 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    lab.run.records.recover_spilled()
    assert len(answered(Run(lab.run.path))) == 2


@pytest.mark.slow
def test_a_resume_mixes_in_no_other_settings_machine_or_weights(toy, tmp_path, lab_for):
    run = lab_for().run
    Lab(run, run.profile).backend.endpoint()
    refused = [cli("run", toy, "--resume", *sets("needle.seed=2"))]
    with run.editing() as head:
        then, head["machine"]["vllm"] = head["machine"]["vllm"], "0.1.0"
    refused.append(cli("run", "--resume", run.name))
    with run.editing() as head:
        head["machine"]["vllm"] = then
    shard = min((tmp_path / "weights").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"x")
    refused.append(cli("run", "--resume", run.name, "--only", "needle"))
    for done, message in zip(
        refused, ("needle.seed was 1", "vllm was 0.1.0", "have changed"), strict=True
    ):
        assert done.returncode == 2 and message in done.stdout + done.stderr
    assert run.records.of("needle") == []


@pytest.mark.slow
def test_two_batches_and_a_notebook_side_by_side(toy, tmp_path):
    slow = ("engine.env.FAKE_DELAY_S=0.1", "needle.repeats=15")
    argv = [BIN / "dsv4lab", "run", toy, "--only", "needle", *sets(*slow)]
    batches = [subprocess.Popen(argv, stdout=subprocess.DEVNULL) for _ in range(2)]
    wait_for(lambda: sum(bool(run.records.of("needle")) for run in every_run()) == 2)
    busy = cli("run", "--resume", every_run()[-1].name)
    assert busy.returncode == 2 and "in progress" in busy.stderr
    done = papermill("06_needle", tmp_path / "o.ipynb", tmp_path, profile=toy, keep_server=False)
    assert [done.returncode, *(batch.wait() for batch in batches)] == [0, 0, 0]
    assert sorted(len(answered(run)) for run in every_run()) == [4, 60, 60]
    assert not any(run.records.of("failure") for run in every_run()) and spawned() == []
