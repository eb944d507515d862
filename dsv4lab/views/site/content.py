"""What the report says about a run, read from its folder."""

from __future__ import annotations

import json
from collections import defaultdict

from dsv4lab import provenance
from dsv4lab.files import Json
from dsv4lab.runs import Run
from dsv4lab.stages import STAGES
from dsv4lab.studies.recall import Cell
from dsv4lab.views.exhibits import Exhibits, columns

MAX_ROWS = 300
MAX_TRIALS_A_CELL = 24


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
    due = [s.name for s in STAGES.values() if s.name != "report" and not s.skip_reason(run.profile)]
    return "passed" if set(due) <= states.keys() else "partial"


def summary(run: Run) -> Json:
    """What the index needs. The exhibits are named, and not yet read."""
    head = run.read()
    stages = []
    for name, stage in STAGES.items():
        if name in head["stages"] and name != "report":
            executed = run.path / "notebooks" / stage.notebook
            stages.append(
                {"name": name, "title": stage.title, **head["stages"][name]}
                | {"notebook": executed.stem if executed.is_file() else None}
                | Exhibits(run, name).read()
            )
    return {
        "name": run.name,
        "title": head.get("published", {}).get("title") or run.profile.name,
        "about": run.profile.about,
        "created": head["created"][:16].replace("T", " "),
        "published": head.get("published"),
        "status": status(run),
        "source": provenance.source(run).to_json(),
        "stages": stages,
    }


def exhibit(run: Run, stage: str, entry: Json) -> Json:
    """An exhibit with its content."""
    stem = Exhibits(run, stage).folder / entry["file"]
    if entry["kind"] == "text":
        return entry | {"text": stem.with_suffix(".txt").read_text(encoding="utf-8")}
    if entry["kind"] == "figure":
        return entry
    rows = json.loads(stem.with_suffix(".json").read_bytes())["rows"]
    if entry["kind"] == "trials":
        return entry | {"rows": rows, "matrices": _matrices(rows, entry["by"])}
    return entry | {"rows": rows, "columns": columns(rows), "shown": rows[:MAX_ROWS]}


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
