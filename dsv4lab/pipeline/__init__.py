"""`dsv4lab run`: which runs a batch works on, and papermill on each notebook in order."""

import contextlib
import logging
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from dsv4lab import display, experiments, verdicts
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import BadInput, LabError, suggest
from dsv4lab.experiments import REPORT, Experiment
from dsv4lab.lab import evidence
from dsv4lab.profile import Profile, Settings, change
from dsv4lab.runs import Run, StageState, Status, every_run, find_run, run_folder, study_runs
from dsv4lab.runs.results import Results
from dsv4lab.server import engines, fitting, preflight, provenance, registry

NOT_PASSED = ("failed", "not judged")
LOST = ("unknown", "not_generating", "worker_lost")


def validate(profiles: Sequence[Profile], only: Sequence[str] = ()) -> None:
    """Raise on a mistake in any profile, so that it is reported before the first one runs."""
    errors = [
        f"{profile.name}: {problem.message}"
        for profile in profiles
        for problem in preflight.blocking(profile, preflight.settings_problems(profile))
    ]
    if errors:
        raise BadInput("\n".join(errors))
    for name in only or [name for profile in profiles for name in profile.experiments]:
        if (stage := experiments.runnable(name)).is_own and "run" not in _declared(stage):
            raise BadInput(
                f"{stage.source()} needs a cell tagged 'parameters' that sets run, and must pass "
                "that to dsv4lab.open. notebooks/template.ipynb shows how."
            )
        text = Path(str(stage.source())).read_text(encoding="utf-8")
        for key in {key for each in profiles for key in each.experiments.get(stage.name, ())}:
            if key not in text:
                print(f"Warning: {stage.source()} never names experiments.{stage.name}.{key}.")
        for other in {other for each in profiles for other in each.experiments} - {*only}:
            if only and suggest(other, [stage.name], cutoff=0.8):
                experiments.runnable(other)  # it may be this stage's section, mistyped


def _declared(stage: Experiment) -> list[str]:
    import papermill

    try:
        return list(papermill.inspect_notebook(str(stage.source())))
    except (ValueError, KeyError, AttributeError) as error:
        raise BadInput(f"{stage.source()} is not a Python notebook: {error}") from None


def create(profiles: Sequence[Profile], only: Sequence[str]) -> list[Run]:
    """A batch's runs. All are made at once, so that a resume knows of those not yet begun."""
    validate(profiles, only)
    batch = uuid.uuid4().hex[:8]
    return [Run.create(each, batch=batch, only=list(only)) for each in profiles]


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
        return run.adopt(change(run.profile, settings))
    wanted = fitting.load(name, settings)
    if not (runs := study_runs(wanted.name)):
        raise BadInput(f"{wanted.name} has no run to resume. Leave out --resume to start one.")
    return runs[0].adopt(wanted)


def _on_todays_server(run: Run) -> Run:
    """The run itself, or one with its settings if its server has changed. No run mixes two."""
    info = run.read()
    first = info.get("replaces", run.name)
    others = [other for other in every_run(run.profile.name) if other.name != run.name]
    family = [other for other in others if other.read().get("replaces", other.name) == first]
    how = provenance.server_changed(run, run.profile)
    if not how and run.records.of():
        return run
    if how:
        print(f"The run {run.name} measured another server: {how}. Its answers are not reused.")
    for other in reversed(family):
        if other.records.of() and not provenance.server_changed(other, run.profile):
            return other.adopt(run.profile)
    if not how:
        return run
    if run.profile.launches:
        print("To go on with that run, stop this one, undo the change, and resume again.")
    kept = {key: value for key, value in info.items() if key in ("batch", "only")}
    return Run.create(run.profile, replaces=first, **kept)


def _skip_reason(run: Run, stage: Experiment, only: Sequence[str]) -> str | None:
    """Why a stage is skipped. One that was begun in its notebook counts as asked for."""
    info = run.read()
    begun = info["stages"].get(stage.name, {}).get("status", "skipped") != "skipped"
    return stage.skip_reason(run.profile, begun or stage.name in (only or info.get("only", ())))


def _wanted(run: Run, only: Sequence[str]) -> list[str]:
    return list(only or run.read().get("only") or experiments.every(*run.profile.experiments))


