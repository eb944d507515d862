"""The mistakes in this experiment's settings that can be found before a launch."""

from pathlib import Path

from dsv4lab.experiments.tool_calls.stage import ToolCallSettings
from dsv4lab.profile import Profile
from dsv4lab.server.preflight.problems import Problems


def _users_cases(profile: Profile) -> Problems:
    """Read the user's files of cases. A mistake raises."""
    for path in ToolCallSettings.of(profile).files:
        from dsv4lab.experiments.tool_calls import tool_files

        tool_files.read(Path(path))
    return []


CHECKS = (_users_cases,)
