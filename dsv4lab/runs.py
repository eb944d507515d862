"""A run: its folder, its run.json, and its records as a DataFrame. docs/runs.md has the format."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Required, Self, Unpack, cast

from filelock import FileLock
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from dsv4lab import files, privacy, profile, workspace
from dsv4lab.errors import BadInput, Failed, suggest
from dsv4lab.files import Json, expand
from dsv4lab.frames import Frame, columns, to_frame
from dsv4lab.processes import ProcessId
from dsv4lab.profile import Profile
from dsv4lab.records import Records

FORMAT = 1
# These requests only prepare others, or have a record that sums them up.
HELPING = (
    "warmup",
    "warm_load",
    "counting",
    "tools_seen",
    "evict",
    "stream",
    "audit_round",
    "audit_drafts",
    "lm_eval",
    "profiled",
    "visit",
)


class StageState(TypedDict, total=False):
    status: Literal["passed", "failed", "not judged", "skipped", "interrupted"]
    seconds: float
    reason: str | None
    parameters: Json  # the settings that its notebook was given
    bad_input: bool
    stale: bool  # the stored results are those of an earlier attempt


class RunInfo(TypedDict, total=False):
    """What run.json holds."""

    format: Required[int]
    created: Required[str]
    profile: Required[Json]
    stages: Required[dict[str, StageState]]
    seed: int
    machine: Json
    content: dict[str, str]
    own_patches: dict[str, str]
    arms: dict[str, str]
    batch: str
    only: list[str]
    command: str
    served_model: str
    served_by: Json  # where that server was one of ours
    workbench: str
    kv_memory: list[Json]
    defects: list[Json]  # sentences: what was known to change the answers of its server
    unplanned: list[list[str]]
    published: dict[str, str]
    notes: dict[str, list[str]]
    file: str
    runner: Json
    kernel: Json


RUN_INFO = TypeAdapter(RunInfo)


@dataclass(frozen=True)
class Run:
    path: Path
    listener: Callable[[list[Json]], None] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def create(cls, settings: Profile, **facts: Any) -> Self:
        now, runs = datetime.now().astimezone(), workspace.outputs() / "runs"
        with files.writing(runs):
            runs.mkdir(parents=True, exist_ok=True)
            for suffix in itertools.chain([""], (f".{n}" for n in itertools.count(2))):
                with suppress(FileExistsError):
                    (path := runs / f"{now:%Y%m%d-%H%M%S}{suffix}-{settings.name}").mkdir()
                    break
        info = RunInfo(
            format=FORMAT,
            created=now.isoformat(timespec="microseconds"),
            seed=secrets.randbelow(10**9),
            profile=settings.model_dump(mode="json"),
            stages={},
            workbench=workspace.version(),
        )
        files.write_json(path / "run.json", {**info, **privacy.mask(facts)})
        return cls(path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def key(self) -> str:
        """A name that is unique on this machine, also across output folders."""
        return str(self.path.resolve())

    @cached_property
    def profile(self) -> Profile:
        return profile.from_json(self.read()["profile"], f"The run {self.name}")

    @cached_property
    def seed(self) -> int:
        return self.read()["seed"]

    @cached_property
    def records(self) -> Records:
        return Records(self.path / "records.jsonl", self.listener)

    def scrubber(self) -> privacy.Scrubber:
        """What makes this run's text fit to publish, also if it is from another machine."""
        return privacy.Scrubber(self.path, self.profile.model.id)

    def frame(self, kind: str | None = None, stage: str | None = None) -> Frame:
        """The last attempt at each request, one a row. A setting that was varied is a column."""
        return to_frame(self._rows(kind, stage, every_setting=False))

    def _rows(self, kind: str | None, stage: str | None, every_setting: bool) -> list[Json]:
        records = self.records.last_attempts(kind, stage)
        records = [r for r in records if kind or ("outcome" in r and r["kind"] not in HELPING)]
        own, stages = dict(_flat(self.profile.model_dump(mode="json"))), self.read()["stages"]
        varied = columns(record.get("settings", {}) for record in records)
        shown = [key for key in own if every_setting and profile.can_change_a_result(key)]
        base = {key: own.get(key) for key in (*varied, *shown)}
        given = {n: dict(_flat(s.get("parameters", {}))) for n, s in stages.items() if shown}
        return [
            {key: value for key, value in record.items() if key != "settings"}
            | base
            | given.get(record.get("stage"), {})
            | dict(_flat(record.get("settings", {})))
            for record in records
        ]

    def read(self) -> RunInfo:
        """run.json, as it is now."""
        return files.read_as(self._checked, self.path / "run.json", "is not a dsv4lab run")

    def _checked(self, info: Json) -> RunInfo:
        if isinstance(info.get("format"), int) and info["format"] > FORMAT:
            raise BadInput(
                f"The run {self.name} has format {info['format']}, and this dsv4lab reads up to "
                f"{FORMAT}. Upgrade dsv4lab to open it."
            )
        RUN_INFO.validate_python(info, strict=True)
        return cast(RunInfo, info)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Write to this run's folder, one process at a time."""
        with files.writing(self.path / "run.json"), FileLock(self.path / ".lock"):
            yield

    @contextmanager
    def editing(self) -> Iterator[RunInfo]:
        with self.locked():
            yield (info := self.read())
            files.write_json(self.path / "run.json", info)

    def update_stage(self, stage: str, **facts: Unpack[StageState]) -> None:
        with self.editing() as info:
            blank = StageState(status="interrupted", seconds=0.0, reason=None)
            info["stages"].setdefault(stage, blank).update(privacy.mask(facts))

    def differences(self, wanted: Profile) -> dict[str, tuple[Any, Any]]:
        """The settings in which `wanted` differs. A section newer than the run does not count."""
        sections, changed = self.read()["profile"], profile.differences(self.profile, wanted)
        return {key: pair for key, pair in changed.items() if key.partition(".")[0] in sections}

    def adopt(self, wanted: Profile) -> "Run":
        """This run with `wanted`'s paths and timeouts. Any other difference is refused."""
        changed = self.differences(wanted)
        fixed = [key for key in changed if profile.can_change_a_result(key)]
        if said := "; ".join("{} was {} and is {}".format(key, *changed[key]) for key in fixed[:5]):
            raise BadInput(
                f"The run {self.name} has other settings: {said}. To go on with its own, name the "
                "run and change nothing. For the new ones, leave out --resume or run."
            )
        if changed and not self.runner():
            with self.editing() as info:
                info["profile"] = wanted.model_dump(mode="json", include=set(info["profile"]))
        return Run(self.path)

    def runner(self) -> ProcessId | None:
        """The live `dsv4lab run` that is working on this run, if any."""
        named = self.read().get("runner")
        return ProcessId(**named) if named and ProcessId(**named).alive else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be this run's runner while the block lasts."""
        with self.editing() as info:
            if other := self.runner():
                raise BadInput(f"The run {self.name} is in progress, in process {other.pid}.")
            # A killed runner's kernel may still be asking, and would double what we ask.
            if "kernel" in info and (kernel := ProcessId(**info.pop("kernel")).process()):
                kernel.kill()
            info["runner"] = asdict(ProcessId.of())
        try:
            yield
        finally:
            with suppress(OSError, Failed), self.editing() as info:  # a dead runner does no harm
                info.pop("runner", None)
                info.pop("kernel", None)


