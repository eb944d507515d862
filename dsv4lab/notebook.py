"""`dsv4lab.open`, and the watch on the kernel that makes a notebook safe to play in."""

import ast
import contextlib
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from dsv4lab import display, experiments, workspace
from dsv4lab import profile as profiles
from dsv4lab.base import files, pictures, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.processes import ProcessId
from dsv4lab.base.typed.values import BOOLEANS
from dsv4lab.errors import BadInput, Failed, LabError, suggest
from dsv4lab.experiments import OWN, Experiment
from dsv4lab.lab import SCRATCH, Lab
from dsv4lab.profile import Profile, Settings
from dsv4lab.runs import Run, find_run
from dsv4lab.runs.results import Results
from dsv4lab.server import external, fitting, provenance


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
    # papermill passes `-p keep_server false` as text, which Python would take for true.
    if (keep := (BOOLEANS | {"1": True, "0": False}).get(str(keep_server).strip().lower())) is None:
        raise BadInput(f"keep_server is True or False, not {keep_server!r}.")
    section = experiment.name if stage else "needle"
    if stage and experiment.number == OWN:
        section = f"experiments.{section}"
        if hint := suggest(stage, experiments.every(), cutoff=0.8):
            print(f"{stage} is taken for a stage of your own.{hint}")
    for key in parameters:
        if hint := suggest(key, ("profile", "stage", "settings", "keep_server"), cutoff=0.85):
            raise BadInput(f"dsv4lab.open has no argument '{key}'.{hint}")
    is_own = experiment.number == OWN
    own = {}
    for key, value in parameters.items():
        is_a_word = stage and is_own and isinstance(value, str) and value  # "none" may be meant
        if is_a_word or not _unset(value):
            own[f"{section}.{key}"] = value
    settings = None if _unset(settings) else settings
    is_named = not (_unset(run) or run == "new")
    if not is_named:
        name = _chosen(experiment.default_profile) if _unset(profile) else str(profile)
        wanted = fitting.load(name, settings)
        found = None if run == "new" else provenance.continuable(wanted)
        if found and not is_own and _must_ask_again(found, experiment.name):
            print(f"The server may have changed since the run {found.name}, so it is asked again.")
            found = None
    else:
        found = find_run(str(run))
        _check_profile(found, profile)
        found = found.adopt(wanted := profiles.change(found.profile, settings))
    effective = profiles.change(wanted, own)
    lab = Lab(found or Run.create(wanted), effective, experiment.name, keep)
    _join(lab.run, is_new=not found)
    lab.evidence.is_read = is_named and not lab.run.runner()
    lab.results.optional, lab.results.is_shipped = is_own, not is_own
    lab.results.shown, lab.results.parameters = True, _parameters(lab, wanted, list(own))
    if skipped := experiment.skip_reason(effective, named=True):
        if experiment.name not in lab.run.read()["stages"]:
            lab.run.update_stage(experiment.name, status="skipped", reason=skipped)
        print(f"Skipped. {skipped}")
    if shell := display.shell():
        pictures.offer_font()
        _watch.start(shell, lab, experiment, bool(skipped))
    elif skipped:
        raise SystemExit(0)
    return lab


def _must_ask_again(run: Run, stage: str) -> bool:
    """Whether a stage has concluded on someone else's server, which may have changed since."""
    if run.profile.launches or not run.requests(stage=stage):
        return False
    concluded_at = Results(run, stage).concluded_at()
    is_interrupted = any(request["time"] > concluded_at for request in run.requests(stage=stage))
    return not is_interrupted and not external.is_the_same(run)


def _check_profile(run: Run, named: str | Path | None) -> None:
    if _unset(named) or str(named) == run.profile.name:
        return
    if (name := profiles.load(str(named)).name) != run.profile.name:
        raise BadInput(
            f"The run {run.name} is of the profile {run.profile.name}, and not of {name}. "
            "Leave out the profile or the run."
        )


def _join(run: Run, is_new: bool) -> None:
    runner = run.runner()
    if not runner:
        print(f"{'A new' if is_new else 'Continuing the'} run of {run.profile.name}: {run.path}")
    elif runner.pid == psutil.Process(os.getppid()).ppid():  # its kernels are its grandchildren
        with run.editing() as info:
            info["kernel"] = asdict(ProcessId.of())
    else:
        raise BadInput(
            f"The run {run.name} is in progress, in process {runner.pid}. Leave out run."
        )
    run.records.recover_spilled()


