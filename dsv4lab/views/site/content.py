"""What the report says about a run, read from its folder."""

from __future__ import annotations

from collections import defaultdict

from dsv4lab import provenance
from dsv4lab.files import Json
from dsv4lab.runs import Run
from dsv4lab.stages import STAGES
from dsv4lab.studies.recall import Cell
from dsv4lab.views.exhibits import Exhibits, columns
from dsv4lab.views.site import glance

MAX_ROWS = 300
MAX_TRIALS_A_CELL = 24
# Results first, and then what they were obtained on.
READING_ORDER = (
    *("topk_sweep", "needle", "load", "tool_calls", "negative_cases"),
    *("canary", "launch", "patches", "environment", "download", "runtime_tree"),
)


def status(run: Run) -> str:
    """The report's own stage is still running when this is asked, so it does not count."""
    head = run.read()
    if head.get("published"):
        return "published"
    states = {name: s["status"] for name, s in head["stages"].items() if name != "report"}
    if "interrupted" in states.values():
        return "in progress" if run.runner() else "interrupted"
    if "failed" in states.values():
        return "failed"
    due = {s.name for s in STAGES.values() if s.name != "report" and not s.skip_reason(run.profile)}
    due = set(states) if "command" in head else due  # `needle` and `bench` have one stage
    done = {name for name, state in states.items() if state == "passed"}
    return "passed" if due <= done else "partial" if states else "not started"


def summary(run: Run) -> Json:
    """Everything but the exhibits' content."""
    head, stages = run.read(), []
    for name, stage in STAGES.items():
        state = head["stages"].get(name)
        if name != "report" and (state or not head.get("published")):
            state = state or {"status": "skipped" if stage.skip_reason(run.profile) else "not run"}
            if state["status"] == "interrupted" and run.runner():
                state = state | {"status": "in progress"}
            executed = run.path / "notebooks" / stage.notebook
            stages.append(
                {"name": name, "title": stage.title, **state}
                | {"notebook": executed.stem if executed.is_file() else None}
                | Exhibits(run, name).read()
            )
    said = {"advice": glance.advice, "failures": glance.failures, "bottlenecks": glance.bottlenecks}
    return {
        "name": run.name,
        "title": head.get("published", {}).get("title") or run.profile.name,
        "about": run.profile.about,
        "created": head["created"][:16].replace("T", " "),
        "published": head.get("published"),
        "status": status(run),
        "source": provenance.source(run).to_json(),
        "stages": stages,
        "gates": glance.gates(run),
        "command": None if head.get("published") else glance.command(run),
        **{key: [line.to_json() for line in lines(run)] for key, lines in said.items()},
    }


def exhibit(run: Run, stage: str, entry: Json) -> Json:
    """An exhibit with its content."""
    exhibits = Exhibits(run, stage)
    if entry["kind"] == "text":
        return entry | {"text": exhibits.path(entry, "txt").read_text(encoding="utf-8")}
    if entry["kind"] == "figure":
        return entry
    return entry | {"rows": exhibits.rows_of(entry)}


def laid_out(exhibit: Json) -> Json:
    if exhibit["kind"] == "trials":
        return exhibit | {"matrices": _matrices(exhibit["rows"], exhibit["by"])}
    if exhibit["kind"] == "table":
        return exhibit | {"columns": columns(exhibit["rows"]), "shown": exhibit["rows"][:MAX_ROWS]}
    return exhibit


def _matrices(trials: list[Json], by: str) -> list[Json]:
    arms: Json = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for trial in trials:
        arms[trial.get("arm", "")][trial[by]][trial["target_tokens"]].append(trial)
    return [
        {
            "arm": arm,
            "lengths": sorted({length for row in rows.values() for length in row}),
            "rows": {
                name: {n: _cell(group) for n, group in row.items()} for name, row in rows.items()
            },
        }
        for arm, rows in arms.items()
    ]


def _cell(trials: list[Json]) -> Json:
    cell = Cell(trials)
    misses_first = sorted(trials, key=lambda trial: trial["outcome"] == "pass")
    return {
        "state": "miss" if cell.missed else "pass" if cell.clean() else "open",
        "trials": misses_first[:MAX_TRIALS_A_CELL],
        "more": max(len(trials) - MAX_TRIALS_A_CELL, 0),
        "judged": cell.judged,
        **cell.row(),
    }
