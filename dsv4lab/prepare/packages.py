"""Fetching from the package index, through uv."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from dsv4lab import files, privacy, workspace
from dsv4lab.errors import Failed
from dsv4lab.prepare import indexes


def uv(*arguments: str) -> None:
    from uv import find_uv_bin

    if problem := indexes.run(find_uv_bin(), arguments):
        raise Failed(f"Installing failed: {privacy.mask(problem)}")


def unpacked(
    requirement: str, *options: str, sha256: Sequence[str] = (), cache: Path | None = None
) -> Path:
    """A folder in the cache that holds this one wheel's files, without its dependencies."""
    folder = (cache or workspace.cache()) / "wheels" / requirement.replace("==", "-")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / ".ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            wanted = folder / ".wanted"
            files.write(wanted, requirement + "".join(f" --hash=sha256:{h}" for h in sha256))
            alone = ("--no-deps", "--no-cache", "--only-binary=:all:", "--python", sys.executable)
            uv("pip", "install", *alone, *options, "--target", str(folder), "-r", str(wanted))
            (folder / ".ready").touch()
    return folder
