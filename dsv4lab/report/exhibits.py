"""A stage's tables, figures and trials, as the report shows them."""

from typing import Any

from dsv4lab import experiments, profile
from dsv4lab.base.files import Json
from dsv4lab.base.typed import values
from dsv4lab.client import prompts
from dsv4lab.client.reply import MAX_STORED_CHARS
from dsv4lab.conclusion import clip, say
from dsv4lab.experiments import load, needle, rates
from dsv4lab.experiments.needle.reading import TRIAL_COLUMNS
from dsv4lab.experiments.stats import Cell, cold, grouped
from dsv4lab.frames import columns
from dsv4lab.report import failures, presentation, published, redrawn, summary
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results, stored_rows
from dsv4lab.server import provenance

OPENED = 12  # of a cell's trials
PLACE = ("arm", "value", "target_tokens", "depth", "repeat", "key")
ASKED_WITH = ("task", "style", "language", "max_tokens", "seed")
CHECKS = "table-stage_checks"
CELL_MARKS = {"pass": "✓", "miss": "✗", "open": "?"}
CHECK_COLUMNS = ("verdict", "planned", "judged", "reason")
REQUEST_COLUMNS = ("kind", "target_tokens", "case", "outcome", "seconds", "ttft_s", "error")


def of(run: Run, stage: Json) -> list[Json]:
    """The exhibits with their content. A stage that did not end shows its stored requests first."""
    found = Results(run, stage["name"]).intact(stage["exhibits"])
    supporting = stage["leads"] is not None
    for each in (each for each in found if each["kind"] in ("table", "text") and supporting):
        each["folded"] = each["file"] not in stage["leads"]
    if stage.get("stale") or stage.get("damaged") or not stage["conclusion"]:
        found = [*_stored(run, stage["name"]), *found]
    if stage["concluded"] and not stage.get("damaged") and "published" not in run.read():
        found += checks(stage["conclusion"])
    return found


def checks(conclusion: Json) -> list[Json]:
    """The table of the checks that decided a stage's verdict. An older run has none."""
    rows = [
        {"check": check["name"], **{name: check[name] for name in CHECK_COLUMNS}}
        for check in conclusion["checks"]
    ]
    title = say("The checks behind the verdict").to_json()
    entry = {"kind": "table", "file": CHECKS, "title": title, "folded": True, "badged": "verdict"}
    return [entry | {"rows": rows}] if rows else []


def images(run: Run, stage: str, entry: Json, code: str) -> dict[str, bytes]:
    """A figure's PNG and SVG in a language. Empty if it has none in Chinese."""
    results, mark = Results(run, stage), "" if code == "en" else f"{code}."
    if code == "zh" and not results.path(entry, "zh.svg").is_file():
        return redrawn.in_chinese(results, entry)
    return {kind: results.path(entry, mark + kind).read_bytes() for kind in ("png", "svg")}


def _table(kind: str, name: str, title: Any, rows: list[Json], **more: Any) -> list[Json]:
    entry = {"kind": kind, "file": f"{kind}-{name}", "title": title.to_json(), **more}
    return [entry | {"rows": stored_rows(rows)}] if rows else []


def _stored(run: Run, stage: str) -> list[Json]:
    asked = [
        r
        for r in run.records.last_attempts(stage=stage)
        if r["kind"] not in experiments.helper_kinds()
    ]
    trials = cold([record for record in asked if record["kind"] == "needle"])
    names = [name for name in ("arm", "value") if any(r.get(name) for r in trials)]
    rows = [{name: r.get(name) for name in (*names, *TRIAL_COLUMNS)} for r in trials]
    by = "value" if "value" in names else "depth"
    found = _table("trials", "stored", say("Trials that were stored"), rows, by=by)
    for kind, shown in (("load", load.COLUMNS), ("rate", rates.COLUMNS)):
        rows = load.figures([record for record in asked if record["kind"] == kind], shown)
        found += _table("table", f"stored-{kind}", say("Levels that were stored"), rows)
    others = [r for r in asked if "outcome" in r and r["kind"] not in ("needle", "load", "rate")]
    names = [name for name in REQUEST_COLUMNS if any(r.get(name) is not None for r in others)]
    rows = [
        {n: r.get(n) for n in names} | {"answer": clip(r.get("answer") or "", 200)} for r in others
    ]
    title = say("Requests that were stored")
    return found + _table("table", "stored", title, rows, folded=bool(found))


