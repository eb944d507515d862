"""A sweep's points, each one value under one start of the server: in turn, or as Ray tasks.

From a Ray task the records stream back to the run, so nodes share no disk.
"""

import contextlib
import functools
import os
import queue
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dsv4lab import profile, workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import needle, prefill
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.sweep.stage import RaySettings, SweepSettings
from dsv4lab.lab import Lab, Observer
from dsv4lab.runs import Run, RunInfo
from dsv4lab.runs.records import Failure, Timing
from dsv4lab.server import engines, lifecycle, patching, provenance, registry, surroundings, weights
from dsv4lab.server.launch import ServerFailed
from dsv4lab.tools import diagnosis

# What Ray starts for this machine alone listens on loopback, and reports to nobody.
ALONE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
QUIET: Json = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
MAX_LOG_BYTES = 8 << 20


@dataclass
class Point:
    """What to ask at one value, and once it is measured, the results."""

    arm: str
    value: str
    phase: str = "sweep"
    cells: list[list[needle.Trial]] = field(default_factory=list)
    timing_lengths: list[int] = field(default_factory=list)
    stop_at_miss: bool = False
    trials: list[NeedleRecord] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    failure: Failure | None = None


Work = list[tuple[Lab, Point]]
Executor = Callable[[Work, Observer], Iterator[Point]]  # gives each point back as it is measured


def measure(lab: Lab, point: Point, observe: Observer) -> Point:
    """Measure one point. A server that fails to start, or keeps dying, is a result too."""
    labels, settings = {"arm": point.arm, "value": point.value}, SweepSettings.of(lab.profile)
    lab = lab.target(labels, fresh=point.phase != "sweep", observe=observe)
    done = replace(point, trials=[], timings=[])
    timed = prefill.behind if settings.timing == "isolation" else prefill.cold
    try:
        for cell in point.cells:
            for trial in cell:
                done.trials.append(needle.ask(lab, trial))
                if point.stop_at_miss and done.trials[-1]["outcome"] != "pass":
                    break
        for length in point.timing_lengths:
            warm_up = functools.partial(prefill.warm_up, lab, length)
            for repeat in range(settings.timing_repeats):
                question = {"target_tokens": length, "phase": point.phase, "repeat": repeat}
                done.timings.append(timed(lab, question, warm_up))
    except ServerFailed as error:
        done.failure = lifecycle.capture(error)
    return done


class RayTask(NamedTuple):
    """All that a node needs to know. It holds no key: a node uses those in its own environment."""

    info: RunInfo
    settings: Json
    point: Point
    known: list[Json]
    code: str


def _on_node(task: RayTask, folder: Path, send: queue.SimpleQueue[tuple[str, Any]]) -> Point:
    if task.code != workspace.code_digest():
        raise BadInput("A node has another version of dsv4lab. Install the same one everywhere.")
    of_the_head = ("machine", "surroundings", "runner", "kernel")
    info = {k: v for k, v in task.info.items() if k not in of_the_head}
    files.write_json(folder / "run.json", info)
    if task.known:
        Run(folder).records.add(*task.known)
    run = Run(folder, listener=lambda records: send.put(("records", records)))
    own = {"model.run_dir": str(folder / "tree"), "engine.port": None}
    settings = profile.change(profile.from_json(task.settings, "the sweep"), own)
    engines.ensure(settings.engine)
    weights.fetch(settings.model)
    if patching.plan(settings):
        patching.build(settings)
    here, there = provenance.machine(settings) or {}, task.info.get("machine") or {}
    there = there | provenance.other_engine(run, settings)  # an arm may have its own
    if unlike := [name for name in there if name != "hardware" and there[name] != here.get(name)]:
        raise BadInput(f"A node's engine differs from this run's in: {', '.join(unlike)}.")
    pinned = task.info.get("surroundings", {})
    for name, digest in surroundings.of_the_source(settings, run.profile).items():
        if pinned.get(name, digest) != digest:
            raise BadInput(f"A node's engine differs from this run's in {name}.")
    lab = Lab(run, settings, "topk_sweep")
    with registry.stopped_on_exit(run.key):
        try:
            return measure(lab, task.point, lambda *seen: send.put(("seen", seen)))
        finally:
            lab.release()
            for log in folder.glob("logs/*.log"):
                send.put(("log", (log.name, log.read_bytes()[-MAX_LOG_BYTES:])))


