"""Chooses the patches for a profile's vLLM, builds their overlay, and checks that it imports."""

import contextlib
import hashlib
import os
from pathlib import Path

from filelock import FileLock

from dsv4lab import patches, workspace
from dsv4lab.base import files, overlay, processes
from dsv4lab.base.files import Json
from dsv4lab.base.progress import Progress
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput, Failed
from dsv4lab.patches import Install, catalogue, fast, own, pack, status, tables
from dsv4lab.patches.defects import Defect
from dsv4lab.patches.status import Survey
from dsv4lab.profile import change
from dsv4lab.profile.schema import Engine, Patches, Profile
from dsv4lab.server import build_locks, engines
from dsv4lab.server.environment import Gpu

READY = ".dsv4lab-imports"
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
_plans: dict[str, Survey] = {}  # a survey takes about a second, and a launch asks many times


def installed(profile: Profile) -> Install | None:
    """The vLLM that the profile runs on, if there is one."""
    if profile.patches.vllm_dir and not engines.find(profile.engine):
        return patches.install_at(Path(profile.patches.vllm_dir))
    if engines.in_container(profile.engine):
        return in_image(profile)
    python = engines.find(profile.engine) if engines.is_vllm(profile) else None
    packages = engines.describe(python) if python else {}
    roots = {name: Path(path) for name, path in packages.get("folders", {}).items() if path}
    if "vllm" not in roots or not packages.get("vllm"):
        return None
    return Install(patches.parse_version(packages["vllm"]), roots)


def in_image(profile: Profile) -> Install | None:
    """The vLLM of `stack.image`, where its version is known."""
    version = pack.image_version(str(profile.stack.image)) or profile.patches.pack_version
    return Install(patches.parse_version(version), {}, unseen=True) if version else None


def plan(profile: Profile) -> Survey | None:
    """The patches that the profile needs. None if its engine is not a vLLM that can be found."""
    if not (found := installed(profile)):
        return None
    python, engine = engines.find(profile.engine), profile.engine
    settings = profile.patches.model_dump(), engine.flags, engine.env, _aiters_variables(engine)
    named = [file for file, _ in own.listed(profile.patches.files)]
    named += map(Path, profile.patches.gemm_tables)
    if trial := profile.patches.kernels:  # the canary's verdict is written into it
        named.append(fast.folder() / f"{trial}.json")
    edited = [(file, file.stat().st_mtime_ns) for file in named if file.exists()]
    key = files.digest(str(found), python, settings, edited)
    if key not in _plans:
        _plans[key] = survey_of(found, profile.patches, python, engine)
    return _plans[key]


def forget() -> None:
    """Look at the engine afresh, since its source has changed."""
    _plans.clear()
    engines.describe.cache_clear()


def _aiters_variables(engine: Engine | None) -> dict[str, str]:
    every = engines.variables(engine) if engine else os.environ
    return {name: value for name, value in every.items() if name.startswith("AITER_")}


def amd_gpu(python: str | None, engine: Engine | None = None) -> Gpu | None:
    """An AMD GPU that the engine runs on, or else the machine's first."""
    cards = [card for card in engines.gpus(python) if (card.architecture or "").startswith("gfx")]
    return next(iter((engine and engines.its_gpus(engine, cards)) or cards), None)


def target(
    settings: Patches, python: str | None, engine: Engine | None
) -> tuple[str | None, int | None]:
    """The architecture and the compute units of the AMD GPU that is patched for."""
    card = amd_gpu(python, engine)
    gpu, units = (card.architecture, card.compute_units) if card else (None, None)
    return settings.gpu or gpu, settings.compute_units or units


def survey_of(
    found: Install, settings: Patches, python: str | None, engine: Engine | None
) -> Survey:
    """Check every patch against this vLLM.

    With no engine, or with one that reads more flags from a file, any flags are taken as possible.
    """
    gpu, units = target(settings, python, engine)
    flags = engine.flags if engine and "config" not in engine.flags else None
    supplied = None
    if settings.pack:
        supplied = pack.read(Path(settings.pack), found, gpu, units, settings.pack_version)
        supplied.warnings += pack.unlike(supplied, engine) if engine else []
    theirs, tuned = own.read(settings.files, found), tables.read(settings.gemm_tables, gpu, units)
    chosen = settings.model_dump(include={"enable", "skip"})
    chosen["variables"] = _aiters_variables(engine)
    survey = status.survey(found, gpu, flags, pack=supplied, theirs=theirs, tables=tuned, **chosen)
    if settings.kernels and fast.ID not in catalogue.skipped(settings.skip):
        _add_kernels(survey, settings.kernels, engine)
    return survey


def stack(survey: Survey, engine: Engine) -> Json:
    """All that a trial of the kernels depends on. The survey is one without them."""
    python = engines.find(engine)
    cards, packages = engines.gpus(python), engines.describe(python) if python else {}
    card = next(iter(engines.its_gpus(engine, cards) or cards), Gpu())
    return {
        "gpu": card.name or card.architecture,
        "architecture": survey.gpu,
        "compute_units": card.compute_units,
        **{name: packages.get(name) for name in ("vllm", "torch", "triton", "aiter", "emulated")},
        "variables": {k: v for k, v in engines.variables(engine).items() if "VLLM_ROCM_" in k},
        "ranks": engine.flags.get("tensor-parallel-size", 1),
        "code": fast.Site(survey.install, survey.files).code(),
    }


