"""Adjusts a profile to the installed vLLM, and to the canary when that is its model."""

from pathlib import Path

from packaging.version import Version

from dsv4lab import profile as profiles
from dsv4lab.profile import Profile, Settings
from dsv4lab.server import patching


def load(name: str | Path, settings: Settings = None, version: Version | None = None) -> Profile:
    """The profile as it will run here. `settings` win over whatever the fitting changes."""
    loaded = profiles.load(name, settings)
    fitted = to_release(loaded, version)
    if fitted.model.source == "canary":
        from dsv4lab.server import canary_fitting

        fitted = canary_fitting.fit(fitted, settings)
    fitted = patching.with_kernels(fitted)
    changed = profiles.differences(loaded, fitted) if fitted is not loaded else {}
    changed.pop("releases", None)
    if changed:
        listed = ", ".join(f"{key}={profiles.written(new)}" for key, (_, new) in changed.items())
        print(f"To suit this vLLM and model, {loaded.name} runs with: {listed}")
    return fitted


def to_release(profile: Profile, version: Version | None = None) -> Profile:
    """The profile with the flags that `releases` gives for a version, by default the engine's."""
    if not profile.releases:
        return profile
    if version is None:
        installed = patching.installed(profile)
        if not installed:
            return profile
        version = installed.version
    for release in sorted(profile.releases, key=lambda release: Version(release.since)):
        if release.flags and Version(version.base_version) >= Version(release.since):
            profile = profiles.change(profile, {"engine.flags": release.flags})
    return profile
