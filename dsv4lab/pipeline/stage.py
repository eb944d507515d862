"""One stage of a batch: papermill on its notebook, and the state that it leaves."""

import contextlib
import logging
import sys
import threading
import time
from pathlib import Path

from dsv4lab import display
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import BadInput, LabError
from dsv4lab.experiments import Experiment
from dsv4lab.runs import Run, Status
from dsv4lab.runs.results import Results


def execute(run: Run, stage: Experiment) -> Status:
    print(f"[{stage.name}]", flush=True)
    began = time.monotonic()
    results = Results(run, stage.name)
    parameters = {"profile": run.profile.name, "run": str(run.path), "keep_server": False}
    if stage.is_own:
        parameters["stage"] = stage.name
        declared = declared_parameters(stage)
        parameters = {name: value for name, value in parameters.items() if name in declared}
    results.begin()
    try:
        error = _papermill(stage, run.path / "notebooks" / stage.notebook, parameters)
    finally:
        run.update_stage(stage.name, seconds=round(time.monotonic() - began, 1))
    state = run.read()["stages"][stage.name]
    if type(error).__name__ == "DeadKernelError":
        run.update_stage(stage.name, status="interrupted", reason="The kernel died.")
    elif not state["reason"] and (error or state["status"] == "interrupted"):
        unfinished = f"The notebook ended without a conclusion for the stage {stage.name}."
        reason = str(getattr(error, "evalue", error) or unfinished)
        run.update_stage(stage.name, status="failed", reason=reason)
    state = run.read()["stages"][stage.name]
    conclusion = None if state.get("stale") else results.read()["conclusion"]
    lines = display.conclusion_lines(conclusion) if conclusion else []
    if state["reason"] and (not conclusion or conclusion["passed"]):  # an error, not a verdict
        lines.append(state["reason"])
    for line in lines:
        print(f"  {privacy.mask(line)}")
    print(f"[{stage.name}] {state['status']} in {seconds_label(state['seconds'])}", flush=True)
    return state["status"]


def _papermill(stage: Experiment, output: Path, parameters: Json) -> Exception | None:
    from dsv4lab.pipeline import jupyter

    jupyter.template()  # it imports while we do
    import papermill

    manager = jupyter.manager()
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    output.parent.mkdir(exist_ok=True)
    errors: list[Exception] = []

    options = {"kernel_name": "python3", "km": manager, "start_timeout": 300}
    options |= {"progress_bar": False, "stdout_file": sys.stdout}
    options["extra_arguments"] = ["--log-level=ERROR", "--HistoryManager.enabled=False"]

    def work() -> None:
        try:
            papermill.execute_notebook(stage.source(), output, parameters, **options)
        except Exception as error:
            errors.append(error)

    # In the main thread nbclient would take Ctrl-C for itself, and report a dead kernel.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        worker.join()
    finally:
        jupyter.end(manager)
        worker.join(5)
        manager.cleanup_connection_file()
        with contextlib.suppress(LabError):  # a cell may have printed a key
            book = files.read_json(output)
            masked = privacy.mask_notebook(book)
            if masked != book:
                files.write_json(output, masked)
    return errors[0] if errors else None


def declared_parameters(stage: Experiment) -> list[str]:
    """The names that the notebook's cell of parameters sets."""
    import papermill

    try:
        return list(papermill.inspect_notebook(str(stage.source())))
    except (ValueError, KeyError, AttributeError) as error:
        raise BadInput(f"{stage.source()} is not a Python notebook: {error}") from None
