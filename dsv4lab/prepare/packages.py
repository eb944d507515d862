"""Fetching from the package index, through uv."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from dsv4lab import files, privacy, workspace
from dsv4lab.errors import Failed


def uv(*arguments: str) -> None:
    from uv import find_uv_bin

    # uv does not read pip's settings, and a machine behind a mirror has only those.
    mirror = os.environ.get("PIP_INDEX_URL")
    env = ({"UV_DEFAULT_INDEX": mirror} if mirror else {}) | dict(os.environ)
    done = subprocess.run(
        [find_uv_bin(), "--quiet", *arguments], capture_output=True, text=True, cwd="/", env=env
    )
    if done.returncode:
        raise Failed(f"Installing failed: {privacy.mask(done.stderr.strip()[-1500:])}")


def unpacked(
    requirement: str, *options: str, sha256: str | None = None, cache: Path | None = None
) -> Path:
    """A folder in the cache that holds this one wheel's files, without its dependencies."""
    folder = (cache or workspace.cache()) / "wheels" / requirement.replace("==", "-")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / ".ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            files.write(folder / ".wanted", requirement + f" --hash=sha256:{sha256}" * bool(sha256))
            alone = (
                "--no-deps",
                "--no-cache",
                "--only-binary",
                ":all:",
                "--python",
                sys.executable,
            )
            uv(
                "pip",
                "install",
                *alone,
                *options,
                "--target",
                str(folder),
                "-r",
                str(folder / ".wanted"),
            )
            (folder / ".ready").touch()
    return folder
