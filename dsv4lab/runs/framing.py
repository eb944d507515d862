"""Records as a DataFrame: one row a request, with settings as further columns."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.errors import suggest
from dsv4lab.frames import Frame, columns, from_columns
from dsv4lab.runs import Run, every_run, find_run

Named = Run | str | Path
Columns = dict[str, list[Any]]


def frame(
    runs: Named | Iterable[Named] | None = None, kind: str | None = None, stage: str | None = None
) -> Frame:
    """The requests of many runs in one DataFrame, with each run's settings as columns.

    `runs` names runs, or a profile for all of its runs. By default it is every run.
    """
    chosen = list(dict.fromkeys(_find(runs)))
    whole: Columns = {}
    for run in chosen:
        num_rows = len(whole.get("run", ()))
        part = _columns_of_a_run(run, kind, stage)
        for name in whole | part:
            if name not in whole:
                whole[name] = [None] * num_rows
            whole[name] += part.get(name) or [None] * len(part.get("run", ()))
        part.clear()
    if not whole:
        warn_of_a_typo(chosen, kind, stage)
    return from_columns(whole)


def _columns_of_a_run(run: Run, kind: str | None, stage: str | None) -> Columns:
    records = Run(run.path).requests(kind, stage)  # a Run keeps its records, and this one is let go
    if not records:
        return {}
    names = {"run": [run.name] * len(records), "profile": [run.profile.name] * len(records)}
    return names | _columns(run, records, every_setting=True)


def of_records(run: Run, records: list[Any]) -> Frame:
    """Some records of one run. A setting that was varied among them is a column."""
    return from_columns(_columns(run, records, every_setting=False))


def _find(runs: Named | Iterable[Named] | None) -> list[Run]:
    if runs is None:
        return every_run()
    if isinstance(runs, Run):
        return [runs]
    if isinstance(runs, str | Path):
        return every_run(str(runs)) or [find_run(runs)]
    return [run for each in runs for run in _find(each)]


def _columns(run: Run, records: list[Any], every_setting: bool) -> Columns:
    """A setting's value is the run's, unless the stage's notebook or the record has another."""
    found = {name: [record.get(name) for record in records] for name in columns(records)}
    found.pop("settings", None)

    of_the_run = dict(_flat(run.profile.model_dump(mode="json")))
    keys = columns(record.get("settings", {}) for record in records)
    of_stages = {}
    if every_setting:
        keys += filter(profile.can_change_a_result, of_the_run)
        stages = run.read()["stages"]
        of_stages = {name: dict(_flat(stages[name].get("parameters", {}))) for name in stages}
    for key in keys:
        if key not in found:  # a column of the user's may be called name, or study
            found[key] = [of_the_run.get(key)] * len(records)

    for row, record in enumerate(records):
        changed = of_stages.get(record.get("stage"), {}) | dict(_flat(record.get("settings", {})))
        for key, value in changed.items():
            if key not in found:
                found[key] = [None] * len(records)
            found[key][row] = value
    return found


def _flat(settings: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. A list is written as text, so that pandas can group by it."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield f"{prefix}{key}", profile.written(value)
        else:
            yield f"{prefix}{key}", value


def warn_of_a_typo(runs: list[Run], kind: str | None, stage: str | None) -> None:
    """Say so when a frame is empty because no record has that kind or stage."""
    for key, wanted in (("kind", kind), ("stage", stage)):
        if wanted is None:
            continue
        known = {record[key] for run in runs for record in run.records.of() if key in record}
        if wanted not in known:
            hint = suggest(wanted, known) or f" There are: {', '.join(sorted(known)) or 'none'}."
            warnings.warn(f"No record has the {key} '{wanted}'.{hint}", stacklevel=3)