def _left_to_do(run: Run, only: Sequence[str]) -> list[Experiment]:
    """The stages to run. One that passed is left, unless a lost server made a hole in it."""
    info = run.read()
    names = _wanted(run, only)
    stages = experiments.every(*names)
    holed = {f["stage"] for f in run.records.of("failure") if f["diagnosis"]["kind"] in LOST}
    passed = {name for name, state in info["stages"].items() if state["status"] == "passed"}
    passed -= {name for name in passed if "damaged" in Results(run, name).read()}
    done = {n for n in passed & stages.keys() if not (stages[n].outlives_its_server and n in holed)}
    left = set(names) - done
    if any(not _skip_reason(run, stages[name], only) for name in left - {REPORT}):
        left |= {name for name in done if stages[name].prepares} | ({REPORT} & set(names))
    return [stage for name, stage in stages.items() if name in left]


def execute(run: Run, only: Sequence[str] = ()) -> list[StageState]:
    """Run what is left of the named stages, or of the run's own, and return how each stands."""
    print(f"\n{'Resuming the run' if run.read()['stages'] else 'Run'} {run.name}: {run.path}")
    blocked, names = None, _wanted(run, only)
    with run.claimed():
        try:
            engines.ensure(run.profile.engine)
            provenance.pin(run)
            run.records.recover_spilled()
            left, states = _left_to_do(run, only), run.read()["stages"]
            for name, stage in experiments.every(*names).items():
                status = states.get(name, {}).get("status")
                if stage in left:
                    continue
                if name in names:
                    when = evidence.date(Results(run, name).concluded_at())
                    print(f"[{name}] passed earlier, at {when}, and is not asked again")
                elif status in NOT_PASSED and stage.blocks_a_resume and stage.blocks(run.profile):
                    blocked = f"{_stopped_by(name, status)} To go on, pass --force."
                    names.append(name)
            for stage in left:
                if stage.name == REPORT:
                    registry.release(run.key)
                    blocked = None
                if reason := _skip_reason(run, stage, only) or blocked:
                    run.update_stage(stage.name, status="skipped", reason=reason)
                    print(f"[{stage.name}] skipped. {reason}")
                    continue
                status = _execute_stage(run, stage)
                _doubt_earlier_processes(run, stage.name)
                if status not in ("passed", "skipped") and stage.blocks(run.profile):
                    blocked = _stopped_by(stage.name, status)
        finally:
            registry.release(run.key)
    states = run.read()["stages"]
    if names != [REPORT] and states.get(REPORT, {}).get("status") == "passed":
        del states[REPORT]  # a report that was built says nothing of the server
    return [state for name, state in states.items() if name in names]


def _doubt_earlier_processes(run: Run, latest: str) -> None:
    """Take back the passes of stages that asked someone else's server before it was restarted."""
    processes = {r["stage"]: r["process"] for r in run.records.of() if r.get("process")}
    if latest not in processes:
        return
    for name, state in run.read()["stages"].items():
        if state["status"] == "passed" and processes.get(name) not in (None, processes[latest]):
            reason = "The server was restarted after this stage. Ask it again, in a new run."
            run.update_stage(name, status="not judged", reason=reason, stale=True)
            print(f"[{name}] is not judged after all. {reason}")


def _stopped_by(stage: str, status: str | None) -> str:
    return f"The stage {stage} {'was not judged' if status == 'not judged' else 'failed'}."


def exit_status(states: Sequence[StageState]) -> int:
    """The exit status of a batch whose stages ended so. A stage that broke off has failed."""
    if any(state.get("bad_input") and state["status"] == "failed" for state in states):
        return BadInput.exit_status
    ended = (state["status"] for state in states)
    verdict = verdicts.together("failed" if each == "interrupted" else each for each in ended)
    if verdict == verdicts.SKIPPED:
        print("Every stage was skipped, so nothing was judged.")
    return verdicts.EXIT_STATUS[verdict]


def _execute_stage(run: Run, stage: Experiment) -> Status:
    print(f"[{stage.name}]", flush=True)
    began, results = time.monotonic(), Results(run, stage.name)
    parameters = {"profile": run.profile.name, "run": str(run.path), "keep_server": False}
    if stage.is_own:
        parameters["stage"] = stage.name
        parameters = {name: parameters[name] for name in _declared(stage) if name in parameters}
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

    kernel = jupyter.manager()
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    output.parent.mkdir(exist_ok=True)
    errors: list[Exception] = []

    options = {"kernel_name": "python3", "km": kernel, "start_timeout": 300}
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
        jupyter.end(kernel)
        worker.join(5)
        kernel.cleanup_connection_file()
        with contextlib.suppress(LabError):  # a cell may have printed a key
            if (masked := privacy.mask_notebook(book := files.read_json(output))) != book:
                files.write_json(output, masked)
    return errors[0] if errors else None
