"""A published study as a run, put through the same analysis and figures as a measured one."""

import datetime
import functools
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import AfterValidator, BeforeValidator, Field

from dsv4lab import experiments, workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, as_sentence
from dsv4lab.errors import BadInput, suggest
from dsv4lab.lab import Lab
from dsv4lab.profile import from_json
from dsv4lab.profile.fields import Count, Depth, Loose, Positive, Tokens
from dsv4lab.report import presentation
from dsv4lab.report.forms import Form, Names, read_form
from dsv4lab.runs import FORMAT, Run, RunInfo
from dsv4lab.tools.diagnosis import KINDS
from dsv4lab.verdicts import FAILED, PASSED

FOLDER = Path(__file__).parent / "studies"
FACTS = ("credit", "title", "hardware", "model", "engine", "workload")
OTHERS = "other_results"  # the stage of a study's own tables
Amount = Annotated[float, Field(gt=0)]
Outcome = Literal["pass", "wrong"]
Topic = Literal["problems", "patches", "correctness", "bottlenecks", "reproduce"]


def _known_kind(kind: str) -> str:
    if kind not in KINDS:
        raise ValueError(f"no kind of failure is '{kind}'.{suggest(kind, KINDS)}")
    return kind


def _day(given: object) -> datetime.date:
    try:
        return datetime.date.fromisoformat(str(given))
    except ValueError:
        raise ValueError("write it as year-month-day, such as 2026-09-01") from None


class Gate(Form):
    check: str
    seconds: Amount | None = None
    outcome: Outcome


class Arm(Form):
    key: str = ""
    profiled: Positive | None = None
    needles: Annotated[
        list[tuple[Positive, Tokens, Depth | None, Outcome, Amount | None, str | None]],
        Field(min_length=1),
    ]
    timings: list[tuple[Positive, Tokens, Positive, Amount]] | None = None


class Case(Form):
    name: str
    kind: Annotated[str, AfterValidator(_known_kind)]
    settings: dict[str, Loose] | None = None
    figures: dict[str, Loose] | None = None


class Bfcl(Form):
    low: Count
    high: Count
    total: Positive


class Study(Form):
    """A study's file. docs/report.md explains it."""

    credit: str
    title: str
    date: Annotated[datetime.date, BeforeValidator(_day)]
    hardware: str
    model: str
    engine: str
    workload: str
    finding: str | None = None
    notes: dict[Topic, Names] | None = None
    environment: dict[str, str] | None = None
    flags: dict[str, str] | None = None
    startup: list[dict[str, Loose]] | None = None
    gates: list[Gate] | None = None
    own_topk: Positive | None = None
    arms: dict[str, Arm] | None = None
    load: list[tuple[Positive, Amount, Amount, Amount]] | None = None
    other_results: dict[str, str] | None = None
    bfcl: Bfcl | None = None
    negative_cases: list[Case] | None = None
    tables: dict[str, list[dict[str, Loose]]] | None = None


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def _read(path: Path) -> Json:
    return read_form(Study, path).model_dump(mode="json", exclude_none=True)


@functools.cache
def load(name: str) -> Json:
    """The file of a study that ships."""
    return _read(FOLDER / f"{name}.yaml")


def run(name: str) -> Run:
    """The run of a study that ships."""
    return _made(name, load(name))


def from_file(path: Path) -> Run:
    """The run of anyone's study. It is named after its file."""
    name = re.sub(r"\W+", "-", path.stem).strip("-")[:50] or "study"
    if name in names():
        raise BadInput(f"{path} has the name of a study that ships. Rename the file.")
    return _made(name, _read(path) | {"file": str(path.resolve())})


def _made(name: str, study: Json) -> Run:
    """It is made once for each version of the study and of the workbench, in the cache."""
    version = files.digest(workspace.code_digest(), study)
    made = Run(workspace.cache() / "published" / version / f"published-{name}")
    made.path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(made.path.with_suffix(".lock")):
        if not (made.path / ".done").exists():
            shutil.rmtree(made.path, ignore_errors=True)
            _fill(made, name, study)
            (made.path / ".done").touch()
    return made


def _fill(made: Run, name: str, study: Json) -> None:
    settings = from_json({"name": name, "engine": {"kind": "external"}}, name)
    created, facts = f"{study['date']}T00:00:00+00:00", {fact: study[fact] for fact in FACTS}
    info = RunInfo(format=FORMAT, created=created, profile=settings.model_dump(), stages={}, seed=0)
    info.update({"published": facts, "notes": study.get("notes", {})})
    if "file" in study:
        info["file"] = study["file"]
    files.write_json(made.path / "run.json", info)
    for experiment in experiments.every().values():
        lab = Lab(made, settings, experiment.name)
        if conclusion := presentation.of(experiment.name).published(lab, study):
            lab.results.conclude(_as_stated(conclusion))
    others, tables = Lab(made, settings, OTHERS), study.get("tables", {})
    if unshown := "load" not in study and study.get("other_results"):
        tables = {"Other results": [{"what": k, "value": v} for k, v in unshown.items()]} | tables
    for title, rows in tables.items():
        others.table(title.lower(), title, rows)
    if tables or "finding" in study:
        lines = [as_sentence(study["finding"])] if "finding" in study else []
        conclusion = Conclusion(lines, headlines=[("Finding", line) for line in lines])
        others.results.conclude(_as_stated(conclusion))


def _as_stated(conclusion: Conclusion) -> Conclusion:
    """A study's figures are all that there is. No reader can ask its server for more."""
    judged = [check for check in conclusion.checks if check.verdict in (PASSED, FAILED)]
    return replace(conclusion, checks=judged or [presentation.PUBLISHED])
