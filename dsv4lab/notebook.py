"""What a notebook works with: a lab that also shows its results and keeps them for the report."""

from __future__ import annotations

import os
import time
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv4lab import privacy, provenance, stages, workspace
from dsv4lab import profile as profiles
from dsv4lab.conclusion import Conclusion, Sentence
from dsv4lab.errors import BadInput, Failed, LabError
from dsv4lab.files import Json
from dsv4lab.holder import Holder
from dsv4lab.lab import Lab
from dsv4lab.profile import Settings
from dsv4lab.runs import Run, find_run
from dsv4lab.serving import fitting, registry
from dsv4lab.views import inline
from dsv4lab.views.exhibits import Exhibits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_watching: list[Notebook] = []  # the stage that a failing cell of this kernel counts against


@dataclass
class Notebook(Lab):
    began: float = field(default_factory=time.monotonic)
    reused: int = 0

    @property
    def exhibits(self) -> Exhibits:
        return Exhibits(self.run, self.stage)

    @property
    def source(self) -> Sentence:
        return provenance.source(self.run, self.stage)

    def observe(self, record: Json, reused: bool) -> None:
        if reused and not self.reused:
            print(f'Reusing results stored in {self.run.name}. Set run to "new" to ask again.')
        self.reused += reused
        if not reused and record["kind"] == "needle":
            print(inline.trial_line(record))
        elif not reused and record["kind"] == "canary" and record["outcome"] != "pass":
            print(
                f"  {record['check']}: {record['key']} -> {record['error'] or record['answer']!r}"
            )
        elif not reused and record["kind"] == "tool_call":
            print(f"  {record['suite']} {record['case']}: {record['outcome']}")

    def table(self, name: str, title: str, rows: list[Json], folded: bool = False) -> None:
        inline.table(name, title, self.exhibits.table(name, title, rows, folded), folded)

    def trials(self, name: str, title: str, rows: list[Json], by: str) -> None:
        """Needle trials, which the report lays out by length and by the column `by`."""
        inline.table(name, title, self.exhibits.trials(name, title, rows, by), folded=True)

    def text(self, name: str, title: str, text: str, folded: bool = False) -> None:
        if text:
            inline.text(title, self.exhibits.text(name, title, text, folded), folded)

    def figure(self, name: str, title: str, figure: Figure | None) -> None:
        """None stands for a figure with no data, and is left out."""
        if figure is not None:
            inline.figure(name, title, self.exhibits.figure(name, title, figure, self.source))

    def conclude(self, conclusion: Conclusion) -> None:
        """End the stage. A conclusion that did not pass is stored first, and then raised."""
        inline.conclusion(self.exhibits.conclude(conclusion))
        if self.reused:
            print(f"Stored results reused: {self.reused}.")
        reason = None if conclusion.passed else " ".join(conclusion.lines)
        self.end("passed" if conclusion.passed else "failed", reason)
        if reason:
            raise Failed(reason)

    def end(self, status: str, reason: str | None, **facts: Any) -> None:
        if self in _watching:
            _watching.remove(self)
        seconds = round(time.monotonic() - self.began, 1)
        self.run.update_stage(self.stage, status=status, seconds=seconds, reason=reason, **facts)
        if self.run.runner():
            return  # the next stage may want the server, and the runner stops it at the end
        if not self.keep_server:
            self.release()
        for server in registry.running(self.profile.name) if self.keep_server else ():
            print(
                f"The server stays up at {server.url}. To stop it: "
                f"dsv4lab server down {server.profile}"
            )


def open(
    profile: str | Path = "cpu",
    run: str | Path | None = None,
    *,
    stage: str = "needle",
    settings: Settings = None,
    keep_server: bool | str = True,
    **parameters: Any,
) -> Notebook:
    """Begin a stage.

    `run` is a run's folder or name, "new", or None for the profile's latest run if its settings
    match. `settings` change the profile, as `--set` does. Other keywords set keys of the stage's
    own section for this notebook only; None keeps the profile's value.
    """
    os.environ.update(workspace.NO_TELEMETRY)
    found = stages.find(stage)
    keep = _boolean("keep_server", keep_server)
    own = {f"{found.name}.{k}": v for k, v in parameters.items() if not _unset(v)}
    settings = None if _unset(settings) else settings
    named = None if _unset(run) or run == "new" else find_run(str(run))
    wanted = named.profile if named else fitting.load(profile, settings)
    if named and profiles.change(wanted, settings) != wanted:
        raise BadInput(
            f"The run {named.name} has other settings. Leave out run to start a new one."
        )
    effective = profiles.change(wanted, own)
    chosen = named or (None if run == "new" else provenance.continuable(wanted))
    current = chosen or Run.create(wanted)
    if not current.runner():
        print(f"{'Continuing the' if chosen else 'A new'} run of {wanted.name}: {current.path}")
    lab = Notebook(current, effective, found.name, keep)
    if reason := found.skip_reason(effective):
        if found.name not in current.read()["stages"]:
            current.update_stage(found.name, status="skipped", reason=reason)
        print(f"Skipped. {reason}")
        warnings.filterwarnings("ignore", "To exit")
        raise SystemExit(0)  # papermill skips the remaining cells, and reports success
    if runner := current.runner():
        if runner.pid != os.getppid():
            raise BadInput(
                f"The run {current.name} is in progress, in process {runner.pid}. "
                "Leave out run to start another."
            )
        with current.editing() as head:
            head["kernel"] = asdict(Holder.of())
    current.begin_stage(found.name)
    if own:
        section = effective.model_dump()[found.name]
        current.update_stage(
            found.name, parameters={key: section[key.split(".")[1]] for key in own}
        )
    lab.exhibits.clear()
    _watch(lab)
    return lab


def _unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("", "none", "null"))


def _boolean(name: str, value: object) -> bool:
    """papermill passes `-p keep_server false` as text, which Python would take for true."""
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise BadInput(f"{name} is True or False, not {value!r}.")
    return word in ("true", "yes", "1")


def _watch(lab: Notebook) -> None:
    from IPython.core.getipython import get_ipython

    _watching[:] = [lab]
    shell = get_ipython()
    if shell and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    error = result and (result.error_in_exec or result.error_before_exec)
    if not error or not _watching:
        return
    cause = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
    status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    _watching[0].end(status, privacy.mask(cause)[:4000], bad_input=isinstance(error, BadInput))
