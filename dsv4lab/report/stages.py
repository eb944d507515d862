"""What the report says of one stage: its status, its finding, and what it links to."""

from dsv4lab import experiments
from dsv4lab.conclusion import Sentence, as_sentence, clip, say
from dsv4lab.experiments import Experiment
from dsv4lab.report import failures, presentation, published, statuses
from dsv4lab.report.statuses import IN_PROGRESS, INTERRUPTED, NOT_REACHED, NOT_RUN, STOPPED
from dsv4lab.report.views import FailureView, Line, StageView
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results
from dsv4lab.server import provenance
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, SKIPPED

MAX_REASON_CHARS = 300


def view(run: Run, experiment: Experiment, run_failures: list[FailureView]) -> StageView:
    """One stage of a run, whether it ran or not."""
    name = experiment.name
    info = run.read()
    state = info["stages"].get(name, {})
    stored = Results(run, name).read()
    presented = presentation.of(name)
    own_failures = [failure for failure in run_failures if failure["stage"] == name]

    status = statuses.of_stage(run, name, stored)
    if own_failures and status == NOT_RUN:  # an older run.json does not list its failures
        status = FAILED
    ran = statuses.has_run(status, stored)
    if not ran and experiment.skip_reason(run.profile, name in info.get("only", ())):
        status = SKIPPED
    elif not ran and status == SKIPPED:
        status = NOT_REACHED

    conclusion = stored["conclusion"]
    stage = StageView(
        name=name,
        title=experiment.title,
        about=presented.about,
        place=presented.place,
        leads=None if presented.leads is None else list(presented.leads),
        status=status,
        seconds=state.get("seconds"),
        reason=state.get("reason"),
        parameters=state.get("parameters") or {},
        ran=ran,
        concluded=bool(ran and conclusion and not state.get("stale")),
        stale=bool(state.get("stale")),
        damaged=stored.get("damaged"),
        conclusion=conclusion | {"facts": {}} if conclusion else None,  # facts are never shown
        exhibits=stored["exhibits"],
        finding=[],
        failures=own_failures,
        source=None,
        workload=None,
        notebook=_executed_notebook(run, experiment),
        logs=[],
    )
    if ran:
        logs = failures.logs(run, run.records.last_attempts(stage=name), status in STOPPED)
        stage["logs"] = sorted(logs - {failure["log"] for failure in own_failures})
        stage["workload"] = workload(run, name)
        stage["source"] = provenance.source(run, name).to_json()
        stage["finding"] = _finding(stage)
    return stage


def workload(run: Run, name: str) -> Sentence | None:
    """What a stage asked, after its title. A published study states its workload itself."""
    records = [] if published.is_study(run) else run.records.last_attempts(stage=name)
    if not records:
        return None
    line = presentation.of(name).workload(records)
    if not line:
        return None
    return say(
        "{stage}: {line}", stage=_translatable(experiments.every(name)[name].title), line=line
    )


def _translatable(title: str) -> Sentence:
    """A stage's title as a sentence. zh.yaml has a line for each shipped title."""
    return say(title)


def _executed_notebook(run: Run, experiment: Experiment) -> str | None:
    folder = run.path / "notebooks"
    paths = [folder / experiment.notebook]
    if experiment.number == experiments.OWN:  # it had a number, if its experiment was removed since
        numbered = sorted(folder.glob("[0-9]*.ipynb"))
        paths += [path for path in numbered if path.stem.partition("_")[2] == experiment.name]
    return next((path.stem for path in paths if path.is_file()), None)


def _finding(stage: StageView) -> list[Line]:
    """What the stage found, or why it found nothing."""
    status = stage["status"]
    title = _translatable(stage["title"])
    if status == PASSED:
        assert stage["conclusion"]
        headlines = [line for topic, line in stage["conclusion"]["headlines"]]
        return headlines or stage["conclusion"]["lines"][:1]
    if status == SKIPPED:
        return [say("The stage “{stage}” was skipped.", stage=title).to_json(), *_gaps(stage)]
    if status == NOT_JUDGED:
        return [say("The stage “{stage}” has no verdict.", stage=title).to_json(), *_gaps(stage)]
    if status == IN_PROGRESS:
        return [say("The stage “{stage}” is still running.", stage=title).to_json()]
    if status == INTERRUPTED:
        return [say("The stage “{stage}” was interrupted.", stage=title).to_json()]
    return [say("The stage “{stage}” failed.", stage=title).to_json(), *_faults(stage)]


def _faults(stage: StageView) -> list[Line]:
    """Why a stage failed: its last failure and its conclusion, or else the error that ended it."""
    lines = []
    if stage["failures"]:
        last = stage["failures"][-1]
        text = last["what"] if last["kind"] == failures.UNKNOWN else last["cause"]
        lines.append(as_sentence(text).to_json())
    conclusion = stage["conclusion"]
    if stage["concluded"] and conclusion and conclusion["verdict"] == FAILED:
        lines += conclusion["lines"][:3]
    return lines or [_reason(stage)]


def _gaps(stage: StageView) -> list[Line]:
    """Why a stage was skipped, or why it was not judged and what would settle it."""
    conclusion = stage["conclusion"]
    if stage["concluded"] and conclusion and conclusion["verdict"] == stage["status"]:
        return list(conclusion["reasons"])
    if stage["damaged"]:
        line = say("A stored file is damaged. `dsv4lab run --resume RUN` makes it again.")
        return [line.to_json()]
    if stage["status"] == NOT_JUDGED and stage["reason"]:
        return [_reason(stage)]
    return [say("Its last attempt left no conclusion. Run its notebook to the end.").to_json()]


def _reason(stage: StageView) -> Line:
    return as_sentence(clip(stage["reason"] or "", MAX_REASON_CHARS)).to_json()
