"""A run's copy of the user's own patches (patches.files). The run is tied to their content.

run.json names each copy, which lies in the run's folder patches/:

    "own_patches": {DIGEST_OF_THE_PATHS: DIGEST_OF_THE_CONTENT}
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, arms, change
from dsv4lab.runs import Run
from dsv4lab.server import patching

OVERLAY_FILES = ".files.json"  # in the copy, for the run's own profile


def survey_of(profile: Profile) -> patching.Survey | None:
    """The survey of a profile that has patches of the user's, if they apply."""
    if not profile.patches.files:
        return None
    try:
        return patching.plan(profile)
    except BadInput:  # the preflight reports it
        return None


def keep(run: Run, profile: Profile) -> None:
    """Copy the user's own patches into the run, for the profile and for each of its arms."""
    if were_edited(run, profile):
        raise BadInput(
            f"patches.files has been edited since the run {run.name} began. Start a new run."
        )
    for variant in _with_its_arms(profile):
        survey = None if kept_folder(run, variant) else survey_of(variant)
        if not survey:
            continue
        folder = run.path / "patches" / files.digest(survey.own.portable)
        for name, text in survey.own.portable.items():
            files.write(folder / name, text)
        if variant.patches == run.profile.patches:
            files.write_json(folder / OVERLAY_FILES, {"files": patching.stored_files(survey)})
        with run.editing() as info:
            info.setdefault("own_patches", {})[files.digest(variant.patches.files)] = folder.name


def were_edited(run: Run, profile: Profile) -> bool:
    """Whether the user's own patches have changed since the run first used them."""
    if not run.read().get("own_patches"):
        return False
    for variant in _with_its_arms(profile):
        kept = kept_folder(run, variant)
        survey = survey_of(variant)
        if kept and survey and kept.name != files.digest(survey.own.portable):
            return True
    return False


def kept_folder(run: Run, profile: Profile) -> Path | None:
    """The run's copy of this profile's patches.files, as one folder."""
    name = run.read().get("own_patches", {}).get(files.digest(profile.patches.files))
    return run.path / "patches" / name if name else None


def kept_overlay(run: Run) -> list[Json]:
    """The files of the overlay with the user's patches. A launch may build it with no stage."""
    kept = kept_folder(run, run.profile)
    if not (kept and (kept / OVERLAY_FILES).exists()):
        return []
    return list(files.read_json(kept / OVERLAY_FILES).get("files", ()))


def _with_its_arms(profile: Profile) -> list[Profile]:
    variants = [profile]
    for changes in arms(profile).values():
        with contextlib.suppress(BadInput):  # the preflight reports an arm that cannot be made
            variants.append(change(profile, changes))
    return variants
