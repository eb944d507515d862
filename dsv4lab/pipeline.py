"""`dsv4lab run`: papermill on each notebook in order."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsv4lab import privacy, provenance, workspace
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.serving import engines, preflight, registry
from dsv4lab.stages import STAGES, Stage
from dsv4lab.views import inline
from dsv4lab.views.exhibits import Exhibits

LOST = ("unknown", "not_generating", "worker_lost")


def validate(profiles: Sequence[Profile]) -> None:
    """A mistake in the last profile is reported before the first one runs."""
    errors = [
        f"{profile.name}: {problem.message}"
        for profile in profiles
        for problem in preflight.blocking(profile, preflight.settings_problems(profile))
    ]
    if errors:
        raise BadInput("\n".join(errors))


def _left_to_do(run: Run, chosen: Sequence[Stage]) -> list[Stage]:
    """A stage that passed is not run again, unless a lost server left a hole in its results."""
    head = run.read()
    names = [stage.name for stage in chosen] or head.get("only") or list(STAGES)
    done = {name for name, state in head["stages"].items() if state["status"] == "passed"}
    holed = {f["stage"] for f in run.records.of("failure") if f["diagnosis"]["kind"] in LOST}
    done -= holed & {"topk_sweep", "negative_cases"}
    left = {name for name in names if name not in done and name != "report"}
    measuring = any(not STAGES[name].skip_reason(run.profile) for name in left)
    again = {name for name in done if STAGES[name].prepares and measuring}
    return [
        stage
        for name, stage in STAGES.items()
        if name in left | again
        or (name == "report" and name in names and (measuring or name not in done))
    ]


def execute(run: Run, chosen: Sequence[Stage] = ()) -> int:
    """Run what is left of the chosen stages, or of the run's own, and return the exit status."""
    print(f"\n{'Resuming the run' if run.read()['stages'] else 'Run'} {run.name}: {run.path}")
    blocked, exit_status = None, 0
    with run.claimed():
        try:
            engines.ensure(run.profile.engine)
            provenance.pin(run)
            left, canary = _left_to_do(run, chosen), STAGES["canary"]
            failed = run.read()["stages"].get(canary.name, {}).get("status") == "failed"
            if failed and canary not in left and canary.blocks(run.profile):
                blocked, exit_status = "The stage canary failed. To go on, pass --force.", 1
            for stage in left:
                if stage.name == "report":
                    registry.release(run.key)
                    blocked = None
                if reason := stage.skip_reason(run.profile) or blocked:
                    run.update_stage(stage.name, status="skipped", reason=reason)
                    print(f"[{stage.name}] skipped. {reason}")
                    continue
                status = _execute_stage(run, stage)
                exit_status = max(exit_status, status)
                if status and stage.blocks(run.profile):
                    blocked = f"The stage {stage.name} failed."
        finally:
            registry.release(run.key)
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
    # TCP ports are picked before they are bound, and a run beside this one could take them.
    kernel.transport, kernel.ip = "ipc", f"@dsv4lab-{uuid.uuid4().hex}"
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
