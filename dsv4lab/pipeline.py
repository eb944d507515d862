"""`dsv4lab run`: papermill on each notebook in order."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dsv4lab import privacy, workspace
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.serving import engines, preflight, registry
from dsv4lab.stages import STAGES, Stage
from dsv4lab.views import inline
from dsv4lab.views.exhibits import Exhibits


def validate(profiles: Sequence[Profile]) -> None:
    """A mistake in the last profile is reported before the first one runs."""
    errors = [
        f"{profile.name}: {problem.message}"
        for profile in profiles
        for problem in preflight.blocking(profile, preflight.settings_problems(profile))
    ]
    if errors:
        raise BadInput("\n".join(errors))


def execute(run: Run, chosen: Sequence[Stage] = ()) -> int:
    """Run the chosen stages, or all of them, and return the exit status."""
    print(f"\nRun {run.name}: {run.path}")
    wanted = [stage for stage in STAGES.values() if not chosen or stage in chosen]
    blocked, exit_status = None, 0
    with run.claimed(), _terminating_as_interrupt():
        try:
            engines.ensure(run.profile.engine)
            for stage in wanted:
                if stage.name == "report":
                    registry.release(run.name)
                    blocked = None
                if reason := stage.skip_reason(run.profile) or blocked:
                    run.update_stage(stage.name, status="skipped", reason=reason)
                    print(f"[{stage.name}] skipped. {reason}")
                    continue
                status = _execute_stage(run, stage)
                exit_status = max(exit_status, status)
                if status and stage.blocks:
                    blocked = f"The stage {stage.name} failed."
        finally:
            registry.release(run.name)
    return exit_status


def _execute_stage(run: Run, stage: Stage) -> int:
    print(f"[{stage.name}]", flush=True)
    began = time.monotonic()
    run.begin_stage(stage.name)
    Exhibits(run, stage.name).clear()
    parameters = {"profile": run.profile.name, "run": str(run.path), "keep_server": False}
    try:
        error = _papermill(notebook(stage), run.path / "notebooks" / stage.notebook, parameters)
    finally:
        run.update_stage(stage.name, seconds=round(time.monotonic() - began, 1))
    state = run.read()["stages"][stage.name]
    if state["status"] != "failed" and (error or state["status"] == "interrupted"):
        died = type(error).__name__ == "DeadKernelError"
        cause = getattr(error, "evalue", error) or "The notebook ended without a conclusion."
        status = "interrupted" if died else "failed"
        run.update_stage(
            stage.name, status=status, reason="The kernel died." if died else str(cause)
        )
        state = run.read()["stages"][stage.name]
    conclusion = Exhibits(run, stage.name).read()["conclusion"]
    for line in inline.conclusion_lines(conclusion) if conclusion else [state["reason"]]:
        print(f"  {privacy.mask(line)}")
    print(f"[{stage.name}] {state['status']} in {seconds_label(state['seconds'])}", flush=True)
    return 0 if state["status"] == "passed" else 2 if state.get("bad_input") else 1


def notebook(stage: Stage) -> Path:
    """The workspace's copy, which the user may have edited, or else the one that ships."""
    own = workspace.root() / "notebooks" / stage.notebook
    return own if own.is_file() else workspace.shipped("notebooks") / stage.notebook


def _papermill(source: Path, output: Path, parameters: dict[str, Any]) -> Exception | None:
    import papermill
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    # With no folders to search, "python3" is this interpreter, whatever kernels the user has.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    os.environ.update(workspace.NO_TELEMETRY)
    output.parent.mkdir(exist_ok=True)
    errors: list[Exception] = []

    def work() -> None:
        try:
            papermill.execute_notebook(
                source,
                output,
                parameters,
                kernel_name="python3",
                km=kernel,
                progress_bar=False,
                stdout_file=sys.stdout,
                start_timeout=300,
                extra_arguments=["--log-level=ERROR", "--HistoryManager.enabled=False"],
            )
        except Exception as error:
            errors.append(error)

    # In the main thread nbclient would take Ctrl-C for itself, and report a dead kernel.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        worker.join()
    finally:
        if process := getattr(kernel.provisioner, "process", None):
            process.kill()
            process.wait()
        worker.join(5)
        kernel.cleanup_connection_file()
    return errors[0] if errors else None


@contextlib.contextmanager
def _terminating_as_interrupt() -> Iterator[None]:
    """A scheduler's SIGTERM and a closed terminal stop the server, as Ctrl-C does."""
    signals = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for number in signals:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
