"""A run: its folder, its run.json, and its records as a DataFrame. docs/runs.md has the format."""

import itertools
import secrets
import warnings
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

from dsv4lab import experiments, profile, workspace
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json, expand
from dsv4lab.base.processes import ProcessId
from dsv4lab.errors import BadInput, Failed, suggest
from dsv4lab.frames import Frame, columns, to_frame
from dsv4lab.profile import Profile
from dsv4lab.runs.records import Records
from dsv4lab.verdicts import Verdict

FORMAT = 1
# A run stores every setting, also those that nobody set. These were once 0 by default.
FORMER_MARKS = (
    "needle.pass_mark",
    "accuracy.pass_mark",
    "tool_calls.pass_mark",
    "tool_calls.bfcl_pass_mark",
)


Status = Verdict | Literal["interrupted"]


class StageState(TypedDict, total=False):
    status: Status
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
    surroundings: dict[str, str]  # what else reached its server, or told that server's process
    defaults: int  # 2, or absent in a run from the time of the FORMER_MARKS
    replaces: str  # the run that was to be resumed, and whose server had changed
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
            defaults=2,
            created=now.isoformat(timespec="microseconds"),
            seed=secrets.randbelow(10**9),
            profile=settings.model_dump(mode="json"),
            stages={},
            workbench=workspace.version(),
        )
        files.write_json(path / "run.json", {**info, **privacy.redact(facts)})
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
        """Its settings. A pass mark of 0 that was only a default gives way to today's."""
        info = self.read()
        for key in () if "defaults" in info else FORMER_MARKS:
            section, name = key.split(".")
            if files.section(info["profile"], section).get(name) == 0:
                del info["profile"][section][name]
        return profile.from_a_run(info["profile"], f"The run {self.name}")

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
        _hint_at_a_slip([self], kind, stage)
        return to_frame(self.with_settings(self.requests(kind, stage)))

    def requests(self, kind: str | None = None, stage: str | None = None) -> list[Any]:
        """The last attempt at each request. Helping requests are left out, unless of `kind`."""
        records = self.records.last_attempts(kind, stage)
        if kind:
            return records
        helpers = experiments.helper_kinds()
        return [r for r in records if "outcome" in r and r["kind"] not in helpers]

    def with_settings(self, records: list[Any], every_setting: bool = False) -> list[Json]:
        """Records as rows, with the settings that were varied among them, or with all."""
        own, stages = dict(_flat(self.profile.model_dump(mode="json"))), self.read()["stages"]
        varied = columns(record.get("settings", {}) for record in records)
        shown = [key for key in own if every_setting and profile.can_change_a_result(key)]
        taken = set(columns(records))  # a column of the user's may be called name, or study
        base = {key: own.get(key) for key in (*varied, *shown) if key not in taken}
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
        """The settings in which `wanted` differs. A newer section or default does not count."""
        info, changed = self.read(), profile.differences(self.profile, wanted)
        if "defaults" not in info and changed.get("load.ignore_eos") == (True, False):
            del changed["load.ignore_eos"]
        return {key: pair for key, pair in changed.items() if key.split(".")[0] in info["profile"]}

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
                info["profile"] |= wanted.model_dump(mode="json", include=set(info["profile"]))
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
    _hint_at_a_slip(found, kind, stage)
    return to_frame(
        {"run": run.name, "profile": run.profile.name} | row
        for run in dict.fromkeys(found)
        for row in run.with_settings(run.requests(kind, stage), every_setting=True)
    )


def _hint_at_a_slip(runs: list[Run], kind: str | None, stage: str | None) -> None:
    """Say so when a frame is empty because no record has that kind or stage."""
    for key, wanted in (("kind", kind), ("stage", stage)):
        if wanted is None:
            continue
        known = {record[key] for run in runs for record in run.records.of() if key in record}
        if wanted not in known:
            hint = suggest(wanted, known) or f" There are: {', '.join(sorted(known)) or 'none'}."
            warnings.warn(f"No record has the {key} '{wanted}'.{hint}", stacklevel=3)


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
