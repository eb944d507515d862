"""Says for each built patch whether a rehearsal's servers ran its changed code.

    .venv/bin/python scripts/rehearsal/reach.py RUN

A rehearsal does this when it ends. The command is for one that was killed. It prints a table, and
writes reach.json in the run's folder. site/emulation/probes.py makes the notes that it reads.
"""

from __future__ import annotations

import argparse
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from authors import Authors, Edit

from dsv4lab import runs
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, LabError
from dsv4lab.patches import catalogue, sources
from dsv4lab.patches.survey import Survey
from dsv4lab.runs import Run
from dsv4lab.server import patching

MEANINGS = {
    "request": "ran in a request",
    "start": "ran only while the server started",
    "import": "changes only what a module sets when it is imported, and that ran",
    "idle": "NEVER RAN, so this run is no evidence for it",
    "no_code": "changes no statement, so nothing can be seen",
}
# A patch is judged by the first of these kinds of place that it has, as (kind, in a new file).
# New files come late, since a helper that one patch adds may be called by another.
PREFERRED = (
    {("function", False), ("kernel", False)},
    {("kernel", True)},
    {("function", True)},
    {("module", False), ("module", True)},
)


@dataclass
class Place:
    """A changed statement or kernel, and the phases in which any server ran it."""

    path: str
    line: int
    kind: str
    new: bool
    phases: set[str] = field(default_factory=set)


def _descriptions(run: Run) -> list[Path]:
    return sorted((run.path / "reach").glob("*.json"))


def runs_of(rehearsal: str) -> list[Run]:
    """The runs in which the rehearsal with this id started a patched server."""
    found = []
    for run in runs.every_run():
        if any(files.read_json(file)["rehearsal"] == rehearsal for file in _descriptions(run)):
            found.append(run)
    return found


def _phases(description: Path) -> dict[int, set[str]]:
    """The phases in which each place ran, by its index."""
    notes = description.with_suffix(".txt")
    phases = defaultdict(set)
    if notes.exists():
        for line in notes.read_text().splitlines():
            phase, index = line.split()
            phases[int(index)].add(phase)
    return phases


def _edits(run: Run, survey: Survey) -> dict[str, Edit]:
    """The edits that any server of the run may have had. A stage may pass other flags."""
    settings = run.profile.patches
    with_any_flags = sources.survey(
        survey.install, survey.gpu, enable=settings.enable, skip=settings.skip, pack=survey.pack
    )
    edits = {}
    for id, patch in catalogue.patches().items():
        for each in (with_any_flags, survey):
            edit = each.findings[id].edit or patch.edit
            if edit and each.built.get(id) == "ours":
                edits[id] = edit
    return edits


def _places(run: Run, survey: Survey) -> dict[str, list[Place]]:
    """Each patch's places, over all the servers of a run."""
    owners_of = functools.cache(Authors(survey, _edits(run, survey)).of)
    by_patch: dict[str, dict[tuple[str, int], Place]] = defaultdict(dict)
    for description in _descriptions(run):
        described = files.read_json(description)
        overlay = Path(described["overlay"])
        if not overlay.is_dir():
            raise BadInput(f"The overlay that {run.name} ran is gone: {overlay}.")
        phases = _phases(description)
        for index, row in enumerate(described["places"]):
            path = row["path"]
            owners = owners_of(path, (overlay / path).read_text(encoding="utf-8"))
            for line in row["lines"]:
                for id in owners[line - 1]:
                    place = Place(path, row["lines"][0], row["kind"], row["new"])
                    by_patch[id].setdefault((path, place.line), place).phases |= phases[index]
    return {id: list(places.values()) for id, places in by_patch.items()}


def _telling(places: list[Place]) -> list[Place]:
    for kinds in PREFERRED:
        chosen = [place for place in places if (place.kind, place.new) in kinds]
        if chosen:
            return chosen
    return []


def _outcome(places: list[Place]) -> str:
    if not places:
        return "no_code"
    phases = set().union(*(place.phases for place in places))
    if not phases:
        return "idle"
    if places[0].kind == "module":
        return "import"
    return "request" if "request" in phases else "start"


def judge(run: Run) -> Json:
    """For each patch, its outcome and the places that did and did not run."""
    if not _descriptions(run):
        raise BadInput(f"No rehearsal has started a patched server in the run {run.name}.")
    survey = patching.require(run.profile)
    places = _places(run, survey)
    built = {id for ids in survey.changed_by.values() for id in ids}
    patches = {}
    for id in sorted(built | places.keys()):
        telling = _telling(places.get(id, []))
        patches[id] = {
            "outcome": _outcome(telling),
            "ran": [f"{place.path}:{place.line}" for place in telling if place.phases],
            "not_run": [f"{place.path}:{place.line}" for place in telling if not place.phases],
        }
    servers = [description.stem for description in _descriptions(run)]
    return {"vllm": str(survey.install.version), "servers": servers, "patches": patches}


def report(run: Run) -> str:
    """Writes reach.json, and returns the same in words."""
    judged = judge(run)
    file = run.path / "reach.json"
    files.write_json(file, judged)
    width = max(map(len, judged["patches"]), default=0)
    lines = [f"The patched code that ran, also in {file}:"]
    for id, patch in judged["patches"].items():
        ran = len(patch["ran"])
        count = f"{ran} of {ran + len(patch['not_run'])} places"
        lines.append(f"  {id:{width}}  {MEANINGS[patch['outcome']]} ({count})")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", metavar="RUN", help="A run's name or folder.")
    try:
        print(report(runs.find_run(parser.parse_args().run)))
    except LabError as error:
        parser.exit(error.exit_status, f"{error}\n")


if __name__ == "__main__":
    main()
