"""The two models that are made from the package's own files: the miniature and the canary."""

import functools
import hashlib
from pathlib import Path

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.profile.schema import Model

MINIATURE = workspace.PACKAGE / "miniature"
# It names the bytes that canary/ makes. Change it with them, and with the canary's reference.
RECIPE = "recipe-2"


def miniature_files(id: str) -> dict[str, Path]:
    """The shared backbone and tokenizer, with the indexer of mini-sound or of mini-weak."""
    indexer = MINIATURE / id.removeprefix("mini-")
    paths = [*sorted(MINIATURE.iterdir()), *sorted(indexer.iterdir())]
    return {path.name: path for path in paths if path.is_file() and path.name != "recall.json"}


def revision(model: Model) -> str:
    """A name for the model's bytes, which stands in for a hub's commit."""
    if model.source == "canary":
        return f"{_miniature_revision('mini-sound')}-{RECIPE}"
    return _miniature_revision(str(model.id))


def config(model: Model) -> Json:
    """The model's config.json. Its weights need not have been written."""
    if model.source == "miniature":
        return files.read_json(miniature_files(str(model.id))["config.json"])
    from dsv4lab.server.weights import canary

    return canary.config(str(model.id))


@functools.cache
def _miniature_revision(id: str) -> str:
    checksum = hashlib.sha256()
    for path in miniature_files(id).values():
        if path.suffix != ".md":
            checksum.update(path.read_bytes())
    return checksum.hexdigest()[:12]
