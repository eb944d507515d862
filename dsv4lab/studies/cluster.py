"""A sweep's points as Ray tasks. Records stream back to the run, so nodes share no disk."""

from __future__ import annotations

import contextlib
import os
import queue
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsv4lab import files, profile, provenance, workspace
from dsv4lab.errors import BadInput, Failed
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.prepare import download
from dsv4lab.runs import Run
from dsv4lab.serving import engines, patching, tether
from dsv4lab.serving.diagnosis import Diagnosis
from dsv4lab.studies.visits import Executor, Observer, Visit, Visited, visit

# What Ray starts for this machine alone listens on loopback, and reports to nobody.
ALONE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
MAX_LOG_BYTES = 8 << 20


@dataclass(frozen=True)
class Order:
    """All that a node needs to know. It holds no key: a node uses those in its own environment."""

    head: Json
    settings: Json
    plan: Visit
    known: list[Json]
    code: str


def _on_node(order: Order, folder: Path, send: queue.SimpleQueue[tuple[str, Any]]) -> Visited:
    if order.code != workspace.code_digest():
        raise BadInput("A node has another version of dsv4lab. Install the same one everywhere.")
    files.write_json(
        folder / "run.json",
        {k: v for k, v in order.head.items() if k not in ("machine", "runner", "kernel")},
    )
    run = Run(folder)
    if order.known:
        run.records.add(*order.known)
    own = {"model.run_dir": str(folder / "tree"), "engine.port": None}
    settings = profile.change(profile.from_json(order.settings, "the sweep"), own)
    engines.ensure(settings.engine)
    download.fetch(settings.model)
    if patching.plan(settings):
        patching.build(settings)
    here, there = provenance.machine(settings) or {}, order.head.get("machine") or {}
    if unlike := [name for name in there if name != "hardware" and there[name] != here.get(name)]:
        raise BadInput(f"A node's engine differs from this run's in: {', '.join(unlike)}.")
    run.records.listener = lambda records: send.put(("records", records))
    lab = Lab(run, settings, "topk_sweep", verbose=False)
    with tether.tethered(run.key):
        try:
            return visit(
                lab, order.plan, lambda record, reused: send.put(("seen", (record, reused)))
            )
        finally:
            lab.release()
            for log in folder.glob("logs/*.log"):
                send.put(("log", (log.name, log.read_bytes()[-MAX_LOG_BYTES:])))


def _task(order: Order) -> Iterator[tuple[str, Any]]:
    messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    with (
        tempfile.TemporaryDirectory(prefix="dsv4lab-point-") as folder,
        ThreadPoolExecutor(1) as pool,
    ):
        working = pool.submit(_on_node, order, Path(folder), messages)
        working.add_done_callback(lambda _: messages.put(("end", None)))
        while (message := messages.get())[0] != "end":
            yield message
        try:
            yield "visited", working.result()
        except (BadInput, Failed) as error:
            yield "refused", error


def _resources(ray: Any, lab: Lab) -> Json:
    settings, engine = lab.profile.ray, lab.profile.engine
    gpus = settings.gpus_per_point
    if gpus is None:
        gpus = (
            0
            if engine.install or engine.flags.get("device") == "cpu"
            else engines.gpus_wanted(engine)
        )
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(
        n.get("GPU", 0) >= gpus and n.get("CPU", 0) >= settings.cpus_per_point for n in nodes
    ):
        raise Failed(
            f"No live Ray node has the {gpus} GPUs and {settings.cpus_per_point} CPUs that a "
            "point needs."
        )
    return {"num_gpus": gpus, "num_cpus": settings.cpus_per_point}


def _submit(ray: Any, lab: Lab, plan: Visit) -> Any:
    """With every record that the point has so far, so that it repeats none."""
    mine = (plan.arm, plan.value)
    known = [
        r
        for r in lab.run.records.of()
        if r["kind"] in ("count", "failure") or (r.get("arm"), r.get("value")) == mine
    ]
    order = Order(
        lab.run.read(), lab.profile.model_dump(mode="json"), plan, known, workspace.code_digest()
    )
    return ray.remote(max_retries=0, **_resources(ray, lab))(_task).remote(order)


def _execute(
    ray: Any, work: list[tuple[Lab, Visit]], observe: Observer
) -> Iterator[tuple[Visit, Visited]]:
    running = {_submit(ray, lab, plan): (lab, plan, 0) for lab, plan in work}
    while running:
        ready, _ = ray.wait(list(running), timeout=30)
        if not ready:
            _resources(ray, work[0][0])  # raises once no node is left to wait for
            continue
        lab, plan, losses = running[ready[0]]
        try:
            kind, body = ray.get(next(ready[0]))
        except (ray.exceptions.RayError, StopIteration) as error:
            del running[ready[0]]
            failure = _lost(lab, plan, error)
            if losses < lab.profile.engine.max_restarts:
                running[_submit(ray, lab, plan)] = (lab, plan, losses + 1)
            else:
                yield plan, Visited(failure=failure)
            continue
        if kind == "records":
            lab.run.records.add(*body)
        elif kind == "seen":
            observe(*body)
        elif kind == "log":
            files.write(lab.run.path / "logs" / Path(body[0]).name, body[1])
        elif kind == "refused":
            raise body
        else:
            del running[ready[0]]
            yield plan, body


def _lost(lab: Lab, plan: Visit, error: BaseException) -> Json:
    said = str(error).strip().splitlines()[-3:]
    found = Diagnosis("worker_lost", {}, [type(error).__name__, *said], "Look at that node.")
    print(f"The worker of {plan.value} was lost. Its finished requests are stored.")
    return lab.run.records.add(
        {"kind": "failure", "stage": lab.stage, "planned": False, "settings": lab.differences()}
        | {"what": "A Ray worker was lost.", "diagnosis": asdict(found), "excerpt": [], "log": None}
    )


@contextlib.contextmanager
def connected(lab: Lab) -> Iterator[Executor]:
    address = lab.profile.ray.address
    os.environ.update(ALONE if address == "local" else workspace.NO_TELEMETRY)
    try:
        import ray
    except ImportError:
        raise BadInput(
            "Ray is not installed. Run: DSV4LAB_SYNC='--no-dev --extra ray' scripts/run.sh ..."
        ) from None
    provenance.pin(lab.run)
    lab.release()  # the launch stage's server would hold a GPU that Ray counts as free
    borrowed = ray.is_initialized()
    if not borrowed:
        try:
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise Failed(f"Cannot reach Ray at {address}: {error}") from None
    try:
        yield lambda work, observe: _execute(ray, work, observe)
    finally:
        if not borrowed:
            ray.shutdown()