def _parameters(lab: Lab, base: Profile, keys: list[str]) -> Json:
    """The settings that would give the stage's results. Lists add up, as its results do."""
    state = lab.run.read()["stages"].get(lab.stage, {})
    earlier, ran = state.get("parameters", {}), bool(lab.results.read()["conclusion"])
    found = {}
    for key in dict.fromkeys([*earlier, *keys]):
        new, old = profiles.value(lab.profile, key), earlier.get(key, profiles.value(base, key))
        both = ran and isinstance(new, list) and isinstance(old, list)
        found[key] = [*old, *(item for item in new if item not in old)] if both else new
    return {key: value for key, value in found.items() if value != profiles.value(base, key)}


def _unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("", "none", "null"))


class _Watch(ast.NodeTransformer):
    """Follows the cells of this kernel on behalf of the lab that was opened last."""

    lab: Lab
    running: Any = None  # the cell

    def start(self, shell: Any, lab: Lab, experiment: Experiment, skipped: bool) -> None:
        self.shell, self.lab, self.experiment, self.skipped = shell, lab, experiment, skipped
        self.cells: dict[object, Json] = {}
        self.undefined: set[str] = set()  # what the skipped cells would have assigned
        self.saved = 0
        self.before_cell(self.running)
        if self not in shell.ast_transformers:
            shell.ast_transformers.append(self)
            shell.events.register("pre_run_cell", self.before_cell)
            shell.events.register("post_run_cell", self.after_cell)
            if hasattr(shell, "kernel"):
                shell.display_pub.register_hook(self.on_display)

    def on_display(self, message: Json) -> Json:
        """Add what a cell displays to IPython's history, which has what it prints."""
        from IPython.core.history import HistoryOutput

        if data := message["content"].get("data"):
            outputs = self.shell.history_manager.outputs[self.shell.displayhook.prompt_count]
            outputs.append(HistoryOutput("display_data", data))
        return message

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        """In a skipped stage, leave out each cell that builds on its lab."""
        names = [node for node in ast.walk(cell) if isinstance(node, ast.Name) and self.skipped]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        labs = {name.id for name in names if self.shell.user_ns.get(name.id) is self.lab}
        if assigned & labs or not (labs or self.undefined & {name.id for name in names}):
            return cell
        self.undefined |= assigned
        print("Skipped.")
        return ast.Module([], [])

    def before_cell(self, info: Any) -> None:
        """A cell that is run again replaces what it asked and showed. JupyterLab names each."""
        self.running = info
        cell = getattr(info, "cell_id", None) or object()
        self.lab.evidence.ledger.begin_cell(cell)
        self.lab.results.begin_cell(cell)

    def after_cell(self, result: Any) -> None:
        if self.skipped or not result:
            return
        error, results = result.error_in_exec or result.error_before_exec, self.lab.results
        if error:
            self.lab.evidence.ledger.break_off_cell()
        else:
            results.end_cell()
        with contextlib.suppress(LabError, OSError):  # a full disk, which the cell has shown
            if error and not results.conclusions:
                self._fail(error)
            if not self.lab.run.runner() and (not error or results.conclusions > self.saved):
                self._keep(result)

    def _fail(self, error: BaseException) -> None:
        """Only a failure of what is examined counts. A slip of the user's does so in a batch."""
        in_a_batch = self.lab.run.runner()
        if in_a_batch or (isinstance(error, Failed) and self.lab.stage != SCRATCH):
            self.lab.results.fail(error)
        if not (in_a_batch or self.lab.backend.keep):
            self.lab.release()

    def _keep(self, result: Any) -> None:
        """Remember the cell. After a conclusion, store the cells as the executed notebook."""
        from jupyter_client.jsonutil import json_clean
        from nbformat import v4

        cell = v4.new_code_cell(result.info.raw_cell, execution_count=result.execution_count)
        for output in self.shell.history_manager.outputs.get(result.execution_count, ()):
            data = {kind: item for kind, item in output.bundle.items() if "widget" not in kind}
            if "stream" in data:
                cell.outputs.append(v4.new_output("stream", text="".join(data["stream"])))
            else:
                cell.outputs.append(v4.new_output("display_data", json_clean(data)))
        self.cells[result.info.cell_id or result.execution_count] = cell
        if self.lab.results.conclusions > self.saved:
            self.saved = self.lab.results.conclusions
            book = privacy.mask_notebook(v4.new_notebook(cells=list(self.cells.values())))
            files.write_json(self.lab.run.path / "notebooks" / self.experiment.notebook, book)


_watch = _Watch()
