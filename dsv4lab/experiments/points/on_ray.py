"""Visits as Ray tasks, each on a node that is free.

    with on_ray.runner(lab, "auto", needs_of) as runner, Tour("sweeping", runner=runner) as tour:
        ...

A task's records stream back to the run, so the nodes share no disk. A visit's `work` is pickled.
"""

import contextlib
import os
import queue
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from dsv4lab import profile, workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments.points.point import Point
from dsv4lab.experiments.points.tour import Outcome, Runner, Visit, carry_out
from dsv4lab.lab import Lab, Observer
from dsv4lab.profile import Profile
from dsv4lab.runs import Run, RunInfo
from dsv4lab.runs.records import Failure
from dsv4lab.server import engines, patching, pinning, registry, surroundings, weights
from dsv4lab.server.failures import ServerFailed
from dsv4lab.tools.diagnosis import Diagnosis

# What Ray starts for this machine alone listens on loopback, and reports to nobody.
ALONE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
QUIET: Json = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
OF_THE_HEAD = ("machine", "surroundings", "runner", "kernel")  # keys of run.json
SHARED_KINDS = ("count", "failure")  # records that every task gets
MAX_LOG_BYTES = 8 << 20
WAIT_S = 30


class Needs(NamedTuple):
    """What a point needs of its node."""

    gpus: int
    cpus: int


class Task(NamedTuple):
    """All that a node needs to know. It holds no secret: a node uses those in its environment."""

    info: RunInfo
    stage: str
    settings: Json
    work: Callable[[Lab], Any]
    labels: Json
    fresh: bool
    records: list[Json]  # those that the visit has so far, so that it repeats none
    code_digest: str


class Kind(Enum):
    """What a message from a node holds."""

    RECORDS = auto()  # new records
    OBSERVED = auto()  # a finished request, and whether it was reused
    LOG = auto()  # the name of a server's log, and its end
    REFUSED = auto()  # the error that keeps this node from making the visit
    OUTCOME = auto()


Message = tuple[Kind, Any]


# On the head


@contextlib.contextmanager
def runner(lab: Lab, address: str, needs_of: Callable[[Profile], Needs]) -> Iterator[Runner]:
    """Connect to Ray, and give a runner for a Tour. The address "local" starts a Ray here."""
    os.environ.update(ALONE if address == "local" else workspace.NO_TELEMETRY)
    try:
        import ray
    except ImportError:
        command = "DSV4LAB_SYNC='--no-dev --extra ray' scripts/run.sh ..."
        raise BadInput(f"Ray is not installed. Run: {command}") from None
    pinning.pin(lab.run)
    surroundings.pin(lab.run, lab.profile)
    lab.release()  # the launch stage's server would hold a GPU that Ray counts as free
    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            try:
                ray.init(address, **QUIET)
            except (ConnectionError, ValueError) as error:
                raise Failed(f"Cannot reach Ray at {address}: {error}") from None
            cleanup.callback(ray.shutdown)
        yield _Cluster(ray, needs_of).run


class _Cluster:
    def __init__(self, ray: Any, needs_of: Callable[[Profile], Needs]) -> None:
        self.ray = ray
        self.needs_of = needs_of

    def run(
        self, visits: Sequence[Visit[Any]], observe: Observer
    ) -> Iterator[tuple[Visit[Any], Outcome[Any]]]:
        """Start every visit, and take in their messages. One whose worker is lost starts again."""
        running = {self._submit(visit): (visit, 0) for visit in visits}
        while running:
            ready, _ = self.ray.wait(list(running), timeout=WAIT_S)
            if not ready:
                self._require_a_node(visits[0].point)  # or it would wait for ever
                continue
            stream = ready[0]
            visit, num_losses = running[stream]
            lab = visit.point.lab
            try:
                kind, body = self.ray.get(next(stream))
            except (self.ray.exceptions.RayError, StopIteration) as error:
                del running[stream]
                failure = _record_loss(visit.point, error)
                if num_losses < lab.profile.engine.max_restarts:
                    running[self._submit(visit)] = (visit, num_losses + 1)
                else:
                    yield visit, Outcome([], failure)
                continue
            if kind is Kind.OUTCOME:
                del running[stream]
                yield visit, body
            else:
                _take_in(lab, (kind, body), observe)

    def _require_a_node(self, point: Point) -> Needs:
        """What the point needs. Raises if no live node has it."""
        needs = self.needs_of(point.lab.profile)
        for node in self.ray.nodes():
            has = node["Resources"]
            if (
                node["Alive"]
                and has.get("GPU", 0) >= needs.gpus
                and has.get("CPU", 0) >= needs.cpus
            ):
                return needs
        raise Failed(
            f"No live Ray node has the {needs.gpus} GPUs and {needs.cpus} CPUs that a point needs."
        )

    def _submit(self, visit: Visit[Any]) -> Any:
        lab = visit.point.lab
        records = [
            record
            for record in lab.run.records.of()
            if record["kind"] in SHARED_KINDS or visit.labels.items() <= record.items()
        ]
        task = Task(
            info=lab.run.read(),
            stage=lab.stage,
            settings=lab.profile.model_dump(mode="json"),
            work=visit.work,
            labels=lab.labels | visit.labels,
            fresh=visit.fresh,
            records=records,
            code_digest=workspace.code_digest(),
        )
        needs = self._require_a_node(visit.point)
        remote = self.ray.remote(max_retries=0, num_gpus=needs.gpus, num_cpus=needs.cpus)
        return remote(_messages).remote(task)


