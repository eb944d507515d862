"""A published study: someone else's figures, kept in the form of a run.

A study's file is made into a run's folder, in the cache. So its figures go through the same
analysis, pages, articles and `compare` as measured ones. Such a run differs in these ways, and
`is_study` tells which kind a run is:

- It has only the stages for which the study gives figures.
- It has no status and no checks of its own, since nobody can ask its server for more.
- Its model, hardware, engine and workload are as its author states them: see `facts`.
- It has no profile to name, and no command or bundle that would repeat it.
"""

import functools
import re
import shutil
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, as_sentence
from dsv4lab.errors import BadInput
from dsv4lab.lab import Lab
from dsv4lab.profile import from_json
from dsv4lab.report import presentation
from dsv4lab.report.forms import read_form
from dsv4lab.report.study_form import Study
from dsv4lab.runs import FORMAT, Run, RunInfo
from dsv4lab.verdicts import FAILED, PASSED

FOLDER = Path(__file__).parent / "studies"
FACTS = ("credit", "title", "hardware", "model", "engine", "workload")
OWN_TABLES = "other_results"  # the stage that holds a study's own tables


def is_study(run: Run) -> bool:
    """Whether the run is a published study, and was not measured by the workbench."""
    return "published" in run.read()


def facts(study: Run) -> dict[str, str]:
    """What a study says of itself, by the names in FACTS."""
    return study.read()["published"]


def file_of(study: Run) -> Path | None:
    """The file that a study was read from. None for one that ships."""
    path = study.read().get("file")
    return Path(path) if path else None


def names() -> list[str]:
    """The studies that ship."""
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def run_name(name: str) -> str:
    return f"published-{name}"


@functools.cache
def load(name: str) -> Json:
    """The file of a study that ships."""
    return _read(FOLDER / f"{name}.yaml")


def run(name: str) -> Run:
    """The run of a study that ships."""
    return _cached_run(name, load(name))


def from_file(path: Path) -> Run:
    """The run of anyone's study. It is named after its file."""
    name = re.sub(r"\W+", "-", path.stem).strip("-")[:50] or "study"
    if name in names():
        raise BadInput(f"{path} has the name of a study that ships. Rename the file.")
    return _cached_run(name, _read(path) | {"file": str(path.resolve())})


def _read(path: Path) -> Json:
    return read_form(Study, path).model_dump(mode="json", exclude_none=True)


def _cached_run(name: str, study: Json) -> Run:
    """A study's run. It is made once for each version of the study and of the workbench."""
    version = files.digest(workspace.code_digest(), study)
    folder = workspace.cache() / "published" / version / run_name(name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / ".done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _fill(Run(folder), name, study)
            (folder / ".done").touch()
    return Run(folder)


def _fill(new: Run, name: str, study: Json) -> None:
    """Write the run. Each experiment makes its own stage from the study's figures."""
    profile = from_json({"name": name, "engine": {"kind": "external"}}, name)
    info = RunInfo(
        format=FORMAT,
        created=f"{study['date']}T00:00:00+00:00",
        profile=profile.model_dump(),
        stages={},
        seed=0,
        published={fact: study[fact] for fact in FACTS},
        notes=study.get("notes", {}),
    )
    if "file" in study:
        info["file"] = study["file"]
    files.write_json(new.path / "run.json", info)
    for presented in presentation.every():
        lab = Lab(new, profile, presented.stage)
        if conclusion := presented.published(lab, study):
            lab.results.conclude(_as_stated(conclusion))
    _add_own_tables(Lab(new, profile, OWN_TABLES), study)


def _add_own_tables(lab: Lab, study: Json) -> None:
    """Store what no experiment takes: the study's own tables, and its finding."""
    tables = study.get("tables", {})
    others = study.get("other_results")
    if others and "load" not in study:  # or they stand with its levels of load
        rows = [{"what": what, "value": value} for what, value in others.items()]
        tables = {"Other results": rows} | tables
    for title, rows in tables.items():
        lab.table(title.lower(), title, rows)
    lines = [as_sentence(study["finding"])] if "finding" in study else []
    if tables or lines:
        conclusion = Conclusion(lines, headlines=[("Finding", line) for line in lines])
        lab.results.conclude(_as_stated(conclusion))


def _as_stated(conclusion: Conclusion) -> Conclusion:
    """The conclusion without its open checks. No reader can ask a study's server for more."""
    judged = [check for check in conclusion.checks if check.verdict in (PASSED, FAILED)]
    return replace(conclusion, checks=judged or [presentation.PUBLISHED])
