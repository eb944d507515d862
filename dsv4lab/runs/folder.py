"""A run's folder and its run.json. docs/runs.md describes the format."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from dsv4lab import files, privacy, profile, workspace
from dsv4lab.errors import BadInput, LabError, suggest
from dsv4lab.files import Json, expand
from dsv4lab.holder import Holder
from dsv4lab.profile import Profile
from dsv4lab.runs.records import Records

FORMAT = 1


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def create(cls, settings: Profile, **facts: Any) -> Run:
        now = datetime.now().astimezone()
        runs = workspace.outputs() / "runs"
        runs.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = runs / f"{now:%Y%m%d-%H%M%S}{f'.{number}' * (number > 1)}-{settings.name}"
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
        head = {
            "format": FORMAT,
            "created": now.isoformat(timespec="microseconds"),
            "seed": secrets.randbelow(10**9),
            "profile": settings.model_dump(mode="json"),
            "stages": {},
        }
        files.write_json(path / "run.json", head | privacy.mask(facts))
        return cls(path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def key(self) -> str:
        """Unlike the name, it tells apart runs of one second in two output folders."""
        return str(self.path.resolve())

    def read(self) -> Json:
        head = files.read_json(self.path / "run.json")
        if isinstance(head.get("format"), int) and head["format"] > FORMAT:
            raise BadInput(
                f"The run {self.name} has format {head['format']}, and this dsv4lab reads up to "
                f"{FORMAT}. Upgrade dsv4lab to open it."
            )
        if head.get("format") != FORMAT or not {"profile", "stages", "created"} <= head.keys():
            raise BadInput(f"{self.path / 'run.json'} is not a dsv4lab run.")
        return head

    @contextmanager
    def editing(self) -> Iterator[Json]:
        with FileLock(self.path / ".lock"):
            head = self.read()
            yield head
            files.write_json(self.path / "run.json", head)

    @cached_property
    def profile(self) -> Profile:
        return profile.from_json(self.read()["profile"], f"The run {self.name}")

    def differences(self, wanted: Profile) -> dict[str, tuple[Any, Any]]:
        """The settings in which `wanted` differs. A section newer than the run does not count."""
        sections, changed = self.read()["profile"], profile.differences(self.profile, wanted)
        return {key: pair for key, pair in changed.items() if key.partition(".")[0] in sections}

    @cached_property
    def records(self) -> Records:
        return Records(self.path / "records.jsonl")

    def begin_stage(self, stage: str) -> None:
        """Until something says otherwise the stage counts as interrupted, as a kill leaves it."""
        self.records.recover_spilled()
        with self.editing() as head:
            head["stages"][stage] = {"status": "interrupted", "seconds": 0.0, "reason": None}

    def update_stage(self, stage: str, **facts: Any) -> None:
        with self.editing() as head:
            blank = {"status": "interrupted", "seconds": 0.0, "reason": None}
            head["stages"].setdefault(stage, blank).update(privacy.mask(facts))

    @contextmanager
    def staging(self, stage: str) -> Iterator[Json]:
        """A stage that a command runs without a notebook. Yields the state to fill in."""
        self.begin_stage(stage)
        began = time.monotonic()
        state: Json = {}
        try:
            yield state
        except LabError as error:
            state |= {"status": "failed", "reason": str(error)}
            raise
        finally:
            self.update_stage(stage, seconds=round(time.monotonic() - began, 1), **state)

    def runner(self) -> Holder | None:
        """The live `dsv4lab run` that is working on this run, if any."""
        named = self.read().get("runner")
        return Holder(**named) if named and Holder(**named).alive else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self.editing() as head:
            if other := self.runner():
                raise BadInput(f"The run {self.name} is in progress, in process {other.pid}.")
            # A killed runner's kernel may still be asking, and would double what we ask.
            if "kernel" in head and (kernel := Holder(**head.pop("kernel")).process()):
                kernel.kill()
            head["runner"] = asdict(Holder.of())
        try:
            yield
        finally:
            with suppress(OSError), self.editing() as head:  # a dead runner's name does no harm
                head.pop("runner", None)
                head.pop("kernel", None)


def _scan() -> tuple[list[Run], list[str]]:
    found, problems = [], []
    for file in sorted((workspace.outputs() / "runs").glob("*/run.json")):
        run = Run(file.parent)
        try:
            found.append(
                (datetime.fromisoformat(run.read()["created"]).timestamp(), run.profile.name, run)
            )
        except (BadInput, ValueError) as error:
            problems.append(str(error))
    return [run for *_, run in sorted(found, key=lambda item: item[:2])], problems


def every_run(profile_name: str | None = None) -> list[Run]:
    """The readable runs, oldest first."""
    return [run for run in _scan()[0] if profile_name in (None, run.profile.name)]


def latest_run(profile_name: str) -> Run | None:
    """A run of `dsv4lab canary` is a check beside the study, which nothing continues."""
    runs = (run for run in reversed(every_run(profile_name)) if not _is_a_check(run.read()))
    return next(runs, None)


def _is_a_check(head: Json) -> bool:
    return "command" in head and "canary" in head["stages"]


def unreadable_runs() -> list[str]:
    """Why each of the other runs cannot be opened."""
    return _scan()[1]


def is_run(name: str | Path) -> bool:
    return any((path / "run.json").is_file() for path in _places(name))


def _places(name: str | Path) -> tuple[Path, Path]:
    return expand(name), workspace.outputs() / "runs" / name


def find_run(name: str | Path) -> Run:
    """The run at this path, or with this name among the outputs."""
    for path in _places(name):
        if (path / "run.json").is_file():
            run = Run(path.resolve())
            run.read()
            return run
    hint = suggest(Path(name).name, (run.name for run in every_run()))
    raise BadInput(f"No run '{name}' here or in {workspace.outputs() / 'runs'}.{hint}")
