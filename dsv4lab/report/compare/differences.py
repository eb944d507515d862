"""What was changed between two runs. What only one of them recorded is no change."""

from typing import Any

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.report import summary
from dsv4lab.runs import Run
from dsv4lab.server.external import STARTED_KEY


def _machine(run: Run) -> Json | None:
    info = run.read()
    study = {k: v for k, v in info.get("published", {}).items() if k in ("hardware", "engine")}
    return (info.get("machine") or {}) | study or None


def _served(run: Run) -> Json | None:
    info = run.read()
    name = info.get("served_model") or info.get("published", {}).get("model")
    return {"served model": name} if name else None


def _variables(run: Run) -> Json | None:
    report = run.path / "env_report.json"
    if not report.exists():
        return None
    return {f"${name}": value for name, value in files.read_json(report)["variables"].items()}


def _surroundings(run: Run) -> Json | None:
    found = run.read().get("surroundings", {})
    return {name: text for name, text in found.items() if name != STARTED_KEY} or None


def _patches(run: Run) -> Json | None:
    overlay = summary.overlay(run)
    if overlay is None:
        return None
    return {file["path"]: f"{file['patches']} ({file['sha256'][:8]})" for file in overlay}


def _settings(first: Run, second: Run) -> dict[str, tuple[Any, Any]]:
    """The settings that differ, with those that a notebook was given."""
    old, new = (profile.change(run.profile, summary.parameters(run)) for run in (first, second))
    return {key: pair for key, pair in profile.differences(old, new).items() if key != "about"}


RECORDED = {
    "the hardware and versions": ("environment", _machine),
    "the served model": ("environment", _served),
    "the environment report": ("environment", _variables),
    "exported variables and edited source": ("environment", _surroundings),
    "the patches": ("patches", _patches),
}


def changes(first: Run, second: Run) -> list[Json]:
    """What differs in the settings, the environment and the patches."""
    found = {("settings", key): pair for key, pair in _settings(first, second).items()}
    for area, read in RECORDED.values():
        old, new = read(first), read(second)
        if old is None or new is None:
            continue
        for key in old | new:
            # A variable or a patch that is absent was not set. Anything else was not recorded.
            if (key in old and key in new) or key.startswith("$") or area == "patches":
                found[area, key] = old.get(key), new.get(key)
    return [
        {"area": area, "what": key, "first": before, "second": after}
        for (area, key), (before, after) in found.items()
        if before != after
    ]


def unrecorded(first: Run, second: Run) -> list[str]:
    """What only one of the runs recorded, so that a change in it cannot be seen."""
    return [
        name
        for name, (_, read) in RECORDED.items()
        if (read(first) is None) != (read(second) is None)
    ]
