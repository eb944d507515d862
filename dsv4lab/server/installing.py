"""Installs the CPU engines and other tools into the cache, each from a lock file with hashes."""

import functools
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from dsv4lab import workspace
from dsv4lab.base import files, privacy
from dsv4lab.errors import Failed

LOCKS = Path(__file__).parent / "locks"
TORCH = "torch==2.13.0+cpu"
TORCH_LOCK = LOCKS / "torch.txt"
TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
READY = ".ready"  # this file marks a folder whose installation has ended


def home(name: str) -> Path:
    """The folder of an engine that we install. A changed lock gets a new folder."""
    return workspace.cache() / "engines" / f"{name}-{_pins(LOCKS / f'{name}.txt')}"


@functools.cache
def _pins(lock: Path) -> str:
    return files.digest(TORCH, lock.read_text())[:8]


def python_in(folder: Path) -> str | None:
    """The interpreter of an environment that is wholly installed."""
    python = folder / "bin" / "python"
    return str(python) if (folder / READY).exists() and python.exists() else None


def install_engine(name: str) -> None:
    """Install a CPU engine, unless it is there, with the .pth file that shortens its launch."""
    folder = home(name)
    if not python_in(folder):
        install(LOCKS / f"{name}.txt", folder, cpu_torch=True)
    at_start = (LOCKS / f"{name}.pth").read_bytes()
    for packages in folder.glob("lib/*/site-packages"):
        path = packages / "dsv4lab.pth"
        if not path.exists() or path.read_bytes() != at_start:
            files.write(path, at_start)


def install(lock: Path, folder: Path, *, cpu_torch: bool = False) -> str:
    """Make an environment of a lock's packages, each checked by hash, and return its Python."""
    with FileLock(f"{folder}.lock"):
        if not python_in(folder):
            print(f"Installing the engine {lock.stem} into {folder}. This happens once.")
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--python", sys.executable, str(folder))
            if cpu_torch:
                _install_torch(folder)
            _install_lock(folder, lock, "--require-hashes")
            (folder / READY).touch()
    return str(folder / "bin" / "python")


def unpacked(
    requirement: str, *options: str, sha256: Sequence[str] = (), cache: Path | None = None
) -> Path:
    """A folder in the cache that holds this one wheel's files, without its dependencies."""
    folder = (cache or workspace.cache()) / "wheels" / requirement.replace("==", "-")
    with FileLock(f"{folder}.lock"):
        if not (folder / READY).exists():
            shutil.rmtree(folder, ignore_errors=True)
            wanted = folder / ".wanted"
            files.write(wanted, requirement + "".join(f" --hash=sha256:{h}" for h in sha256))
            alone = ("--no-deps", "--no-cache", "--only-binary=:all:", "--python", sys.executable)
            uv("pip", "install", *alone, *options, "--target", str(folder), "-r", str(wanted))
            (folder / READY).touch()
    return folder


def uv(*arguments: str) -> None:
    """Run uv against the package indexes that this machine is configured with."""
    from uv import find_uv_bin

    from dsv4lab.server import indexes

    if problem := indexes.run(find_uv_bin(), arguments):
        raise Failed(f"Installing failed: {privacy.redact(problem)}")


def _install_lock(folder: Path, lock: Path, *options: str) -> None:
    # Without bytecode, vLLM takes minutes to import.
    exactly = ("--no-deps", "--compile-bytecode", "--python", str(folder))
    uv("pip", "install", *exactly, *options, "--requirements", str(lock))


def _install_torch(folder: Path) -> None:
    """Install torch for the CPU. PyPI has no such build, so PyTorch's index is tried last."""
    for source in (["--no-index"], [], ["--default-index", TORCH_INDEX]):
        try:
            return _install_lock(folder, TORCH_LOCK, *source)
        except Failed as error:
            problem = error
    raise Failed(
        f"{problem}\nNeither your package index nor PyTorch's gave {TORCH}. Download that wheel "
        "from a mirror of PyTorch's index, and name its folder, or the mirror's page of CPU "
        "wheels, in PIP_FIND_LINKS. The GPU profiles do not need it."
    )