def _flat(settings: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. A list is written as text, so that pandas can group by it."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", profile.written(value) if isinstance(value, list) else value


def frame(
    runs: Run | str | Path | Iterable[Run | str | Path] | None = None,
    kind: str | None = None,
    stage: str | None = None,
) -> Frame:
    """The requests of many runs in one DataFrame, with each run's settings as columns.

    `runs` names runs, or a profile for all of its runs. By default it is every run.
    """
    given = [runs] if isinstance(runs, Run | str | Path) else every_run() if runs is None else runs
    found = [
        run
        for each in given
        for run in ([each] if isinstance(each, Run) else every_run(str(each)) or [find_run(each)])
    ]
    return to_frame(
        {"run": run.name, "profile": run.profile.name} | row
        for run in dict.fromkeys(found)
        for row in run._rows(kind, stage, every_setting=True)
    )


def scan() -> tuple[list[Run], list[str]]:
    """The readable runs, oldest first, and why each of the others cannot be opened."""
    found, problems = {}, []
    for file in sorted((workspace.outputs() / "runs").glob("*/run.json")):
        run = Run(file.parent)
        try:
            found[run] = datetime.fromisoformat(run.read()["created"]).timestamp(), run.profile.name
        except (BadInput, ValueError) as error:
            problems.append(str(error))
    return sorted(found, key=found.__getitem__), problems


def every_run(profile_name: str | None = None) -> list[Run]:
    """The readable runs, oldest first."""
    return [run for run in scan()[0] if profile_name in (None, run.profile.name)]


def study_runs(profile_name: str) -> list[Run]:
    """A profile's runs, newest first, less those that a command such as `canary` made."""
    return [run for run in reversed(every_run(profile_name)) if "command" not in run.read()]


def run_folder(name: str | Path) -> Path | None:
    places = (expand(name), workspace.outputs() / "runs" / name)
    return next((path.resolve() for path in places if (path / "run.json").is_file()), None)


def find_run(name: str | Path) -> Run:
    """The run at this path, or with this name among the outputs."""
    if not (path := run_folder(name)):
        hint = suggest(Path(name).name, (run.name for run in every_run()))
        raise BadInput(f"No run '{name}' here or in {workspace.outputs() / 'runs'}.{hint}")
    Run(path).read()
    return Run(path)
