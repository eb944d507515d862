"""The places that a model comes from, each through its own client."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.profile.schema import Model
from dsv4lab.server.weights import canary
from dsv4lab.server.weights.canary import MINIATURE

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
    listed = HubApi().list_repo_files(str(model.id), "model", revision=revision)
    listed = [file for file in listed if not file.is_dir and _wanted(file.path)]
    # A branch moves, and the listing names no commit, so the files' hashes stand in for one.
    hashes = sorted((file.path, file.size, file.sha256) for file in listed)
    return Remote(
        f"{revision} (content {_content(hashes)})",
        {file.path: file.size for file in listed},
        lambda names, folder: snapshot_download(
            model.id, revision=revision, local_dir=str(folder), allow_patterns=names
        ),
        (f"{revision} (content {files.digest(hashes)})",),  # as some stored runs name it
        {file.path: file.sha256 for file in listed if file.sha256},
    )


def huggingface(model: Model) -> Remote:
    import huggingface_hub as hub

    repo = str(model.id)
    info = hub.model_info(repo, revision=model.revision, files_metadata=True, timeout=60)

    def size(name: str) -> int:
        url = hub.hf_hub_url(repo, name, revision=info.sha)
        return hub.get_hf_file_metadata(url, timeout=60).size or 0

    listed = [file for file in info.siblings or () if _wanted(file.rfilename)]
    hashes = [(file.rfilename, file.size, file.blob_id) for file in listed]
    return Remote(
        str(info.sha),
        {file.rfilename: file.size or size(file.rfilename) for file in listed},
        lambda names, folder: hub.snapshot_download(
            repo, revision=info.sha, local_dir=folder, allow_patterns=names
        ),
        # Every edit is a new commit, also one that changes no file of the model.
        (_content(hashes),) if all(file.blob_id for file in listed) else (),
        {file.rfilename: file.lfs.sha256 for file in listed if file.lfs},
    )


def miniature_files(model: Model) -> dict[str, Path]:
    """The shared backbone and tokenizer, with one of the two indexers."""
    folders = (MINIATURE, MINIATURE / str(model.id).removeprefix("mini-"))
    paths = (path for folder in folders for path in sorted(folder.iterdir()))
    return {path.name: path for path in paths if path.is_file() and path.name != "recall.json"}


def made_revision(model: Model) -> str:
    """The revision of the miniature or the canary, which are made from the package's files."""
    if model.source == "canary":
        return f"{made_revision(Model(source='miniature', id='mini-sound'))}-{canary.RECIPE}"
    content = b"".join(p.read_bytes() for p in miniature_files(model).values() if p.suffix != ".md")
    return hashlib.sha256(content).hexdigest()[:12]


def made(model: Model) -> Remote:
    id, revision = str(model.id), made_revision(model)
    if model.source == "canary":
        return Remote(revision, canary.file_sizes(id), lambda _, folder: canary.write(id, folder))
    paths = miniature_files(model)
    return Remote(
        revision,
        {name: path.stat().st_size for name, path in paths.items()},
        lambda names, folder: [shutil.copyfile(paths[name], folder / name) for name in names],
    )


def connect(model: Model) -> Remote:
    """Ask the model's source which revision and files it has."""
    os.environ.update(workspace.NO_TELEMETRY)
    # The download prints its own progress, which also shows in a batch and stays in the notebook.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return {"modelscope": modelscope, "huggingface": huggingface}.get(model.source, made)(model)
