"""Judges the patches for a profile's vLLM, flags and GPU."""

import os
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput, Failed
from dsv4lab.patches import Install, catalogue, fast, own, pack, status, tables
from dsv4lab.patches.defects import Defect
from dsv4lab.patches.status import GPU_NOT_KNOWN, UNSEEN, Survey, in_doubt, lesser_warnings
from dsv4lab.profile import change
from dsv4lab.profile.schema import Engine, Patches, Profile
from dsv4lab.server import engines, patching
from dsv4lab.server.environment import Gpu

__all__ = [
    "GPU_NOT_KNOWN",
    "UNSEEN",
    "amd_gpu",
    "defects_of",
    "in_doubt",
    "lesser_warnings",
    "require",
    "stack",
    "survey_of",
    "target",
]

_surveys: dict[str, Survey] = {}  # a survey takes about a second, and a launch asks many times


def require(profile: Profile) -> Survey:
    """Like `plan`, for a profile that must have a vLLM."""
    python = engines.require(profile.engine)
    if survey := patching.plan(profile):
        return survey
    raise Failed(f"{python} has no vLLM to patch.")


def cached_survey(install: Install, profile: Profile) -> Survey:
    """The profile's survey. It is made again only if a setting or a named file has changed."""
    engine = profile.engine
    python = engines.find(engine)
    settings = profile.patches.model_dump(), engine.flags, engine.env, _aiters_variables(engine)
    key = files.digest(str(install), python, settings, _modified_times(profile.patches))
    if key not in _surveys:
        _surveys[key] = survey_of(install, profile.patches, python, engine)
    return _surveys[key]


def clear_cache() -> None:
    _surveys.clear()


def _modified_times(settings: Patches) -> list[tuple[Path, int]]:
    """When each file that the settings name was last changed."""
    paths = [path for path, _ in own.listed(settings.files)]
    paths += map(Path, settings.gemm_tables)
    if settings.kernels:  # the canary's verdict is written into the tryout's file
        paths.append(fast.folder() / f"{settings.kernels}.json")
    return [(path, path.stat().st_mtime_ns) for path in paths if path.exists()]


def defects_of(survey: Survey) -> list[Defect]:
    """What is known to change the engine's answers, with the overlay as it is planned."""
    return status.known_defects(survey)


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


def with_latest_tryout(profile: Profile) -> Profile:
    """The profile with the newest tryout on this GPU and software, if the canary passed it."""
    try:
        if fast.ID in catalogue.skipped(profile.patches.skip):
            return profile
        survey = patching.plan(profile)
    except BadInput:  # the preflight reports it
        return profile
    if not (survey and survey.gpu):
        return profile
    tryout = fast.latest(stack(survey, profile.engine))
    if tryout and tryout.canary:
        return change(profile, {"patches.kernels": tryout.name})
    print("The fast kernels are off: no trial has passed with this GPU, software and patches.")
    return profile
