"""Which runs a `dsv4lab run` works on: new ones, or those to resume."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, Settings
from dsv4lab.runs.folder import Run, every_run, find_run, is_run, latest_run

# These say how patient to be and where to work. They cannot change a result, so a resume may.
ADJUSTABLE = (
    *("engine.ignore_preflight", "engine.max_restarts", "engine.port", "requests.timeout_s"),
    *("engine.start_timeout_s", "engine.health_timeout_s", "engine.stop_timeout_s", "ray."),
    *("engine.milestones", "canary.required"),
)
Loader = Callable[[str, Settings], Profile]


def create(profiles: Sequence[Profile], only: Sequence[str]) -> list[Run]:
    """All at once, so that a resume also knows of those that had not begun."""
    batch = secrets.token_hex(4)
    return [Run.create(each, batch=batch, only=list(only)) for each in profiles]


def to_resume(names: Sequence[str], settings: Settings, load: Loader) -> list[Run]:
    """Each name is a run, or a profile whose latest run is meant. None means the latest batch."""
    if names:
        return [_named(name, settings, load) for name in names]
    started = [run for run in every_run() if "batch" in run.read()]
    if not started:
        raise BadInput("There is no run to resume. Leave out --resume to start one.")
    batch = started[-1].read()["batch"]
    runs = [run for run in started if run.read()["batch"] == batch]
    return [_adjusted(run, profile.change(run.profile, settings)) for run in runs]


def _named(name: str, settings: Settings, load: Loader) -> Run:
    if is_run(name) or name[:1].isdigit():
        run = find_run(name)
        return _adjusted(run, profile.change(run.profile, settings))
    wanted = load(name, settings)
    if not (latest := latest_run(wanted.name)):
        raise BadInput(
            f"The profile {wanted.name} has no run to resume. Leave out --resume to start one."
        )
    return _adjusted(latest, wanted)


def _adjusted(run: Run, wanted: Profile) -> Run:
    changed = run.differences(wanted)
    if fixed := [
        f"{key} was {old} and is {new}"
        for key, (old, new) in changed.items()
        if not key.startswith(ADJUSTABLE)
    ]:
        raise BadInput(
            f"The run {run.name} had other settings: {'; '.join(fixed[:5])}. To go on with those, "
            f"use `dsv4lab run --resume {run.name}`. For the new ones, leave out --resume."
        )
    if changed and not run.runner():
        with run.editing() as head:
            head["profile"] = wanted.model_dump(mode="json", include=set(head["profile"]))
    return Run(run.path)
