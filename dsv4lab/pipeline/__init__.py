"""`dsv4lab run`: each notebook of a run, in order."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from dsv4lab import experiments, verdicts
from dsv4lab.errors import BadInput, suggest
from dsv4lab.experiments import REPORT, Experiment
from dsv4lab.lab import evidence
from dsv4lab.pipeline import stage as stages
from dsv4lab.pipeline.resuming import to_resume as to_resume
from dsv4lab.profile import Profile
from dsv4lab.runs import Run, StageState
from dsv4lab.runs.results import Results
from dsv4lab.server import engines, pinning, preflight, registry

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
    sections = {name for profile in profiles for name in profile.experiments}
    for name in only or [*experiments.every(), *sorted(sections)]:
        stage = experiments.runnable(name)
        if stage.is_own:
            _validate_own(stage, profiles)
        for other in sections - {*only}:
            if only and suggest(other, [stage.name], cutoff=0.8):
                experiments.runnable(other)  # it may be this stage's section, mistyped


def _validate_own(stage: Experiment, profiles: Sequence[Profile]) -> None:
    if "run" not in stages.declared_parameters(stage):
        raise BadInput(
            f"{stage.source()} needs a cell tagged 'parameters' that sets run, and must pass "
            "that to dsv4lab.open. notebooks/template.ipynb shows how."
        )
    # Only a hint: a key that the notebook never names may be mistyped.
    text = Path(str(stage.source())).read_text(encoding="utf-8")
    for key in {key for profile in profiles for key in profile.experiments.get(stage.name, ())}:
        if key not in text:
            print(f"Warning: {stage.source()} never names experiments.{stage.name}.{key}.")


def create(profiles: Sequence[Profile], only: Sequence[str]) -> list[Run]:
    """A batch's runs. All are made at once, so that a resume knows of those not yet begun."""
    validate(profiles, only)
    batch = uuid.uuid4().hex[:8]
    return [Run.create(each, batch=batch, only=list(only)) for each in profiles]


def _skip_reason(run: Run, stage: Experiment, only: Sequence[str]) -> str | None:
    """Why a stage is skipped. One that was begun in its notebook counts as asked for."""
    info = run.read()
    begun = info["stages"].get(stage.name, {}).get("status", "skipped") != "skipped"
    return stage.skip_reason(run.profile, begun or stage.name in (only or info.get("only", ())))


def _wanted(run: Run, only: Sequence[str]) -> list[str]:
    return list(only or run.read().get("only") or experiments.every(*run.profile.experiments))


def _is_done(run: Run, stage: Experiment) -> bool:
    """Whether the stage has passed, with whole results and no hole from a lost server."""
    if run.read()["stages"].get(stage.name, {}).get("status") != "passed":
        return False
    if "damaged" in Results(run, stage.name).read():
        return False
    failures = [each for each in run.records.of("failure") if each["stage"] == stage.name]
    lost_its_server = any(each["diagnosis"]["kind"] in LOST for each in failures)
    return not (stage.outlives_its_server and lost_its_server)


def _left_to_do(run: Run, only: Sequence[str]) -> list[Experiment]:
    """The stages to run. If any has work to do, the preparations and the report are made again."""
    names = _wanted(run, only)
    wanted = [stage for stage in experiments.every(*names).values() if stage.name in names]
    left = [stage for stage in wanted if not _is_done(run, stage)]
    if any(stage.name != REPORT and not _skip_reason(run, stage, only) for stage in left):
        return [each for each in wanted if each in left or each.prepares or each.name == REPORT]
    return left


def execute(run: Run, only: Sequence[str] = ()) -> list[StageState]:
    """Run what is left of the named stages, or of the run's own, and return how each stands."""
    print(f"\n{'Resuming the run' if run.read()['stages'] else 'Run'} {run.name}: {run.path}")
    names = _wanted(run, only)
    with run.claimed():
        try:
            engines.ensure(run.profile.engine)
            pinning.pin(run)
            run.records.recover_spilled()
            left = _left_to_do(run, only)
            _list_those_done(run, names, left)
            blocked = None
            for name, status in _earlier_blocks(run, names).items():
                blocked = f"{_stopped_by(name, status)} To go on, pass --force."
                names.append(name)
            _execute_stages(run, left, only, blocked)
        finally:
            registry.release(run.key)
    states = run.read()["stages"]
    if names != [REPORT] and states.get(REPORT, {}).get("status") == "passed":
        del states[REPORT]  # a report that was built says nothing of the server
    return [state for name, state in states.items() if name in names]


def _list_those_done(run: Run, names: list[str], left: list[Experiment]) -> None:
    for name, stage in experiments.every(*names).items():
        if name in names and stage not in left:
            when = evidence.date(Results(run, name).concluded_at())
            print(f"[{name}] passed earlier, at {when}, and is not asked again")


def _earlier_blocks(run: Run, names: list[str]) -> dict[str, str]:
    """The status of each stage that is left out this time, and whose failure still ends the run."""
    states = run.read()["stages"]
    blocks = {}
    for name, stage in experiments.every().items():
        status = states.get(name, {}).get("status", "")
        still_counts = stage.blocks_a_resume and stage.blocks(run.profile)
        if name not in names and status in NOT_PASSED and still_counts:
            blocks[name] = status
    return blocks


def _execute_stages(
    run: Run, left: list[Experiment], only: Sequence[str], blocked: str | None
) -> None:
    """`blocked` is the reason why nothing but the report may run, if there is one."""
    for stage in left:
        if stage.name == REPORT:
            registry.release(run.key)
            blocked = None
        if reason := _skip_reason(run, stage, only) or blocked:
            run.update_stage(stage.name, status="skipped", reason=reason)
            print(f"[{stage.name}] skipped. {reason}")
            continue
        status = stages.execute(run, stage)
        _doubt_earlier_processes(run, stage.name)
        if status not in ("passed", "skipped") and stage.blocks(run.profile):
            blocked = _stopped_by(stage.name, status)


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
