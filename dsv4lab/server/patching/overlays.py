"""Builds a profile's overlay in the cache, and checks that the engine can import it."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from dsv4lab import workspace
from dsv4lab.base import files, overlay, processes, search_paths
from dsv4lab.base.progress import Progress
from dsv4lab.errors import BadInput, Failed
from dsv4lab.patches import PACKAGES, building
from dsv4lab.patches.building import as_one_patch, source_checksums
from dsv4lab.patches.survey import Survey
from dsv4lab.profile import Profile
from dsv4lab.server import build_locks, engines
from dsv4lab.server.patching import surveys

__all__ = [
    "as_one_patch",
    "awaits_build",
    "build",
    "check_imports",
    "is_built",
    "location",
    "require_no_other_copy",
    "source_checksums",
]

READY = ".dsv4lab-imports"  # this file marks an overlay that has been imported
IMPORT_TIMEOUT_S = 1800  # AITER compiles parts of itself on first import
IMPORT = """
import compileall, importlib, sys
overlay, *modules = sys.argv[1:]
compileall.compile_dir(overlay, quiet=2)
for name in modules:
    try:
        file = importlib.import_module(name).__file__
    except Exception as error:
        sys.exit(f"{name}: {type(error).__name__}: {' '.join(str(error).split())}")
    if not file.startswith(overlay):
        sys.exit(f"{name} was loaded from {file}, not from the overlay")
"""


def location(survey: Survey) -> Path:
    """The overlay's folder. A changed byte, or a package installed again, gives a new one."""
    checksums = {path: hashlib.sha256(data).hexdigest() for path, data in survey.files.items()}
    roots = survey.install.roots.values()
    installed_at = {str(root): (root / "__init__.py").stat().st_mtime_ns for root in roots}
    digest = files.digest(files.digest(checksums), installed_at)
    return workspace.cache() / "overlays" / f"vllm-{survey.install.version.public}-{digest[:8]}"


def is_built(survey: Survey) -> bool:
    return not survey.files or (location(survey) / READY).exists()


def awaits_build(survey: Survey) -> bool:
    """Whether a fix is still to be built. A launch builds only the optional patches by itself."""
    has_a_fix = any(survey.findings[id].status == "needed" for id in survey.built)
    has_a_pack = "pack" in survey.built.values()
    return (has_a_fix or has_a_pack) and not is_built(survey)


def require_no_other_copy(survey: Survey, env: dict[str, str]) -> None:
    """Refuse a checkout on the profile's PYTHONPATH, which the overlay would hide in silence."""
    folders = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    for folder in folders:
        for package in PACKAGES:
            copy = files.expand(folder) / package
            root = survey.install.root(package)
            if (copy / "__init__.py").is_file() and not (root and copy.samefile(root)):
                raise BadInput(
                    f"engine.env.PYTHONPATH names {copy}, and the patches are for the packages in "
                    f"{survey.install.site}. To run that copy, export PYTHONPATH in your shell "
                    "instead, or name an interpreter that has it in engine.python."
                )


def loading_variables(survey: Survey, env: dict[str, str], path: Path) -> dict[str, str]:
    """The variables that put the overlay at `path` first, and name its tables."""
    require_no_other_copy(survey, env)
    variables = {name: str(path / file) for name, file in survey.variables.items()}
    search_path = [str(path)]
    if earlier := env.get("PYTHONPATH") or os.environ.get("PYTHONPATH"):
        search_path.append(earlier)
    return variables | {"PYTHONPATH": os.pathsep.join(search_path)}


def build(profile: Profile) -> overlay.Built | None:
    """Build the overlay, and import what it changes. None when nothing has to change."""
    survey = surveys.require(profile)
    if not survey.files:
        return None
    path = location(survey)
    with FileLock(f"{path}.lock"):  # or a second run's check would unmark the first one's overlay
        built = building.build(survey, path)
        if built.changed or not is_built(survey):
            check_imports(survey, path, engines.require(profile.engine), profile.engine.env)
    return built


def check_imports(survey: Survey, path: Path, python: str, env: dict[str, str]) -> None:
    """Import each patched module in the engine's interpreter, and mark the overlay as ready."""
    sources = [name.removesuffix(".py") for name in survey.files if name.endswith(".py")]
    modules = [name.removesuffix("/__init__").replace("/", ".") for name in sources]
    (path / READY).unlink(missing_ok=True)
    build_locks.clear(path / "aiter" / "jit")
    argv = [python, "-B", "-c", IMPORT, str(path), "vllm", *modules]
    env = search_paths.extended(env | loading_variables(survey, env, path), os.environ)
    with Progress("importing the patched vLLM"):
        problem = processes.run(argv, IMPORT_TIMEOUT_S, env).problem
    if problem:
        raise Failed(
            f"The patched vLLM does not import, so it will not be launched: {problem}\n"
            "Mend your own patch, or leave one of the workbench's out with patches.skip."
        )
    (path / READY).touch()
