"""Which runs `dsv4lab run --resume` goes on with."""

from collections.abc import Sequence

from dsv4lab import experiments
from dsv4lab.errors import BadInput
from dsv4lab.profile import Settings, change
from dsv4lab.runs import Run, every_run, find_run, run_folder, study_runs
from dsv4lab.server import fitting, launcher


def to_resume(names: Sequence[str], settings: Settings) -> list[Run]:
    """The named runs, or the latest of the named profiles. With no name, the latest batch."""
    if names:
        return [_on_todays_server(_named(name, settings)) for name in names]
    started = [run for run in every_run() if "batch" in run.read() and "replaces" not in run.read()]
    if not started:
        raise BadInput("There is no run to resume. Leave out --resume to start one.")
    runs = [run for run in started if run.read()["batch"] == started[-1].read()["batch"]]
    return [_on_todays_server(run.adopt(change(run.profile, settings))) for run in runs]


def _named(name: str, settings: Settings) -> Run:
    if run_folder(name) or name[:1].isdigit():
        run = find_run(name)
        _require_notebooks(run)
        return run.adopt(change(run.profile, settings))
    wanted = fitting.load(name, settings)
    runs = study_runs(wanted.name)
    if not runs:
        raise BadInput(f"{wanted.name} has no run to resume. Leave out --resume to start one.")
    return runs[0].adopt(wanted)


def _require_notebooks(run: Run) -> None:
    """Some commands make a stage that has no notebook, and only they can go on with it."""
    info = run.read()
    stages = map(experiments.find, info.get("only", ()))
    if "command" in info and not all(stage.source() for stage in stages):
        raise BadInput(f"To go on with {run.name}, give its command again: {info['command']}")


def _on_todays_server(run: Run) -> Run:
    """The run itself, or one with its settings if its server has changed. No run mixes two."""
    info = run.read()
    first = info.get("replaces", run.name)
    others = [other for other in every_run(run.profile.name) if other.name != run.name]
    family = [other for other in others if other.read().get("replaces", other.name) == first]
    how = launcher.load(run.profile).changed_since(run)
    if not how and run.records.of():
        return run
    if how:
        print(f"The run {run.name} measured another server: {how}. Its answers are not reused.")
    for other in reversed(family):
        if other.records.of() and not launcher.load(run.profile).changed_since(other):
            return other.adopt(run.profile)
    if not how:
        return run
    if launcher.of(run.profile).starts_server:
        print("To go on with that run, stop this one, undo the change, and resume again.")
    kept = {key: value for key, value in info.items() if key in ("batch", "only")}
    return Run.create(run.profile, replaces=first, **kept)