def _take_in(lab: Lab, message: Message, observe: Observer) -> None:
    kind, body = message
    if kind is Kind.RECORDS:
        lab.run.records.add(*body)
    elif kind is Kind.OBSERVED:
        lab.target(observe=observe).observe(*body)  # the lab counts what was reused
    elif kind is Kind.LOG:
        name, content = body
        files.write(lab.run.path / "logs" / Path(name).name, content)
    elif kind is Kind.REFUSED:
        raise body


def _record_loss(point: Point, error: BaseException) -> Failure:
    print(f"The worker of {point.name} was lost. Its finished requests are stored.")
    evidence = [type(error).__name__, *str(error).strip().splitlines()[-3:]]
    diagnosis = Diagnosis.of("worker_lost", evidence=evidence)
    return point.lab.backend.record_failure(ServerFailed("A Ray worker was lost.", diagnosis))


# On a node


def _messages(task: Task) -> Iterator[Message]:
    """The Ray task. A thread makes the visit, and this passes on what it sends."""
    sent: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="dsv4lab-") as folder, ThreadPoolExecutor(1) as pool:
        working = pool.submit(_make_visit, task, Path(folder), sent.put)
        working.add_done_callback(lambda _: sent.put(None))
        while message := sent.get():
            yield message
        try:
            yield Kind.OUTCOME, working.result()
        except (BadInput, Failed) as error:
            yield Kind.REFUSED, error


def _make_visit(task: Task, folder: Path, send: Callable[[Message], None]) -> Outcome[Any]:
    if task.code_digest != workspace.code_digest():
        raise BadInput("A node has another version of dsv4lab. Install the same one everywhere.")
    info = {key: value for key, value in task.info.items() if key not in OF_THE_HEAD}
    files.write_json(folder / "run.json", info)
    if task.records:
        Run(folder).records.add(*task.records)
    run = Run(folder, listener=lambda records: send((Kind.RECORDS, records)))
    settings = _prepare(task, folder)
    _require_the_same_engine(task.info, run, settings)

    lab = Lab(run, settings, task.stage)
    visit = Visit(Point(lab, "this node's"), task.work, task.labels, task.fresh)
    with registry.stopped_on_exit(run.key):
        try:
            return carry_out(visit, lambda record, reused: send((Kind.OBSERVED, (record, reused))))
        finally:
            lab.release()
            for log in folder.glob("logs/*.log"):
                send((Kind.LOG, (log.name, log.read_bytes()[-MAX_LOG_BYTES:])))


def _prepare(task: Task, folder: Path) -> Profile:
    """Get the engine, weights and patches. Returns the profile, with its own tree and port."""
    settings = profile.from_json(task.settings, "the sweep")
    settings = profile.change(
        settings, {"model.run_dir": str(folder / "tree"), "engine.port": None}
    )
    engines.ensure(settings.engine)
    weights.fetch(settings.model)
    if patching.plan(settings):
        patching.build(settings)
    return settings


def _require_the_same_engine(head: RunInfo, run: Run, settings: Profile) -> None:
    """Raise unless this node's engine is the head's. Only the hardware may differ."""
    here = pinning.machine(settings) or {}
    wanted = head.get("machine") or {}
    wanted = wanted | pinning.other_engine(run, settings)  # an arm may have its own
    if unlike := [name for name in wanted if name != "hardware" and wanted[name] != here.get(name)]:
        raise BadInput(f"A node's engine differs from this run's in: {', '.join(unlike)}.")
    pinned = head.get("surroundings", {})
    for name, digest in surroundings.of_the_source(settings, run.profile).items():
        if pinned.get(name, digest) != digest:
            raise BadInput(f"A node's engine differs from this run's in {name}.")
