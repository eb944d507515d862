"""The mistakes in this experiment's settings that can be found before a launch."""

from pathlib import Path

from dsv4lab.experiments.profiling.stage import ProfilingSettings
from dsv4lab.profile import Profile
from dsv4lab.server.preflight.problems import Problems


def _own_rules(profile: Profile) -> Problems:
    """Read the user's rules for traces. A mistake raises."""
    if path := ProfilingSettings.of(profile).rules:
        from dsv4lab.tools.traces.rules import Rules

        Rules(Path(path))
    return []


CHECKS = (_own_rules,)
