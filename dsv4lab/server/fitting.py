"""Adjusts a profile to the installed vLLM, and to the canary when that is its model."""

from pathlib import Path

from packaging.version import Version

from dsv4lab import experiments
from dsv4lab import profile as profiles
from dsv4lab.base.files import Json
from dsv4lab.profile import Profile, Settings
from dsv4lab.profile.flags import speculation, speculation_flags
from dsv4lab.server import patching
from dsv4lab.server.weights import canary

CANARY_RECALL_TOKENS = 8192  # beyond this the canary misses needles on a sound stack too


def load(name: str | Path, settings: Settings = None, version: Version | None = None) -> Profile:
    """The profile as it will run here. `settings` win over whatever the fitting changes."""
    loaded = profiles.load(name, settings)
    fitted = to_release(loaded, version)
    if fitted.model.source == "canary":
        fitted = profiles.change(profiles.change(fitted, _canary_limits(fitted)), settings)
        fitted = profiles.change(fitted, {"model.id": with_drafter(str(fitted.model.id), fitted)})
    fitted = patching.with_kernels(fitted)
    changed = profiles.differences(loaded, fitted)
    said = [f"{k}={profiles.written(new)}" for k, (_, new) in changed.items() if k != "releases"]
    if said:
        print(f"To suit this vLLM and model, {loaded.name} runs with: {', '.join(said)}")
    return fitted


def to_release(profile: Profile, version: Version | None = None) -> Profile:
    """The profile with the flags that `releases` gives for a version, by default the engine's."""
    installed = patching.installed(profile) if profile.releases and not version else None
    version = installed.version if installed else version
    for release in sorted(profile.releases, key=lambda release: Version(release.since)):
        if version and release.flags and Version(version.base_version) >= Version(release.since):
            profile = profiles.change(profile, {"engine.flags": release.flags})
    return profile


def _drafter(profile: Profile) -> str | None:
    """Which of the canary's drafters the profile's speculation needs."""
    drafting = speculation(profile.engine.flags)
    method = str(drafting.get("method"))
    named = [name for name in canary.DRAFTER_LAYERS if method.endswith(name)]
    return named[0] if named and not drafting.get("model") else None


def with_drafter(id: str, profile: Profile) -> str:
    drafter = _drafter(profile)
    return f"{canary.split(id)[0]}-{drafter}" if drafter else id


def canary_can_speculate(profile: Profile) -> bool:
    """Whether the profile speculates, with no weights or with a drafter that the canary has."""
    method = str(speculation(profile.engine.flags).get("method"))
    return method.startswith(("ngram", "suffix")) or bool(_drafter(profile))


def left_out(profile: Profile) -> list[str]:
    """The profile's flags that the canary cannot honour."""
    flags = profile.engine.flags
    unfit = [flag for flag in flags if flag.partition(".")[0] in canary.UNFIT_FLAGS]
    return unfit if canary_can_speculate(profile) else speculation_flags(flags) + unfit


def canary_engine(profile: Profile) -> Json:
    """The changes that let the profile's engine serve the canary."""
    flags = dict.fromkeys(left_out(profile))
    changes: Json = {"engine.flags": flags} if flags else {}
    if not _drafter(profile):
        milestones = profile.engine.milestones
        changes["engine.milestones"] = [text for text in milestones if "draft" not in text.lower()]
    return changes


def _canary_limits(profile: Profile) -> Json:
    """The changes that keep every stage within what the canary can do. It calls no tools."""
    changes = canary_engine(profile)
    for section in experiments.sections():
        changes |= section.for_the_canary(profile, CANARY_RECALL_TOKENS)
    return changes
