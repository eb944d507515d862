"""A server's life, with an engine that fails on demand."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import cli, cli_json, spare_port, spawned, wait_for

from dsv4lab import profile
from dsv4lab.base import files, processes
from dsv4lab.errors import Failed, Stopped
from dsv4lab.experiments import launch, needle
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import engines, registry
from dsv4lab.server.failures import ServerFailed


def test_a_matching_server_is_reused_and_another_replaces_it(lab_for):
    lab = lab_for()
    first = lab.server()
    assert lab.server().mark == first.mark
    second = lab.at("model.overrides.index_topk=64").server()
    assert second.mark != first.mark and not first.alive
    lab.release()
    assert spawned() == []


def test_an_early_exit_is_reported_without_waiting_for_the_timeout(lab_for):
    lab = lab_for("engine.env.FAKE_FAULT=exit", "engine.start_timeout_s=24h")
    with pytest.raises(ServerFailed, match="exited with status 1") as raised:
        lab.server()
    assert raised.value.diagnosis.figures["estimated_max_model_len"] == 1200
    assert [f["diagnosis"]["kind"] for f in lab.run.records.of("failure")] == ["kv_budget"]


def test_a_server_that_never_gets_ready_is_stopped(lab_for):
    with pytest.raises(ServerFailed, match="not ready within 1 s"):
        lab_for("engine.env.FAKE_FAULT=never_ready", "engine.start_timeout_s=1").server()
    assert spawned() == []


def test_stopping_forces_the_whole_tree_and_nothing_else(lab_for):
    lab = lab_for("engine.env.FAKE_FAULT=stubborn")
    lab.server()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        assert len(spawned()) == 3
        lab.release()
        assert [process.pid for process in spawned()] == [bystander.pid]
        bystander.kill()


def test_a_worker_whose_parent_was_killed_is_cleared_by_the_next_command(lab_for):
    leader = lab_for().server().leader.process()
    leader.kill()
    leader.wait()
    assert len(spawned()) == 1
    assert cli("server", "status").stdout == "No server is running.\n"
    assert spawned() == []


def test_a_reused_pid_is_never_signalled(lab_for):
    server = lab_for().server()
    processes.end(server.mark, server.leader, 1)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        server.leader = type(server.leader)(stranger.pid, psutil.boot_time())
        server.save()
        assert registry.running() == []
        assert stranger.poll() is None
        stranger.kill()


def test_a_strangers_server_on_the_port_is_not_taken_for_ours(lab_for, serve):
    stranger = serve()
    with pytest.raises(Failed, match=str(stranger.server_port)):
        lab_for(f"engine.port={stranger.server_port}").server()
    assert stranger.requests == []


def test_a_launch_gets_a_port_that_the_system_gives_to_no_other_program(lab_for):
    assert 1024 <= lab_for().server().port < 32768


def test_a_launch_leaves_a_port_that_is_taken_or_that_a_starting_server_will_bind(
    lab_for, serve, monkeypatch
):
    starting = lab_for().server()
    starting.port, free = spare_port(), spare_port()
    starting.save()
    drawn = [serve().server_port, starting.port, free]
    monkeypatch.setattr("random.SystemRandom.sample", lambda *_: drawn)
    assert lab_for().server().port == free


def test_one_run_never_stops_another_runs_server(lab_for):
    port = spare_port()
    first, second = lab_for(f"engine.port={port}"), lab_for(f"engine.port={port}")
    server = first.server()
    with pytest.raises(Failed, match=f"in use by the run {first.run.name}"):
        second.at("model.overrides.index_topk=64").server()
    assert second.server().mark == server.mark
    second.release()
    assert server.alive


@pytest.mark.parametrize(("fault", "outcome"), [("die", "error"), ("hang", "timeout")])
def test_a_lost_engine_is_recorded_and_restarted(lab_for, tmp_path, fault, outcome):
    lab = lab_for("requests.timeout_s=2", "engine.health_timeout_s=2")
    (tmp_path / "trigger").write_text(fault)
    trials = needle.asking.ask_planned(lab)
    assert [(t["outcome"], t["attempt"]) for t in trials] == [("pass", 2)] + [("pass", 1)] * 3
    assert lab.run.records.of("needle")[0]["outcome"] == outcome
    assert (len(lab.run.records.of("failure")), len(lab.run.records.of("launch"))) == (1, 2)


def test_restarts_are_bounded(lab_for):
    lab = lab_for("engine.env.FAKE_FAULT=dies_on_needles", "engine.max_restarts=1")
    with pytest.raises(ServerFailed, match="has exited"):
        needle.asking.ask_planned(lab)
    assert len(lab.run.records.of("launch")) == 2
    assert spawned() == []


@pytest.mark.parametrize(
    ("answers", "detail"),
    [
        (["Paris", "Lyon"], "wrong"),
        (["Paris", "Paris", "It is Paris", "Paris"], "unstable"),
        (["Paris", "Paris " + "!" * 30], "wrong"),
    ],
)
def test_a_failed_gate_stops_those_after_it(lab_for, serve, answers, detail):
    replies = iter(answers[1:])
    lab = lab_for("engine.kind=external", f"engine.url={serve(answer=lambda _: next(replies)).url}")
    rows = launch.gating.ask_server(lab)
    assert [row["status"] for row in rows] == ["passed", "failed", "not reached"]
    assert detail in rows[1]["detail"] and not launch.conclude(rows).passed


def test_the_server_commands(toy, tmp_path, lab_for):
    status, up = cli_json("server", "up", toy)
    assert (status, cli_json("server", "up", toy)[1]["url"]) == (0, up["url"])
    assert cli_json("server", "status")[1]["servers"][0]["state"] == "healthy"
    registry.running()[0].leader.process().suspend()
    assert cli("server", "status", "--timeout", 1).returncode == 1
    assert "startup complete" in cli("server", "logs", "toy").stdout
    assert "Stopped" in cli("server", "down", toy).stdout
    assert spawned() == []


def test_runs_of_one_name_in_two_folders_keep_their_own_servers(lab_for, tmp_path):
    first = lab_for()
    twin = Run(shutil.copytree(first.run.path, tmp_path / "elsewhere" / first.run.name))
    second = Lab(twin, first.profile).at("engine.flags.max-num-seqs=2")
    servers = first.server(), second.server()
    second.release()
    assert [server.alive for server in servers] == [True, False]


def test_only_a_stop_on_purpose_is_marked_as_one(lab_for):
    stopped = lab_for().server()
    assert stopped.listed and not stopped.was_stopped
    assert "Stopped" in cli("server", "down").stdout
    assert stopped.was_stopped and not stopped.listed
    crashed = lab_for().server()
    crashed.leader.process().kill()
    wait_for(lambda: not crashed.alive)
    assert crashed.listed and registry.running() == []
    assert not crashed.was_stopped and not crashed.listed


def test_a_stop_during_the_launch_is_no_failure_of_the_engine(lab_for):
    def stop_it():
        wait_for(lambda: any(server.alive for server in registry.known()))
        return cli("server", "down").stdout

    lab = lab_for("engine.env.FAKE_FAULT=never_ready", "engine.start_timeout_s=120")
    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(stop_it)
        with pytest.raises(Stopped, match="stopped before it was ready"):
            lab.server()
    assert "Stopped" in stopping.result()
    assert lab.run.records.of("failure") == [] and spawned() == []


def test_a_server_is_titled_by_its_weights_and_an_older_entry_by_its_served_name(lab_for):
    server = lab_for("model.id=toy-weak", "model.served_name=toy").server()
    assert registry.known()[0].title == "toy-weak"
    entry = server.folder.with_suffix(".json")
    assert files.read_json(entry)["fingerprint"] == server.digest  # as other releases read it
    files.write_json(entry, {k: v for k, v in files.read_json(entry).items() if k != "title"})
    assert [(found.title, found.alive) for found in registry.known()] == [("toy", True)]


@pytest.mark.parametrize(
    ("settings", "python", "words"),
    [
        ([], "py", "py -m vllm.entrypoints.openai.api_server --model /m --served-model-name n"),
        (
            ["engine.entry=serve"],
            "py",
            "py -m vllm.entrypoints.cli.main serve /m --served-model-name n",
        ),
        (["engine.kind=transformers"], "py", "py -m transformers.cli.transformers serve /m"),
        ([], None, "/m --served-model-name n"),
    ],
)
def test_each_engines_command_line(toy, settings, python, words):
    loaded = profile.load(toy, ["model.served_name=n", *settings])
    rest = "--host h --port 1 --max-model-len 8192"
    assert engines.argv(loaded, python, "/m", "h", 1) == f"{words} {rest}".split()
