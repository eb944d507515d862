"""The engine's interpreter: named by the profile, installed by us, or found on the machine."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from dsv4lab import files, workspace
from dsv4lab.errors import Failed
from dsv4lab.files import Json, expand
from dsv4lab.prepare import environment, tools
from dsv4lab.prepare.gpus import Gpu, survey
from dsv4lab.prepare.packages import uv
from dsv4lab.profile.schema import Engine

LOCKS = Path(__file__).parent / "locks"
TORCH = "torch==2.13.0+cpu"
TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
USUAL_PLACES = ("/opt/venv/bin", "/opt/conda/bin", "/usr/local/bin", "/usr/bin")


def home(name: str) -> Path:
    """Named after its pins, so that a changed lock gets a fresh environment."""
    pins = files.digest(TORCH, (LOCKS / f"{name}.txt").read_text())[:8]
    return workspace.cache() / "engines" / f"{name}-{pins}"


def find(engine: Engine) -> str | None:
    if engine.kind == "external" or engine.launcher == "compose":
        return None
    if engine.python:
        found = shutil.which(expand(engine.python))
        return str(Path(found).absolute()) if found else None
    if engine.install:
        python = home(engine.install) / "bin" / "python"
        return (
            str(python) if (home(engine.install) / ".ready").exists() and python.exists() else None
        )
    return next((python for python in _candidates() if describe(python).get(engine.kind)), None)


def require(engine: Engine) -> str:
    if python := find(engine):
        return python
    raise Failed(missing(engine))


def status(engine: Engine) -> str:
    if engine.kind == "external":
        return "The server is someone else's, so there is no engine here to look at."
    if engine.launcher == "compose":
        return "The engine runs in a container, whose packages are not looked at."
    python = find(engine)
    return f"Engine interpreter: {python}" if python else missing(engine)


def missing(engine: Engine) -> str:
    if engine.python:
        return f"engine.python is {engine.python}, and there is no such program."
    if engine.install:
        return (
            f"The engine {engine.install} is not installed yet. "
            "Run notebooks/01_environment.ipynb first, or `dsv4lab setup PROFILE`."
        )
    return (
        f"No interpreter on this machine has {engine.kind} (looked on PATH and in "
        f"{', '.join(USUAL_PLACES)}). Name one with --set engine.python=/path/to/python."
    )


@functools.cache
def describe(python: str) -> Json:
    return environment.packages(python)


@functools.cache
def gpus(python: str | None) -> list[Gpu]:
    """The GPUs that this interpreter could use. Importing torch is the slow, last resort."""
    if python and str(describe(python).get("torch")).endswith("+cpu"):
        return []
    cards = survey()[0]
    if python and not any(card.architecture for card in cards) and Path("/dev/kfd").exists():
        seen = tools.run([python, "-c", environment.ASK_TORCH], 120).json() or {}
        return [Gpu(**card) for card in seen.get("gpus", ())] or cards
    return cards


def _candidates() -> list[str]:
    """Interpreters outside the workbench's own environment, in PATH's order."""
    ours = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
    folders = [*os.get_exec_path(), str(Path(sys.base_prefix, "bin")), *USUAL_PLACES]
    found: dict[tuple[Path, Path], str] = {}
    for folder in map(Path, filter(None, folders)):
        for python in (folder / "python3", folder / "python"):
            if folder != ours and os.access(python, os.X_OK):
                found.setdefault((folder.resolve(), python.resolve()), str(python.absolute()))
    return list(found.values())


def ensure(engine: Engine) -> str | None:
    """Install the engine where the profile asks for one of ours, and return its interpreter."""
    if engine.kind != "external" and engine.install and not engine.python and not find(engine):
        folder = home(engine.install)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not find(engine):
                _install(engine.install, folder)
    return find(engine)


def _install(name: str, folder: Path) -> None:
    print(f"Installing the engine {name} into {folder}. This happens once.")
    shutil.rmtree(folder, ignore_errors=True)
    uv("venv", "--python", sys.executable, str(folder))
    # Without bytecode, vLLM takes minutes to import.
    install = ("pip", "install", "--python", str(folder), "--no-deps", "--compile-bytecode")
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    try:
        uv(*install, "--no-index", *links, TORCH)
    except Failed:
        uv(*install, "--default-index", TORCH_INDEX, TORCH)
    uv(*install, "--requirements", str(LOCKS / f"{name}.txt"))
    (folder / ".ready").touch()
