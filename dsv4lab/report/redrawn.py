"""Chinese figures for a run of release 83a1bad, which stored its own in English only.

An experiment's `Presentation.redrawn` draws them from the run's tables and records. Drawing takes
longer than all the rest of a report, so each is kept in the cache.
"""

import contextlib
import hashlib
from pathlib import Path

from dsv4lab import workspace
from dsv4lab.base import files, pictures
from dsv4lab.base.files import Json
from dsv4lab.errors import LabError
from dsv4lab.report import presentation
from dsv4lab.runs.results import Results
from dsv4lab.server import provenance

KINDS = ("png", "svg")


def in_chinese(results: Results, file: str) -> dict[str, bytes]:
    """A figure's PNG and SVG, by suffix. Empty if it cannot be drawn again."""
    draw = presentation.of(results.stage).redrawn.get(file)
    if not draw:
        return {}
    paths = _cached_paths(results, file)
    with contextlib.suppress(OSError):
        return {kind: path.read_bytes() for kind, path in paths.items()}

    try:
        figure = draw(results)
        if not figure:
            return {}
        source = provenance.source(results.run, results.stage)
        images = pictures.captioned(figure, source, "zh", results.run.scrubber())
    except (LabError, LookupError, TypeError, ValueError):  # some of its data is lost
        return {}
    with contextlib.suppress(LabError):  # the cache's disk is full, or read-only
        for kind, path in paths.items():
            files.write(path, images[kind])
    return images


def table(results: Results, file: str) -> list[Json]:
    """The rows of a table that the stage stored, to draw from."""
    return list(files.read_json(results.folder / f"{file}.json")["rows"])


def _cached_paths(results: Results, file: str) -> dict[str, Path]:
    """Where the figure is kept. Its name is a digest of all that it is drawn from."""
    run = results.run
    data = hashlib.sha256()
    for path in (run.records.path, *sorted(results.folder.glob("*.json"))):
        if path.is_file():
            data.update(path.read_bytes())
    scrub = run.scrubber()
    hidden = (scrub.secrets, scrub.names)
    name = files.digest(results.stage, file, run.read(), data.hexdigest(), hidden)
    folder = workspace.cache() / "redrawn" / workspace.code_digest()
    return {kind: folder / f"{name}.{kind}" for kind in KINDS}