def _task(task: RayTask) -> Iterator[tuple[str, Any]]:
    messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="dsv4lab-") as folder, ThreadPoolExecutor(1) as pool:
        working = pool.submit(_on_node, task, Path(folder), messages)
        working.add_done_callback(lambda _: messages.put(("end", None)))
        while (message := messages.get())[0] != "end":
            yield message
        try:
            yield "done", working.result()
        except (BadInput, Failed) as error:
            yield "refused", error


def _resources(ray: Any, lab: Lab) -> Json:
    settings, engine = RaySettings.of(lab.profile), lab.profile.engine
    gpus, cpus = settings.gpus_per_point, settings.cpus_per_point
    if gpus is None:
        on_a_cpu = engine.install or engine.flags.get("device") == "cpu"
        gpus = 0 if on_a_cpu else engines.gpus_wanted(engine)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(node.get("GPU", 0) >= gpus and node.get("CPU", 0) >= cpus for node in nodes):
        raise Failed(f"No live Ray node has the {gpus} GPUs and {cpus} CPUs that a point needs.")
    return {"num_gpus": gpus, "num_cpus": cpus}


def _submit(ray: Any, lab: Lab, point: Point) -> Any:
    """Start a task, with every record that the point has so far, so that it repeats none."""
    mine, shared = {"arm": point.arm, "value": point.value}.items(), ("count", "failure")
    known = [r for r in lab.run.records.of() if r["kind"] in shared or mine <= r.items()]
    settings = lab.profile.model_dump(mode="json")
    task = RayTask(lab.run.read(), settings, point, known, workspace.code_digest())
    return ray.remote(max_retries=0, **_resources(ray, lab))(_task).remote(task)


def _execute(ray: Any, work: Work, observe: Observer) -> Iterator[Point]:
    running = {_submit(ray, lab, point): (lab, point, 0) for lab, point in work}
    while running:
        ready, _ = ray.wait(list(running), timeout=30)
        if not ready:
            _resources(ray, work[0][0])  # raises once no node is left to wait for
            continue
        lab, point, losses = running[ready[0]]
        try:
            kind, body = ray.get(next(ready[0]))
        except (ray.exceptions.RayError, StopIteration) as error:
            del running[ready[0]]
            print(f"The worker of {point.value} was lost. Its finished requests are stored.")
            evidence = [type(error).__name__, *str(error).strip().splitlines()[-3:]]
            found = diagnosis.Diagnosis.of("worker_lost", evidence=evidence)
            failure = lab.backend.record_failure(ServerFailed("A Ray worker was lost.", found))
            if losses < lab.profile.engine.max_restarts:
                running[_submit(ray, lab, point)] = (lab, point, losses + 1)
            else:
                yield replace(point, failure=failure)
            continue
        if kind == "records":
            lab.run.records.add(*body)
        elif kind == "seen":
            lab.target(observe=observe).observe(*body)  # the lab counts what was reused
        elif kind == "log":
            files.write(lab.run.path / "logs" / Path(body[0]).name, body[1])
        elif kind == "refused":
            raise body
        else:
            del running[ready[0]]
            yield body


@contextlib.contextmanager
def executor(lab: Lab) -> Iterator[Executor]:
    """A function that measures points: on Ray if the profile has its address, or else in turn."""
    if not (address := RaySettings.of(lab.profile).address):
        yield lambda work, observe: (measure(*each, observe) for each in work)
        return
    os.environ.update(ALONE if address == "local" else workspace.NO_TELEMETRY)
    try:
        import ray
    except ImportError:
        command = "DSV4LAB_SYNC='--no-dev --extra ray' scripts/run.sh ..."
        raise BadInput(f"Ray is not installed. Run: {command}") from None
    provenance.pin(lab.run)
    surroundings.pin(lab.run, lab.profile)
    lab.release()  # the launch stage's server would hold a GPU that Ray counts as free
    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            try:
                ray.init(address, **QUIET)
            except (ConnectionError, ValueError) as error:
                raise Failed(f"Cannot reach Ray at {address}: {error}") from None
            cleanup.callback(ray.shutdown)
        yield functools.partial(_execute, ray)
