"""One word for how a stage or a whole run went. docs/report.md explains the words."""

from collections.abc import Iterable
from typing import cast

from dsv4lab import experiments, verdicts
from dsv4lab.base.files import Json
from dsv4lab.experiments import REPORT
from dsv4lab.report import published
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, SKIPPED, Verdict

# Besides the verdicts
INTERRUPTED = "interrupted"
IN_PROGRESS = "in progress"
NOT_RUN = "not run"
NOT_REACHED = "not reached"  # an earlier stage failed
NOT_STARTED = "not started"
PARTIAL = "partial"  # what ran has passed, and more is due
PUBLISHED = "published"

STOPPED = (FAILED, INTERRUPTED, IN_PROGRESS)
WORST_FIRST = (FAILED, NOT_JUDGED, INTERRUPTED, IN_PROGRESS, NOT_STARTED, SKIPPED, PARTIAL, PASSED)
MARKS = {PASSED: "✓", FAILED: "✗", NOT_JUDGED: "?", SKIPPED: "–", INTERRUPTED: "!", "mixed": "~"}


def is_empty(run: Run) -> bool:
    """Whether the run holds no stage, request or failure."""
    if published.is_study(run) or run.read()["stages"].keys() - {REPORT}:
        return False
    return all(record["kind"] == "launch" for record in run.records.of())


def of_stage(run: Run, name: str, stored: Json) -> str:
    """A stage's status, given its `stored` results. To pass, these must be whole and its latest."""
    info = run.read()
    state = info["stages"].get(name)
    if state is None:
        if name not in _with_a_failure(run):
            return NOT_RUN
        # A request failed in a notebook that has not concluded. One of the user's fails no study.
        is_aside = info["stages"] and name not in experiments.every()
        return NOT_JUDGED if is_aside else FAILED
    if state["status"] == INTERRUPTED:
        return IN_PROGRESS if run.runner() else INTERRUPTED
    if state["status"] != PASSED:
        return state["status"]
    if state.get("stale") or stored.get("damaged") or not stored["conclusion"]:
        return NOT_JUDGED
    return str(stored["conclusion"]["verdict"])


def has_run(status: str, stored: Json) -> bool:
    """Whether a stage ran. One that found that none of its checks applies is skipped, but ran."""
    if status == SKIPPED and stored["conclusion"]:
        return bool(stored["conclusion"]["verdict"] == SKIPPED)
    return status not in (SKIPPED, NOT_RUN)


def of_run(run: Run) -> str:
    """A run's status. The report's own stage does not count, as it is still running."""
    if published.is_study(run):
        return PUBLISHED
    ran = _of_stages_that_ran(run)
    if not ran:
        return NOT_STARTED
    if IN_PROGRESS in ran.values():
        return IN_PROGRESS
    verdict = verdicts.together(cast(Iterable[Verdict], ran.values()))
    if verdict != FAILED and INTERRUPTED in ran.values():
        return INTERRUPTED
    if verdict != PASSED:
        return verdict
    if "command" in run.read():  # a command such as `bench` has only one stage
        return PASSED
    stages = experiments.every(*run.profile.experiments)
    due = {name for name, stage in stages.items() if not stage.skip_reason(run.profile)}
    return PASSED if due - {REPORT} <= ran.keys() else PARTIAL


def _with_a_failure(run: Run) -> set[str]:
    """The stages that met a failure which nobody asked for."""
    return {stage for stage, _ in run.read().get("unplanned", ())}


def _of_stages_that_ran(run: Run) -> dict[str, str]:
    ran = {}
    for name in {*run.read()["stages"], *_with_a_failure(run)} - {REPORT}:
        stored = Results(run, name).read()
        status = of_stage(run, name, stored)
        if has_run(status, stored):
            ran[name] = status
    return ran
