"""The folders that hold the profiles, the notebooks, the results and the cache."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from dsv4lab.base.files import expand

PACKAGE = Path(__file__).parent
PROFILES = ("cpu", "cpu-full", "dsw", "dsw-mtp", "endpoint", "mi300x", "mini")  # those that ship

# Set for every engine, hub client and kernel that the workbench starts.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


def _named(variable: str) -> Path | None:
    value = os.environ.get(variable, "").strip()
    return expand(value).absolute() if value else None


def _is_workspace(folder: Path) -> bool:
    return all(os.path.isdir(folder / name) for name in ("params", "notebooks"))  # noqa: PTH112


def _running_notebooks() -> list[Path]:
    """The notebook that this kernel runs, as papermill's command line and JupyterLab name it."""
    found = []
    if launcher := os.environ.get("JPY_PARENT_PID"):
        import psutil

        with contextlib.suppress(psutil.Error, ValueError):
            process = psutil.Process(int(launcher))
            names = [word for word in process.cmdline() if word.endswith(".ipynb")]
            # With --cwd, papermill has left the folder that it was started in.
            starts = (process.cwd(), process.environ().get("PWD", ""))
            found += [Path(start, names[0]) for start in starts if names]
    found.append(Path(os.environ.get("JPY_SESSION_NAME", "")))
    return [path.resolve() for path in found if os.path.isfile(path)]  # noqa: PTH113


def root() -> Path:
    """The nearest folder with params/ and notebooks/, above the current one or the notebook."""
    if home := _named("DSV4LAB_HOME"):
        return home
    here = Path.cwd()
    checkout = shipped("params").parent
    for start in (here, *_running_notebooks()):
        nearest = next(filter(_is_workspace, (start, *start.parents)), None)
        if nearest and nearest != checkout.resolve():  # a workspace of the user's own comes first
            return nearest
    return checkout if checkout == PACKAGE.parent else here


def repro_dir() -> Path:
    """Where results go. On DSW, REPRO_DIR is the folder that survives a restart."""
    return _named("REPRO_DIR") or root()


def outputs() -> Path:
    return _named("DSV4LAB_OUT") or repro_dir() / "outputs"


def cache() -> Path:
    """The folder for engines, downloaded models and trees. All of it can be made again."""
    home = _named("XDG_CACHE_HOME") or Path.home() / ".cache"
    return _named("DSV4LAB_CACHE") or home / "dsv4lab"


def shipped(name: str) -> Path:
    """One of the project's own folders, whatever the current workspace holds."""
    in_wheel = PACKAGE.parent / "dsv4lab_shipped"
    return (in_wheel if in_wheel.is_dir() else PACKAGE.parent) / name


@functools.cache
def code_digest() -> str:
    """A digest of the package's files, so that nothing drawn by older code is reused."""
    suffixes = (".py", ".yaml", ".html", ".css")
    digest = hashlib.sha256()
    for path in sorted(path for path in PACKAGE.rglob("*") if path.suffix in suffixes):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def version() -> str:
    """The release, and after it the digest of the code: 0.1.0+1a2b3c4d."""
    from importlib import metadata

    release = "0"
    with contextlib.suppress(metadata.PackageNotFoundError):  # a checkout on PYTHONPATH
        release = metadata.version("dsv4lab").partition("+")[0]
    return f"{release}+{code_digest()[:8]}"
