"""Every failure of a run that nobody asked for, with its cause, lines, fix and log."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import clip, say
from dsv4lab.experiments import stats
from dsv4lab.runs import Run
from dsv4lab.runs.records import UNANSWERED, Failure
from dsv4lab.runs.results import Results
from dsv4lab.tools.diagnosis import KINDS, Diagnosis, diagnose_request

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


def log_file(run: Run, name: str | None) -> Path | None:
    """A server's log. One that another run started lies in that run's folder."""
    folders = (run.path, *run.path.parent.iterdir()) if name else ()
    paths = (folder / "logs" / Path(str(name)).name for folder in folders)
    return next((path for path in paths if path.is_file() and not path.is_symlink()), None)


def log_of(run: Run, record: Any) -> str | None:
    """The name of the log that has this failure or request, if there is one."""
    launched = [r["log"] for r in run.records.of("launch") if r["start"] == record.get("start")]
    name = record.get("log") or (*launched, run.read().get("served_by", {}).get("log"))[0]
    return path.name if (path := log_file(run, name)) else None


def logs(run: Run, records: list[Any], stopped: bool) -> Iterator[str]:
    """The logs of a stage's provoked failures, and if it `stopped`, that of its last request."""
    last = [record for record in records if "start" in record][-1:] if stopped else []
    shown = [record for record in records if record["kind"] == "case" or record in last]
    return filter(None, (log_of(run, record) for record in shown))


def _shown(run: Run, stage: str, record: Any, what: Any, found: Json, times: int = 1) -> Json:
    lines = [*found["evidence"], found.get("exception"), found.get("frame")]
    return {
        "stage": stage,
        "kind": found["kind"],
        "cause": KINDS.get(found["kind"], KINDS["unknown"]).cause,
        "what": what,
        "times": times,
        "settings": record.get("settings", {}) | found["figures"],
        "lines": list(dict.fromkeys(filter(None, lines))) or record.get("excerpt", []),
        "fix": found["fix"],
        "log": log_of(run, record),
    }


def _from_requests(run: Run, stage: str) -> Iterator[Json]:
    """The failures of a failed stage that stored none, as a load test does."""
    asked = [r for r in run.records.last_attempts(stage=stage) if "outcome" in r]
    errors = stats.grouped((r for r in asked if r["outcome"] in UNANSWERED), "error")
    kinds: dict[str, Json] = {}
    for first, *others in list(errors.values())[:DIAGNOSED]:
        found = asdict(diagnose_request(first, log_file(run, log_of(run, first))))
        shown = _shown(run, stage, first, "A request got no answer.", found, 0)
        kinds.setdefault(found["kind"], shown)["times"] += 1 + len(others)
    yield from kinds.values()
    if wrong := [r for r in asked if r["outcome"] != "done" and stats.is_right(r) is False]:
        lines = [f"{r.get('key') or r['kind']} -> {clip(r['answer'], 200)!r}" for r in wrong[:3]]
        found = asdict(
            Diagnosis(
                "wrong_answer",
                {},
                lines,
                say("To find the condition, run `dsv4lab canary` and `dsv4lab audit`."),
            )
        )
        yield _shown(run, stage, wrong[0], "", found, len(wrong))


def of(run: Run) -> list[Json]:
    """Failures that are alike count as one. Those that a restart overcame are listed too."""
    met = unplanned(run)
    found = [_shown(run, f["stage"], f, f["what"], f["diagnosis"], f["times"]) for f in met]
    told = {failure["stage"] for failure in found}
    for name, state in run.read()["stages"].items():
        if state["status"] == "failed" and name not in told:
            found += _from_requests(run, name)
    return found