def _add_kernels(survey: Survey, name: str, engine: Engine | None) -> None:
    """They come last, since each was timed against what the other patches leave."""
    trial = fast.read(name)
    if not (trial and engine) or trial.canary is False or trial.stack != stack(survey, engine):
        survey.kernel_warnings.append(
            say(
                "The kernels are off: the trial {name} is missing, failed the canary, or was "
                "of another GPU, software or patches.",
                name=name,
            )
        )
        return
    if not trial.canary:
        survey.kernel_warnings.append(
            say(
                "The kernels of the trial {name} are on, and have not passed the canary yet.",
                name=name,
            )
        )
    for path, content in fast.Site(survey.install, survey.files).switched(trial).items():
        survey.files[path], survey.built[fast.ID] = content, "ours"
        survey.changed_by.setdefault(path, []).append(fast.ID)


def with_kernels(profile: Profile) -> Profile:
    """The profile with the kernels that were last tried here, if the canary passed with them."""
    settings, survey = profile.patches, None
    with contextlib.suppress(BadInput):  # the preflight reports it
        wanted = not settings.kernels and fast.ID not in catalogue.skipped(settings.skip)
        survey = plan(profile) if wanted and fast.folder().is_dir() else None
    if not (survey and survey.gpu) or engines.in_container(profile.engine):
        return profile
    if (trial := fast.latest(stack(survey, profile.engine))) and trial.canary:
        return change(profile, {"patches.kernels": trial.name})
    print("The fast kernels are off: no trial has passed with this GPU, software and patches.")
    return profile


def known_defects(profile: Profile) -> list[Defect]:
    """What is known to change the answers of the engine that the profile launches."""
    planned = plan(profile) if profile.launches else None
    return status.known_defects(planned) if planned else []


def require(profile: Profile) -> Survey:
    engines.require(profile.engine)
    if planned := plan(profile):
        return planned
    raise Failed(f"{engines.find(profile.engine)} has no vLLM to patch.")


def content(planned: Survey | None) -> str:
    """A name for what the overlay changes, the same on every machine."""
    changed = planned.files if planned else {}
    return files.digest({path: hashlib.sha256(data).hexdigest() for path, data in changed.items()})


def location(planned: Survey) -> Path:
    """The overlay's folder. A package that was installed again gets a new one."""
    roots = planned.install.roots.values()
    stats = {str(root): (root / "__init__.py").stat().st_mtime_ns for root in roots}
    name = f"vllm-{planned.install.version.public}-{files.digest(content(planned), stats)[:8]}"
    return workspace.cache() / "overlays" / name


def is_built(planned: Survey) -> bool:
    return not planned.files or (location(planned) / READY).exists()


def awaits_build(planned: Survey) -> bool:
    """Whether a fix is still to be built. A launch builds only the optional patches by itself."""
    needed = any(planned.findings[id].status == "needed" for id in planned.built)
    return (needed or "pack" in planned.built.values()) and not is_built(planned)


def variables(
    planned: Survey | None, env: dict[str, str], path: Path | None = None
) -> dict[str, str]:
    """The variables that make the engine and its workers load the overlay."""
    if not planned or not planned.files:
        return {}
    path = path or location(planned)
    before = env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
    named = {name: str(path / file) for name, file in planned.variables.items()}
    return named | {"PYTHONPATH": os.pathsep.join(filter(None, [str(path), before]))}


def build(profile: Profile) -> overlay.Built | None:
    """Build the overlay, and import what it changes. None when nothing has to change."""
    planned = require(profile)
    if not planned.files:
        return None
    path = location(planned)
    with FileLock(f"{path}.lock"):  # or a second run's check would unmark the first one's overlay
        built = status.build(planned, path)
        if built.changed or not is_built(planned):
            check_imports(planned, path, engines.require(profile.engine), profile.engine.env)
    return built


def check_imports(planned: Survey, path: Path, python: str, env: dict[str, str]) -> None:
    sources = [name.removesuffix(".py") for name in planned.files if name.endswith(".py")]
    modules = [name.removesuffix("/__init__").replace("/", ".") for name in sources]
    (path / READY).unlink(missing_ok=True)
    build_locks.clear(path / "aiter" / "jit")
    argv = [python, "-B", "-c", IMPORT, str(path), "vllm", *modules]
    env = env | variables(planned, env, path)
    with Progress("importing the patched vLLM"):
        problem = processes.run(argv, IMPORT_TIMEOUT_S, env).problem
    if problem:
        raise Failed(
            f"The patched vLLM does not import, so it will not be launched: {problem}\n"
            "Mend your own patch, or leave one of the workbench's out with patches.skip."
        )
    (path / READY).touch()
