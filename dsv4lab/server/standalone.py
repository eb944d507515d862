"""Gathers what a server needs to run without the workbench. report/export.py writes it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from dsv4lab import profile as profiles
from dsv4lab.base import privacy
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, Settings
from dsv4lab.runs import run_folder
from dsv4lab.server import (
    engines,
    fitting,
    launcher,
    patching,
    preflight,
    snapshot,
    stack,
    surroundings,
    weights,
)
from dsv4lab.server.launcher.native import NativeLauncher
from dsv4lab.server.machine import packages
from dsv4lab.server.machine.variables import OF_ONE_MACHINE
from dsv4lab.tools import deploy

NO_SOURCE = (
    "A stack is made for one vLLM, whose source must be read. Name a copy in patches.vllm_dir."
)
TRIED_WITH = ("torch", "triton")  # a trial of the fast kernels holds only for their versions


@dataclass(frozen=True, kw_only=True)
class Standalone:
    survey: patching.Survey
    port: int
    image: str | None  # that has this vLLM, if one is known
    variables: dict[str, str]
    versions: list[tuple[str, list[str]]]  # each that is required, with its package's names
    alarms: list[str]  # its answers are wrong, or may be
    warnings: list[str]  # the alarms, and all lesser things

    @property
    def changed_packages(self) -> set[str]:
        """The packages that are patched. The folder of GEMM tables is none."""
        return {path.partition("/")[0] for path in self.survey.files} - {"tuning"}


def load(name: str | Path, settings: Settings = None) -> Profile:
    """The profile, fitted to the vLLM that it would be exported for."""
    if run_folder(name):
        raise BadInput(f"{name} is a run. Name its profile, or the profile that it wrote.")
    if Path(name).is_file() and Path(name).suffix not in profiles.ENDINGS:
        raise BadInput(f"{name} is no profile. `dsv4lab import` makes one from a launch file.")
    loaded = profiles.load(name, settings)
    install = patching.installed(loaded) or patching.in_image(loaded)
    return fitting.load(name, settings, install.version if install else None)


def gather(profile: Profile, force: bool = False) -> Standalone:
    """Raises if the server will not start, or if its answers are wrong or may be, unless forced."""
    if not (launcher.of(profile).starts_server and engines.is_vllm(profile)):
        raise BadInput(f"The profile {profile.name} starts no vLLM, so there is nothing to export.")
    python = engines.find(profile.engine)
    is_of_the_image = bool(profile.stack.image) and not python
    survey = stack.survey_of_the_image(profile) if is_of_the_image else patching.plan(profile)
    if not survey:
        why = f"{python} has no vLLM." if python else engines.status(profile.engine)
        raise BadInput(f"{NO_SOURCE}\n{why}")
    patching.require_no_other_copy(survey, profile.engine.env)
    if config := weights.known_config(profile.model):
        weights.overridden(profile.model, config)  # which refuses a mistyped key

    judged = stack.JudgedStack({}, profile.engine.port or deploy.PORT)
    stack.judge_patches(judged, survey, may_be_on_amd=_may_be_on_amd(profile, python))
    require = preflight.require_deployable if is_of_the_image else preflight.require_sound
    warnings = require(profile, judged, force)
    if python and profile.patches.vllm_dir:
        warnings.append(f"patches.vllm_dir is not read, since the engine is here: {python}.")
    exported, left_out = _exported(profile)
    if exported:
        warnings.append(f"These variables come from your shell: {', '.join(exported)}.")
    if left_out:
        warnings.append(
            f"These variables of your shell are left out: {', '.join(left_out)}. "
            "If the engine needs one, name it in engine.env."
        )
    return Standalone(
        survey=survey,
        port=judged.port,
        image=_image(profile, survey),
        variables=exported | NativeLauncher(profile).variables(),
        versions=_versions(survey),
        alarms=[*judged.defects, *judged.doubts],
        warnings=warnings,
    )


def _may_be_on_amd(profile: Profile, python: str | None) -> bool:
    """An engine that is here shows what it runs on. A copy of its source does not."""
    return engines.is_vllm_for_a_gpu(profile) and not python


def _exported(profile: Profile) -> tuple[dict[str, str], list[str]]:
    """The shell's variables that reach the engine, and the names of those that cannot travel."""
    reaching = snapshot.steering(profile, os.environ) | surroundings.variables(profile)
    masked = privacy.mask_variables(reaching)
    own = NativeLauncher(profile).variables()
    carried = {}
    left_out = []
    for name, value in sorted(reaching.items()):
        if name in own:
            continue
        is_a_place = OF_ONE_MACHINE.search(name) or name in ("PYTHONPATH", "LD_PRELOAD")
        if is_a_place or masked[name] != value:
            left_out.append(name)
        else:
            carried[name] = value
    return carried, left_out


def _image(profile: Profile, survey: patching.Survey) -> str | None:
    """The profile's image, unless it is known to have another vLLM."""
    in_image = patching.in_image(profile)
    if in_image and in_image.version.public != survey.install.version.public:
        return None
    return profile.stack.image


def _versions(survey: patching.Survey) -> list[tuple[str, list[str]]]:
    versions = {"vllm": str(survey.install.version)}
    if patching.FAST_KERNELS in survey.built and survey.kernels and survey.kernels.machine:
        versions |= {name: survey.kernels.machine[name] for name in TRIED_WITH}
    return [(each, packages.DISTRIBUTIONS[name]) for name, each in versions.items() if each]
