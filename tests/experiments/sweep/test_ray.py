"""The sweep on a real Ray cluster of two nodes, on loopback."""

import threading

import psutil
import pytest
from helpers import answered, spawned, wait_for

from dsv4lab import profile
from dsv4lab.experiments import sweep
from dsv4lab.experiments.points import on_ray
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import registry

GRID = (
    "topk_sweep={arms: {}, values: [16, 512], "
    "lengths: [512, 2K], depths: [0], repeats: 6, timing_lengths: []}"
)


@pytest.fixture
def two_nodes(monkeypatch):
    for name, value in on_ray.ALONE.items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    head = {"include_dashboard": False, "node_ip_address": "127.0.0.1", **small}
    nodes = Cluster(initialize_head=True, head_node_args=head)
    try:
        yield nodes, nodes.add_node(node_ip_address="127.0.0.1", **small)
    finally:
        nodes.shutdown()


def swept(*settings, before=lambda run: None):
    loaded = profile.load(
        "mini", ["model.id=mini-weak", "engine.env.OMP_NUM_THREADS=1", GRID, *settings]
    )
    lab = Lab(Run.create(loaded), loaded, "topk_sweep")
    before(lab.run)
    (series,) = sweep.measure(lab)
    lab.release()
    return lab.run, [(trial["value"], trial["key"], trial["outcome"]) for trial in series.trials]


@pytest.mark.engine
@pytest.mark.slow
def test_ray_gives_the_local_outcomes_also_when_a_node_is_killed(two_nodes):
    nodes, second = two_nodes
    local, outcomes = swept()
    assert {outcome for *_, outcome in outcomes} == {"pass", "wrong"}

    def kill_half_way(run):
        def both_are_under_way():
            values = [record["value"] for record in Run(run.path).records.of("needle")]
            return min(values.count("16"), values.count("512")) >= 1

        wait_for(both_are_under_way)
        raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
        for process in (raylet, *raylet.children()):
            process.kill()

    def disturb(run):
        threading.Thread(target=kill_half_way, args=(run,), daemon=True).start()

    killed, after_kill = swept(f"ray.address={nodes.address}", before=disturb)
    assert after_kill == outcomes and answered(killed) == answered(local)
    assert [f["diagnosis"]["kind"] for f in killed.records.of("failure")] == ["worker_lost"]
    assert len(list(killed.path.glob("logs/*.log"))) >= 2 and registry.known() == []
    assert not [p for p in spawned() if "DSV4LAB_SERVER" in p.environ()]


@pytest.mark.slow
def test_ray_on_this_machine_gives_each_point_its_own_port_and_tree(lab_for):
    grid = "topk_sweep={values: [13, 64], lengths: 1K, timing_lengths: 512, timing_repeats: 1}"
    lab = lab_for(
        grid, "ray={address: local, gpus_per_point: 0}", "engine.port=1", stage="topk_sweep"
    )
    (series,) = sweep.measure(lab)
    assert series.frontier() == {1024: "512"} and list(series.failures) == ["13"]
    assert [record["phase"] for record in series.timings] == ["sweep", "sweep", "again"]
    assert lab.results.reused == 0
    sweep.measure(lab)
    assert lab.results.reused > 0


def test_timings_from_unlike_nodes_are_not_ranked():
    def timed(value, hardware, seconds):
        record = {"value": value, "phase": "sweep", "target_tokens": 512, "prompt_tokens": 512}
        return record | {"hardware": hardware, "ttft_s": seconds, "time": 0}

    timings = [timed("1", "small", 9.0), timed("2", "small", 8.0), timed("3", "large", 1.0)]
    conclusion = sweep.conclude([Series("", "flag", ["1", "2", "3"], [], timings=timings)])
    assert "with flag 2" in conclusion.lines[0]
    (gap,) = conclusion.gaps()
    assert "timings with flag 3 at 512. They are from other hardware" in gap
