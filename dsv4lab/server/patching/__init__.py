"""The one door to dsv4lab/patches/: it turns a profile into a patched vLLM.

    survey = patching.plan(profile)  # what this vLLM needs, with the edits held in memory
    patching.build(profile)          # writes them as an overlay, and checks that it imports

The functions here answer at once for a profile that has no vLLM. Those in the files beside this
one load patches/, and so are imported at their first use. Call them as `patching.NAME` too.

    surveys.py    judges the patches for a profile's vLLM, flags and GPU
    overlays.py   builds the overlay, and gives the variables that load it
    lookups.py    questions about the catalogue, a pack, an image and vLLM's source
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.server import launcher

if TYPE_CHECKING:
    from dsv4lab.patches import Install as Install
    from dsv4lab.patches.defects import Defect as Defect
    from dsv4lab.patches.survey import Survey as Survey
    from dsv4lab.profile import Profile
    from dsv4lab.server.patching.lookups import *  # noqa: F403
    from dsv4lab.server.patching.overlays import *  # noqa: F403
    from dsv4lab.server.patching.surveys import *  # noqa: F403

FAST_KERNELS = "fast_kernels"  # their id, in patches.skip and in `Survey.built`
PARTS = ("lookups", "surveys", "overlays")


def installed(profile: Profile) -> Install | None:
    """The vLLM that the profile runs on, if there is one."""
    folder = profile.patches.vllm_dir
    is_in_image = profile.engine.launcher == "compose"
    if not (folder or is_in_image or launcher.of(profile).starts_server):
        return None

    from dsv4lab.server import engines
    from dsv4lab.server.patching import lookups

    python = engines.find(profile.engine)
    if folder and not python:
        return lookups.install_at(Path(folder))
    if is_in_image:
        return lookups.in_image(profile)
    if python and engines.is_vllm(profile):
        return lookups.install_of(engines.describe(python))
    return None


def plan(profile: Profile) -> Survey | None:
    """The patches that the profile needs. None if its engine is not a vLLM that can be found."""
    if not (install := installed(profile)):
        return None

    from dsv4lab.server.patching import surveys

    return surveys.cached_survey(install, profile)


def forget() -> None:
    """Look at the engine afresh, since its source has changed."""
    from dsv4lab.server import engines
    from dsv4lab.server.patching import surveys

    surveys.clear_cache()
    engines.describe.cache_clear()


def with_kernels(profile: Profile) -> Profile:
    """The profile with the fast kernels that were last tried here, if the canary passed."""
    was_ever_tried = (workspace.outputs() / "kernels").is_dir()
    if profile.patches.kernels or not was_ever_tried:
        return profile
    if not launcher.of(profile).is_on_this_machine:
        return profile

    from dsv4lab.server.patching import surveys

    return surveys.with_latest_tryout(profile)


def known_defects(profile: Profile) -> list[Defect]:
    """What is known to change the answers of the engine that the profile launches."""
    survey = plan(profile) if launcher.of(profile).starts_server else None
    if not survey:
        return []

    from dsv4lab.server.patching import surveys

    return surveys.defects_of(survey)


def content(survey: Survey | None) -> str:
    """A name for what the overlay changes, the same on every machine. Record ids hash it."""
    return survey.content() if survey else files.digest({})


def stored_files(survey: Survey | None) -> list[files.Json]:
    """The overlay's files with their diffs, as a run keeps them for `compare` and `bundle`."""
    if not survey:
        return []

    from dsv4lab.patches import status

    return status.stored_files(survey)


def variables(
    survey: Survey | None, env: dict[str, str], path: Path | None = None
) -> dict[str, str]:
    """The variables that make the engine and its workers load the overlay."""
    if not survey or not survey.files:
        return {}

    from dsv4lab.server.patching import overlays

    return overlays.loading_variables(survey, env, path or overlays.location(survey))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if not name.startswith("_") and name not in PARTS:
            for part in PARTS:
                module = importlib.import_module(f"{__name__}.{part}")
                if name in module.__all__:
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
