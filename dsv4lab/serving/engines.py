"""The engine's interpreter: named by the profile, installed by us, or found on the machine."""

from __future__ import annotations

import functools
import math
import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from dsv4lab import files, workspace
from dsv4lab.errors import Failed
from dsv4lab.files import Json, expand
from dsv4lab.patches import pack
from dsv4lab.prepare import environment, tools
from dsv4lab.prepare.gpus import Gpu, survey
from dsv4lab.prepare.packages import uv
from dsv4lab.profile.schema import Engine, Profile

LOCKS = Path(__file__).parent / "locks"
TORCH, TORCH_LOCK = "torch==2.13.0+cpu", LOCKS / "torch.txt"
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


def gpus_wanted(engine: Engine) -> int:
    ways = ("tensor", "pipeline", "data")
    return int(math.prod(engine.flags.get(f"{way}-parallel-size", 1) for way in ways))


def visible(engine: Engine, count: int) -> list[int] | None:
    """Which of the machine's `count` GPUs the engine sees, in its order. None when not known."""
    inherited = {} if engine.launcher == "compose" else os.environ
    env, indices = {**inherited, **engine.env}, list(range(count))
    # ROCR's list is applied first, and HIP's then counts within what is left.
    lists = env.get("ROCR_VISIBLE_DEVICES"), env.get("HIP_VISIBLE_DEVICES")
    for listed in filter(None, (lists[0], lists[1] or env.get("CUDA_VISIBLE_DEVICES"))):
        words = [word.strip() for word in listed.split(",") if word.strip()]
        if not all(word.isdecimal() and int(word) < len(indices) for word in words):
            return None  # named by UUID, or by numbers from outside this container
        indices = [indices[int(word)] for word in words]
    return indices


def its_gpus(engine: Engine, cards: list[Gpu]) -> list[Gpu]:
    """Those of the machine's cards that the engine runs on. Empty when that is not known."""
    indices = visible(engine, len(cards)) if len(cards) > 1 else range(len(cards))
    return [cards[index] for index in indices or ()][: gpus_wanted(engine)]


def in_image(profile: Profile) -> Json | None:
    """The versions that are known of the engine's image. None where it runs in no container."""
    if profile.engine.launcher != "compose":
        return None
    return pack.image_packages(str(profile.stack.image))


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
        install(LOCKS / f"{engine.install}.txt", home(engine.install), cpu_torch=True)
    return find(engine)


def install(lock: Path, folder: Path, *, cpu_torch: bool = False) -> str:
    """Make an environment of a lock's packages, each checked by hash, and return its Python."""
    python = folder / "bin" / "python"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not ((folder / ".ready").exists() and python.exists()):
            print(f"Installing the engine {lock.stem} into {folder}. This happens once.")
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--python", sys.executable, str(folder))
            if cpu_torch:
                _install_torch(folder)
            _install(folder, lock, "--require-hashes")
            (folder / ".ready").touch()
    return str(python)


def _install(folder: Path, lock: Path, *options: str) -> None:
    # Without bytecode, vLLM takes minutes to import.
    exactly = ("--no-deps", "--compile-bytecode", "--python", str(folder))
    uv("pip", "install", *exactly, *options, "--requirements", str(lock))


def _install_torch(folder: Path) -> None:
    """PyPI has no CPU build of torch, so PyTorch's own index is asked after this machine's."""
    for source in (["--no-index"], [], ["--default-index", TORCH_INDEX]):
        try:
            return _install(folder, TORCH_LOCK, *source)
        except Failed as error:
            problem = error
    raise Failed(
        f"{problem}\nNeither your package index nor PyTorch's gave {TORCH}. Download that wheel "
        "from a mirror of PyTorch's index, and name its folder, or the mirror's page of CPU "
        "wheels, in PIP_FIND_LINKS. The GPU profiles do not need it."
    )
