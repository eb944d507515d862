"""The places that a model comes from, each through its own client."""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.profile.schema import Model
from dsv4lab.server.weights import made
from dsv4lab.server.weights.made import MINIATURE as MINIATURE

# Other formats of the same weights, which no engine here loads.
SKIPPED = (".bin", ".pt", ".pth", ".onnx", ".onnx_data", ".gguf", ".h5", ".msgpack", ".ot")
# What only people read. A hub's edit to these leaves the model the same.
DOCUMENTS = re.compile(
    r"(?i)(.*/)?(readme|licen[cs]e|notice|citation)[^/]*|.*\.(md|rst|pdf|png|jpe?g|gif|svg|webp)"
)


@dataclass(frozen=True)
class Remote:
    """One revision of a model: its files' sizes, and a way to fetch some of them to a folder."""

    revision: str
    sizes: dict[str, int]
    fetch: Callable[[list[str], Path], object]
    aliases: tuple[str, ...] = ()  # other names of these same weights
    sha256: dict[str, str] = field(default_factory=dict)  # of the files for which the hub gives it


def _wanted(name: str) -> bool:
    return not name.endswith(SKIPPED) and not name.startswith((".", "onnx/", "runs/"))


def _content(listed: Iterable[tuple[str, int | None, str | None]]) -> str:
    """A name for the files that an engine reads, from each file's name, size and hash."""
    return files.digest(sorted(file for file in listed if not DOCUMENTS.fullmatch(file[0])))


def modelscope(model: Model) -> Remote:
    from modelscope import snapshot_download
    from modelscope_hub import HubApi

    revision = model.revision or "master"

    def fetch(names: list[str], folder: Path) -> None:
        snapshot_download(model.id, revision=revision, local_dir=str(folder), allow_patterns=names)

    listed = HubApi().list_repo_files(str(model.id), "model", revision=revision)
    listed = [file for file in listed if not file.is_dir and _wanted(file.path)]
    # A branch moves, and the listing names no commit, so the files' hashes stand in for one.
    hashes = sorted((file.path, file.size, file.sha256) for file in listed)
    return Remote(
        revision=f"{revision} (content {_content(hashes)})",
        sizes={file.path: file.size for file in listed},
        fetch=fetch,
        aliases=(f"{revision} (content {files.digest(hashes)})",),  # as some stored runs name it
        sha256={file.path: file.sha256 for file in listed if file.sha256},
    )


def huggingface(model: Model) -> Remote:
    import huggingface_hub as hub

    repo = str(model.id)
    info = hub.model_info(repo, revision=model.revision, files_metadata=True, timeout=60)

    def size(name: str) -> int:
        url = hub.hf_hub_url(repo, name, revision=info.sha)
        return hub.get_hf_file_metadata(url, timeout=60).size or 0

    def fetch(names: list[str], folder: Path) -> None:
        hub.snapshot_download(repo, revision=info.sha, local_dir=folder, allow_patterns=names)

    listed = [file for file in info.siblings or () if _wanted(file.rfilename)]
    hashes = [(file.rfilename, file.size, file.blob_id) for file in listed]
    has_every_hash = all(file.blob_id for file in listed)
    return Remote(
        revision=str(info.sha),
        sizes={file.rfilename: file.size or size(file.rfilename) for file in listed},
        fetch=fetch,
        # Every edit is a new commit, also one that changes no file of the model.
        aliases=(_content(hashes),) if has_every_hash else (),
        sha256={file.rfilename: file.lfs.sha256 for file in listed if file.lfs},
    )


def miniature(model: Model) -> Remote:
    paths = made.miniature_files(str(model.id))

    def copy(names: list[str], folder: Path) -> None:
        for name in names:
            shutil.copyfile(paths[name], folder / name)

    sizes = {name: path.stat().st_size for name, path in paths.items()}
    return Remote(made.revision(model), sizes, copy)


def canary(model: Model) -> Remote:
    from dsv4lab.server.weights import canary as checkpoint

    def write_every_file(names: list[str], folder: Path) -> None:
        checkpoint.write(str(model.id), folder)

    return Remote(made.revision(model), checkpoint.file_sizes(str(model.id)), write_every_file)


BY_SOURCE = {
    "modelscope": modelscope,
    "huggingface": huggingface,
    "miniature": miniature,
    "canary": canary,
}


def connect(model: Model) -> Remote:
    """Ask the model's source which revision and files it has."""
    os.environ.update(workspace.NO_TELEMETRY)
    # The download prints its own progress, which also shows in a batch and stays in the notebook.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return BY_SOURCE[model.source](model)
