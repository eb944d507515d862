"""`dsv4lab.open`: from a notebook's parameters to a profile, a run and a lab."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from dsv4lab import display, experiments, workspace
from dsv4lab import profile as profiles
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.process_id import ProcessId
from dsv4lab.base.typed.values import BOOLEANS
from dsv4lab.errors import BadInput, suggest
from dsv4lab.experiments import Experiment
from dsv4lab.lab import SCRATCH, Lab, cells
from dsv4lab.profile import Profile, Settings
from dsv4lab.runs import Run, find_run
from dsv4lab.runs.results import Results
from dsv4lab.server import continuing, fitting


def use(profile: str | Path | None = None) -> str:
    """Choose the profile of every notebook that names none, and return it.

    Without a `profile` an earlier choice stays, or else it is mini.
    """
    name = str(_chosen("mini") if _unset(profile) else profile)
    name = name if name in profiles.names() else str(profiles.find(name))
    files.write(workspace.outputs() / "profile.txt", f"{name}\n")
    print(f"Notebooks that name no profile use {name}. To change that: dsv4lab use PROFILE")
    return name


def _chosen(default: str) -> str:
    path = workspace.outputs() / "profile.txt"
    return (files.read_text(path, 4096).strip() if path.is_file() else "") or default


def open(
    profile: str | Path | None = None,
    run: str | Path | None = None,
    *,
    stage: str | None = None,
    settings: Settings = None,
    keep_server: bool | str = True,
    **parameters: Any,
) -> Lab:
    """Open a lab. Nothing that is stored changes until it asks or concludes.

    `profile` is a name or a path, or None for the one chosen with `use`. `run` is a run's folder or
    name, "new", or None for the latest run with these settings. `stage` is a shipped stage or any
    name of your own. `settings` change the profile, as `--set` does. Other keywords set keys of the
    stage's own section for this notebook only, and None keeps the profile's value.
    """
    os.environ.update(workspace.NO_TELEMETRY)
    experiment = experiments.find(stage or SCRATCH)
    keep = _truth_of(keep_server)
    if stage and experiment.is_own and (hint := suggest(stage, experiments.every(), cutoff=0.8)):
        print(f"{stage} is taken for a stage of your own.{hint}")
    changes = _as_settings(parameters, experiment if stage else experiments.default())
    settings = None if _unset(settings) else settings

    run_is_named = not (_unset(run) or run == "new")
    if run_is_named:
        named = _named_run(str(run), profile)
        wanted = profiles.change(named.profile, settings)
        earlier: Run | None = named.adopt(wanted)
    else:
        name = _chosen(experiment.default_profile) if _unset(profile) else str(profile)
        wanted = fitting.load(name, settings)
        earlier = None if run == "new" else _run_to_continue(wanted, experiment)
    effective = profiles.change(wanted, changes)
    current = earlier or Run.create(wanted)
    _join(current, is_new=not earlier)

    is_own = experiment.is_own
    results = Results(current, experiment.name, optional=is_own, is_shipped=not is_own, shown=True)
    results.parameters = _parameters(results, effective, wanted, list(changes))
    is_read = run_is_named and not current.runner()
    lab = Lab(current, effective, experiment.name, keep, results=results, run_was_named=is_read)
    _begin(lab, experiment)
    return lab


def _truth_of(keep_server: bool | str) -> bool:
    """papermill passes `-p keep_server false` as text, which Python would take for true."""
    words = BOOLEANS | {"1": True, "0": False}
    word = str(keep_server).strip().lower()
    if word not in words:
        raise BadInput(f"keep_server is True or False, not {keep_server!r}.")
    return words[word]


def _as_settings(parameters: Json, experiment: Experiment) -> Json:
    """The keywords that were given, as settings of the experiment's section."""
    settings = {}
    for name, value in parameters.items():
        if hint := suggest(name, ("profile", "stage", "settings", "keep_server"), cutoff=0.85):
            raise BadInput(f"dsv4lab.open has no argument '{name}'.{hint}")
        is_a_word = experiment.is_own and isinstance(value, str) and value  # "none" may be meant
        if is_a_word or not _unset(value):
            settings[f"{experiment.section}.{name}"] = value
    return settings


def _run_to_continue(wanted: Profile, experiment: Experiment) -> Run | None:
    run = continuing.continuable(wanted)
    if run and not experiment.is_own and continuing.must_ask_again(run, experiment.name):
        print(f"The server may have changed since the run {run.name}, so it is asked again.")
        return None
    return run


def _begin(lab: Lab, experiment: Experiment) -> None:
    """Watch the notebook's cells. A script ends here if its stage does not apply."""
    reason = experiment.skip_reason(lab.profile, named=True)
    if reason:
        if experiment.name not in lab.run.read()["stages"]:
            lab.run.update_stage(experiment.name, status="skipped", reason=reason)
        print(f"Skipped. {reason}")
    if shell := display.shell():
        from dsv4lab.base import pictures

        pictures.offer_font()
        cells.watch.start(shell, lab, experiment, skipped=bool(reason))
    elif reason:
        raise SystemExit(0)


def _named_run(name: str, profile: str | Path | None) -> Run:
    """The run with this name. If a profile is named too, the run must be of that one."""
    run = find_run(name)
    if _unset(profile) or str(profile) == run.profile.name:
        return run
    profile_name = profiles.load(str(profile)).name
    if profile_name != run.profile.name:
        raise BadInput(
            f"The run {run.name} is of the profile {run.profile.name}, and not of {profile_name}. "
            "Leave out the profile or the run."
        )
    return run


def _join(run: Run, is_new: bool) -> None:
    runner = run.runner()
    if not runner:
        print(f"{'A new' if is_new else 'Continuing the'} run of {run.profile.name}: {run.path}")
    elif runner.pid == psutil.Process(os.getppid()).ppid():  # a notebook is its grandchild
        with run.editing() as info:
            info["kernel"] = asdict(ProcessId.of())
    else:
        raise BadInput(
            f"The run {run.name} is in progress, in process {runner.pid}. Leave out run."
        )
    run.records.recover_spilled()


def _parameters(results: Results, effective: Profile, of_the_run: Profile, keys: list[str]) -> Json:
    """The settings that would give the stage's results. Lists add up, as its results do."""
    earlier = results.run.read()["stages"].get(results.stage, {}).get("parameters", {})
    has_concluded = bool(results.read()["conclusion"])
    parameters = {}
    for key in dict.fromkeys([*earlier, *keys]):
        default = profiles.value(of_the_run, key)
        old = earlier.get(key, default)
        value = profiles.value(effective, key)
        if has_concluded and isinstance(value, list) and isinstance(old, list):
            value = [*old, *(item for item in value if item not in old)]
        if value != default:
            parameters[key] = value
    return parameters


def _unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("", "none", "null"))
