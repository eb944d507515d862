"""Where things live."""

import functools
import hashlib
import os
from pathlib import Path

from dsv4lab.files import expand

PACKAGE = Path(__file__).parent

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
    return (folder / "params").is_dir() and (folder / "notebooks" / "05_launch.ipynb").is_file()


def root() -> Path:
    """The folder with params/ and notebooks/: the nearest one above us, else the checkout."""
    here = Path.cwd()
    candidates = (here, *here.parents, PACKAGE.parent)
    return _named("DSV4LAB_HOME") or next(filter(_is_workspace, candidates), here)


def repro_dir() -> Path:
    """Where results go. On DSW, REPRO_DIR is the folder that survives a restart."""
    return _named("REPRO_DIR") or root()


def outputs() -> Path:
    return _named("DSV4LAB_OUT") or repro_dir() / "outputs"


def cache() -> Path:
    """Engines, downloaded models and trees: all of it can be made again."""
    home = _named("XDG_CACHE_HOME") or Path.home() / ".cache"
    return _named("DSV4LAB_CACHE") or home / "dsv4lab"


def shipped(name: str) -> Path:
    """One of the project's own folders, whatever the current workspace holds."""
    checkout = PACKAGE.parent
    return (checkout if _is_workspace(checkout) else checkout / "dsv4lab_shipped") / name


@functools.cache
def code_digest() -> str:
    """Changes whenever the package does, so that nothing drawn by older code is reused."""
    suffixes = (".py", ".yaml", ".html", ".css")
    digest = hashlib.sha256()
    for path in sorted(path for path in PACKAGE.rglob("*") if path.suffix in suffixes):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
