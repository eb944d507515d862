"""Every failure of a run that nobody asked for, with its cause, lines, fix and log."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import clip, say
from dsv4lab.experiments import stats
from dsv4lab.report.views import FailureView
from dsv4lab.runs import Run
from dsv4lab.runs.records import UNANSWERED, Failure
from dsv4lab.runs.results import Results
from dsv4lab.tools.diagnosis import KINDS, Diagnosis, diagnose_request
from dsv4lab.verdicts import FAILED

UNKNOWN = "unknown"  # the kind of a failure that the diagnosis does not know
DIAGNOSED = 5  # of a stage's different errors
UNPLANNED = "unplanned"  # the `result` of such a failure, in the table of negative cases


def unplanned(run: Run) -> list[Failure]:
    """The stored failures that no negative case provoked. Those that are alike count as one."""
    stored = [failure for failure in run.records.of("failure") if not failure["planned"]]
    stages = {failure["stage"] for failure in stored}
    dropped = {stage: Results(run, stage).fact("no_longer_asked") or () for stage in stages}
    alike: dict[str, Failure] = {}
    for failure in stored:
        stage = failure["stage"]
        if failure.get("of_request") in dropped[stage]:
            continue
        likeness = files.digest(stage, failure["settings"], failure["diagnosis"]["kind"])
        if likeness not in alike:
            name = f"{stage} {len(alike) + 1}"
            alike[likeness] = failure | {"name": name, "result": UNPLANNED, "times": 0}
        alike[likeness]["times"] += 1
    return list(alike.values())


def of(run: Run) -> list[FailureView]:
    """The run's failures, as a page shows them. Those that a restart overcame are listed too."""
    views = [
        _view(run, stored["stage"], stored, stored["diagnosis"], stored["what"], stored["times"])
        for stored in unplanned(run)
    ]
    explained = {view["stage"] for view in views}
    for stage, state in run.read()["stages"].items():
        if state["status"] == FAILED and stage not in explained:  # a load test stores no failure
            requests = [r for r in run.records.last_attempts(stage=stage) if "outcome" in r]
            views += _of_unanswered(run, stage, requests)
            views += _of_wrong_answers(run, stage, requests)
    return views


def _of_unanswered(run: Run, stage: str, requests: list[Any]) -> list[FailureView]:
    """One failure for each kind of error that left requests with no answer."""
    by_error = stats.grouped((r for r in requests if r["outcome"] in UNANSWERED), "error")
    by_kind: dict[str, FailureView] = {}
    for alike in list(by_error.values())[:DIAGNOSED]:
        first = alike[0]
        diagnosis = diagnose_request(first, log_file(run, log_of(run, first)))
        if diagnosis.kind not in by_kind:
            what = say("A request got no answer.")
            by_kind[diagnosis.kind] = _view(run, stage, first, asdict(diagnosis), what, times=0)
        by_kind[diagnosis.kind]["times"] += len(alike)
    return list(by_kind.values())


def _of_wrong_answers(run: Run, stage: str, requests: list[Any]) -> list[FailureView]:
    """One failure for all the wrong answers, if there are any."""
    wrong = [r for r in requests if r["outcome"] != "done" and stats.is_right(r) is False]
    if not wrong:
        return []
    lines = [f"{r.get('key') or r['kind']} -> {clip(r['answer'], 200)!r}" for r in wrong[:3]]
    fix = say("To find the condition, run `dsv4lab canary` and `dsv4lab audit`.")
    diagnosis = Diagnosis("wrong_answer", {}, lines, fix)
    return [_view(run, stage, wrong[0], asdict(diagnosis), "", len(wrong))]


def _view(run: Run, stage: str, record: Any, diagnosis: Json, what: str, times: int) -> FailureView:
    lines = [*diagnosis["evidence"], diagnosis.get("exception"), diagnosis.get("frame")]
    return FailureView(
        stage=stage,
        kind=diagnosis["kind"],
        cause=KINDS.get(diagnosis["kind"], KINDS[UNKNOWN]).cause,
        what=what,
        times=times,
        settings=record.get("settings", {}) | diagnosis["figures"],
        lines=list(dict.fromkeys(filter(None, lines))) or record.get("excerpt", []),
        fix=diagnosis["fix"],
        log=log_of(run, record),
    )


def log_file(run: Run, name: str | None) -> Path | None:
    """A server's log. One that another run started lies in that run's folder."""
    if not name:
        return None
    for folder in (run.path, *run.path.parent.iterdir()):
        path = folder / "logs" / Path(name).name
        if path.is_file() and not path.is_symlink():
            return path
    return None


def log_of(run: Run, record: Any) -> str | None:
    """The name of the log that has this failure or request, if there is one."""
    launches = [r for r in run.records.of("launch") if r["start"] == record.get("start")]
    server = launches[0] if launches else run.read().get("served_by", {})
    path = log_file(run, record.get("log") or server.get("log"))
    return path.name if path else None


def logs(run: Run, records: list[Any], stopped: bool) -> set[str]:
    """The logs of a stage's provoked failures, and if it `stopped`, that of its last request."""
    shown = [record for record in records if record["kind"] == "case"]
    if stopped:
        shown += [record for record in records if "start" in record][-1:]
    names = {log_of(run, record) for record in shown}
    return {name for name in names if name}
