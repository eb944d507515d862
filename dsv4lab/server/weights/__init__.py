"""A model's weights: where they are, and what is there.

    weights.fetch(model)       # downloads what is missing or damaged (download.py)
    weights.build_tree(model)  # links to them, beside a config.json with the overrides (tree.py)

download.py and tree.py are loaded at their first use. Call their functions as `weights.NAME` too.
"""

import contextlib
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from filelock import FileLock

from dsv4lab import workspace
from dsv4lab.base import files, overlay
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, Failed
from dsv4lab.profile.schema import Model
from dsv4lab.server.weights import made, shards

if TYPE_CHECKING:
    from dsv4lab.server.weights.download import conclude_download as conclude_download
    from dsv4lab.server.weights.tree import NO_INDEXER as NO_INDEXER
    from dsv4lab.server.weights.tree import build_tree as build_tree
    from dsv4lab.server.weights.tree import conclude_tree as conclude_tree
    from dsv4lab.server.weights.tree import overridden as overridden
    from dsv4lab.server.weights.tree import runtime_config as runtime_config
    from dsv4lab.server.weights.tree import tree_changes as tree_changes
else:
    _FILE_OF = {
        "conclude_download": "download",
        "NO_INDEXER": "tree",
        "build_tree": "tree",
        "conclude_tree": "tree",
        "overridden": "tree",
        "runtime_config": "tree",
        "tree_changes": "tree",
    }

    def __getattr__(name: str) -> Any:
        if name not in _FILE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_FILE_OF[name]}"), name)


RECEIPT = ".dsv4lab-download.json"


class Receipt(TypedDict, total=False):
    """What a download leaves beside the weights. It is empty for a folder that we did not fill."""

    source: str
    id: str | None
    asked_revision: str | None
    revision: str | None
    aliases: list[str]  # other names of this revision
    adopted: bool  # some files were there before the first download
    hashed: bool  # the shards among those had the hub's SHA-256
    files: list[str]
    complete: bool


class Fetched(TypedDict):
    """What `fetch` found or downloaded."""

    source: str | None
    id: str | None
    revision: str | None
    adopted: bool | None
    hashed: NotRequired[bool]
    folder: str
    shards: int
    bytes: int


def title(model: Model) -> str:
    """The model's name in a report."""
    if model.id:
        return model.id
    name = Path(model.dir).name if model.dir else model.served_name
    return name or "the model"


def location(model: Model) -> Path:
    """The folder that holds the weights, or will."""
    if model.dir:
        return Path(model.dir)
    revision = made.revision(model) if model.is_ours else model.revision
    name = f"{model.id}@{revision}" if revision else str(model.id)
    return workspace.cache() / "models" / model.source / name.replace("/", "--")


def tree_location(model: Model) -> Path:
    """The runtime tree's folder. It is `run_dir`, unless that lies among the weights."""
    folder = location(model)
    if model.run_dir and not overlay.overlaps(Path(model.run_dir), folder):
        return Path(model.run_dir)
    name = f"{folder.name}-{files.digest(folder, model.overrides)[:8]}"
    return workspace.cache() / "trees" / name


def are_here(model: Model) -> bool:
    """Whether the weights' folder holds any file. They may still be incomplete."""
    return any(location(model).glob("[!.]*"))


def require(model: Model) -> Path:
    """The weights' folder, or an error that says how to get it."""
    if model.is_ours:
        fetch(model)
    folder = location(model)
    if not (folder / "config.json").is_file():
        cure = "Run notebooks/02_download.ipynb first, with the same profile."
        if model.source == "local":
            cure = "Point MODEL_DIR (model.dir) at the folder that holds config.json."
        raise Failed(f"There is no model in {folder}. {cure}")
    checked_receipt(model)
    return folder


def config(model: Model) -> Json:
    """config.json as the model ships it."""
    return files.read_json(require(model) / "config.json")


def known_config(model: Model) -> Json | None:
    """config.json, or None if it would have to be downloaded."""
    if model.is_ours:
        return made.config(model)
    path = location(model) / "config.json"
    return files.read_json(path) if path.is_file() else None


def config_with_overrides(model: Model) -> Json:
    """As much as is known of the config.json that the engine will read."""
    return (known_config(model) or {}) | model.overrides


def names(model: Model) -> list[str | None]:
    """The names that the downloaded revision goes by. The first changes least often."""
    receipt = _receipt_in(require(model))
    revisions = [receipt.get("revision"), *receipt.get("aliases", ())]
    if model.source == "huggingface" and not model.revision:
        revisions.reverse()  # every edit there is a new commit, so the content's name is first
    return revisions


def weight_bytes(model: Model) -> int:
    """The size of the shards that are on disk."""
    return size_on_disk(location(model), "*.safetensors")


def size_on_disk(folder: Path, pattern: str = "*") -> int:
    total = 0
    for path in folder.rglob(pattern):
        with contextlib.suppress(OSError):  # a hub's client renames files while we count
            if path.is_file():
                total += path.stat().st_size
    return total


def fetch(model: Model) -> Fetched:
    """Download what is missing or damaged, verify the whole, and say what is there."""
    folder = location(model)
    if model.source == "local":
        shards.require_whole(require(model))
        receipt = Receipt(source="local", id=title(model))
    else:
        with FileLock(workspace.cache() / "locks" / files.digest(folder.resolve())):
            receipt = checked_receipt(model)
            if not _is_complete(folder, receipt):
                from dsv4lab.server.weights import download

                receipt = download.complete(model, receipt)
    fetched = Fetched(
        source=receipt.get("source"),
        id=receipt.get("id"),
        revision=receipt.get("revision"),
        adopted=receipt.get("adopted"),
        folder=str(folder),
        shards=len(shards.expected_shards(folder)),
        bytes=weight_bytes(model),
    )
    if receipt.get("hashed"):
        fetched["hashed"] = True
    return fetched


def _is_complete(folder: Path, receipt: Receipt) -> bool:
    if not receipt.get("complete"):
        return False
    has_every_file = all((folder / name).exists() for name in receipt.get("files", ()))
    return has_every_file and not shards.verify(folder)


def checked_receipt(model: Model) -> Receipt:
    """The receipt in the model's folder. Raises if it names another model."""
    receipt = Receipt() if model.source == "local" else _receipt_in(location(model))
    if not receipt:
        return receipt
    revisions = (None, receipt.get("asked_revision"), receipt.get("revision"))
    if receipt.get("id") != model.id or model.revision not in revisions:
        raise another_model(model, f"{receipt.get('id')} at {receipt.get('revision')}")
    return receipt


def another_model(model: Model, evidence: str) -> BadInput:
    """The error for a folder that holds other weights than the profile names."""
    return BadInput(
        f"{location(model)} holds another model than {model.id} ({evidence}), and was left as it "
        "is. Point MODEL_DIR (model.dir) at another folder."
    )


def _receipt_in(folder: Path) -> Receipt:
    path = folder / RECEIPT
    return cast(Receipt, files.read_json(path)) if path.exists() else Receipt()
