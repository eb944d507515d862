"""The AITER, the GPU and the table rows that a lab's server has now."""

from dsv4lab.base import files
from dsv4lab.errors import Failed
from dsv4lab.experiments.gemms.tuner import Aiter
from dsv4lab.lab import Lab
from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row
from dsv4lab.server import engines, patching
from dsv4lab.server.command import Command


def aiter(lab: Lab) -> Aiter:
    engine = lab.profile.engine
    python = engines.require(engine)
    package = patching.require(lab.profile).install.root("aiter")
    if not package:
        raise Failed(f"{python} has no AITER, so there is nothing to tune.")
    return Aiter(package, python, Command([python], dict(engine.env)).full_env())


def gpu(lab: Lab) -> tuple[str, int]:
    """The GPU's architecture, and the number of its compute units."""
    engine = lab.profile.engine
    architecture, units = patching.target(lab.profile.patches, engines.find(engine), engine)
    if not (architecture and units):
        raise Failed(
            "No AMD GPU was found. If there is one, set patches.gpu and patches.compute_units."
        )
    return architecture, units


def rows(lab: Lab, preshuffled: bool) -> list[Row]:
    """The rows that this server has for this GPU: its profile's, its pack's, or else AITER's."""
    survey = patching.require(lab.profile)
    if place := survey.variables.get(tables.VARIABLES[preshuffled]):
        texts = {place: files.as_text(survey.files[place])}
    else:
        paths = aiter(lab).own_tables(preshuffled)
        texts = {str(path): files.read_text(path, tables.MAX_BYTES) for path in paths}
    every_row = [row for name, text in texts.items() for row in tables.parse(text, name)]
    return tables.for_gpu(filter(tables.is_whole, every_row), *gpu(lab))
