"""The places that a model comes from, each through its own client."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dsv4lab import files, workspace
from dsv4lab.profile.schema import Model

# Other formats of the same weights, which no engine here loads.
SKIPPED = (".bin", ".pt", ".pth", ".onnx", ".onnx_data", ".gguf", ".h5", ".msgpack", ".ot")
MINIATURE = workspace.PACKAGE / "miniature"


@dataclass(frozen=True)
class Remote:
    """One revision of a model: its files' sizes, and a way to fetch some of them to a folder."""

    revision: str
    sizes: dict[str, int]
    fetch: Callable[[list[str], Path], object]


def _wanted(name: str) -> bool:
    return not name.endswith(SKIPPED) and not name.startswith((".", "onnx/", "runs/"))


def modelscope(model: Model) -> Remote:
    from modelscope import snapshot_download
    from modelscope_hub import HubApi

    revision = model.revision or "master"
    listed = HubApi().list_repo_files(str(model.id), "model", revision=revision)
    listed = [file for file in listed if not file.is_dir and _wanted(file.path)]
    # A branch moves, and the listing names no commit, so the files' hashes stand in for one.
    content = files.digest(sorted((file.path, file.size, file.sha256) for file in listed))
    return Remote(
        f"{revision} (content {content})",
        {file.path: file.size for file in listed},
        lambda names, folder: snapshot_download(
            model.id, revision=revision, local_dir=str(folder), allow_patterns=names
        ),
    )


def huggingface(model: Model) -> Remote:
    import huggingface_hub as hub

    repo = str(model.id)
    info = hub.model_info(repo, revision=model.revision, files_metadata=True, timeout=60)

    def size(name: str) -> int:
        url = hub.hf_hub_url(repo, name, revision=info.sha)
        return hub.get_hf_file_metadata(url, timeout=60).size or 0

    listed = [file for file in info.siblings or () if _wanted(file.rfilename)]
    return Remote(
        str(info.sha),
        {file.rfilename: file.size or size(file.rfilename) for file in listed},
        lambda names, folder: hub.snapshot_download(
            repo, revision=info.sha, local_dir=folder, allow_patterns=names
        ),
    )


def miniature_files(model: Model) -> dict[str, Path]:
    """The shared backbone and tokenizer, with one of the two indexers."""
    folders = (MINIATURE, MINIATURE / str(model.id).removeprefix("mini-"))
    paths = (path for folder in folders for path in sorted(folder.iterdir()))
    return {path.name: path for path in paths if path.is_file() and path.name != "recall.json"}


def miniature_revision(model: Model) -> str:
    content = b"".join(p.read_bytes() for p in miniature_files(model).values() if p.suffix != ".md")
    return hashlib.sha256(content).hexdigest()[:12]


def miniature(model: Model) -> Remote:
    paths = miniature_files(model)
    return Remote(
        miniature_revision(model),
        {name: path.stat().st_size for name, path in paths.items()},
        lambda names, folder: [shutil.copyfile(paths[name], folder / name) for name in names],
    )


def connect(model: Model) -> Remote:
    os.environ.update(workspace.NO_TELEMETRY)
    # The download prints its own progress, which also shows in a batch and stays in the notebook.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sources = {"modelscope": modelscope, "huggingface": huggingface, "miniature": miniature}
    return sources[model.source](model)