def beside(run: Run, stage: Json, studies: list[str]) -> list[Json]:
    """A published figure to show beside the run's own, never without how the two differ."""
    name = stage["name"]
    pair = presentation.of(name).beside
    if not pair or "published" in run.read() or f"published-{pair.study}" not in studies:
        return []
    file = f"figure-{pair.figure}"
    if stage.get("damaged") or all(entry["file"] != file for entry in stage["exhibits"]):
        return []
    ours = summary.facts(run, [name], name)
    theirs = summary.facts(published.run(pair.study), [])
    rows = [
        {"what": own["what"], "measured": own["value"], "published": other["value"]}
        for own, other in zip(ours, theirs, strict=False)
    ]
    images = {"measured": f"{name}/{file}", "published": f"../published-{pair.study}/{name}/{file}"}
    title = say("Beside the published study")
    return _table("table", "contrast", title, rows, folded=True, pair=images)


def laid_out(run: Run, stage: str, exhibit: Json) -> Json:
    """A table with its columns, or trials with a matrix for each arm."""
    if exhibit["kind"] != "trials":
        return exhibit | {"columns": columns(exhibit.get("rows", ()))}
    missed = [r for r in run.records.last_attempts("needle", stage) if r["outcome"] != "pass"]
    records, matrices = grouped(missed, *PLACE), []
    for (arm,), trials in grouped(exhibit["rows"], "arm").items():
        rows: Json = {}
        for (name, length), group in grouped(trials, exhibit["by"], "target_tokens").items():
            rows.setdefault(name, {})[length] = _cell(run, group, records)
        lengths = sorted({trial["target_tokens"] for trial in trials})
        shown = [{"name": n, "cells": [row.get(at) for at in lengths]} for n, row in rows.items()]
        matrices.append({"arm": arm, "lengths": lengths, "rows": shown})
    return exhibit | {"matrices": matrices}


def _cell(run: Run, trials: list[Json], records: dict[Any, list[Any]]) -> Json:
    cell, shown = Cell(trials), []
    for trial in sorted(trials, key=lambda trial: trial["outcome"] == "pass")[:OPENED]:
        answer = trial.get("error") or trial.get("answer") or ""
        brief = trial.get("near_miss") or needle.quoted(answer, 60)[1:-1]
        said = {"brief": brief, "whole": answer if answer.strip() != brief else ""}
        said["stored_in_part"] = len(answer) == MAX_STORED_CHARS
        stored = [] if trial["outcome"] == "pass" else records.get(tuple(map(trial.get, PLACE)), [])
        shown.append(trial | said | (_asked(run, stored[-1]) if stored else {}))
    is_garbled = any(trial.get("flaw") for trial in trials)
    look = "miss" if cell.missed or is_garbled else "pass" if cell.clean() else "open"
    label = [CELL_MARKS[look], *cell.label.split("\n")]
    return {"look": look, "label": label, "trials": shown, "more": len(trials) > OPENED}


def _asked(run: Run, record: Any) -> Json:
    """A missed trial's settings, its needle and question, and the names of its prompt and log."""
    if not set(ASKED_WITH) <= record.keys():  # a published one
        return {}
    settings = {f"model.overrides.{key}": v for key, v in run.profile.model.overrides.items()}
    swept = str(profile.value(run.profile, "topk_sweep.key"))
    if "value" in record:
        settings[swept] = values.infer(values.Bare(record["value"]))
    settings |= provenance.settings_of(run, [record])[0]
    if "value" in record:  # the swept key is listed once
        settings.pop(f"model.overrides.{swept}", None)
    settings |= {f"needle.{name}": record[name] for name in ASKED_WITH}
    place = {name: record[name] for name in ("seed", "depth", "repeat")}
    place["tokens"] = record["target_tokens"]
    task = prompts.draw_task(record["task"], record["language"], record["style"], **place)
    kept = run.path / "prompts" / (record.get("prompt_file") or "")
    is_kept = kept.parent == run.path / "prompts" and kept.is_file() and not kept.is_symlink()
    return {
        "settings": [f"{key}={profile.written(value)}" for key, value in settings.items()],
        "sentence": record.get("sentence") or "".join(task.needles).strip(),
        "question": record.get("question") or task.question,
        "prompt": record["prompt_file"] if is_kept else None,
        "log": failures.log_of(run, record),
    }
