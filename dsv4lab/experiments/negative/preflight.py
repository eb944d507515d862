"""The mistakes in this experiment's settings that can be found before a launch."""

from dsv4lab.errors import suggest
from dsv4lab.experiments.negative.stage import NegativeCase
from dsv4lab.profile import Profile, change
from dsv4lab.server import launcher
from dsv4lab.server.preflight.problems import Problems, error
from dsv4lab.server.preflight.settings import try_overrides
from dsv4lab.tools.diagnosis import KINDS


def expected_kinds(profile: Profile) -> Problems:
    """An error for each negative case whose `expect` is not a kind of failure."""
    for name, case in NegativeCase.every(profile).items():
        if case.expect not in KINDS:
            message = f"negative_cases.{name}.expect: no failure is called '{case.expect}'."
            hint = suggest(case.expect, KINDS) or f" The kinds are: {', '.join(KINDS)}."
            yield error("settings", message + hint)


def _changes(profile: Profile) -> Problems:
    """Try the settings of each case. A mistake raises."""
    if launcher.of(profile).starts_server:
        for case in NegativeCase.every(profile).values():
            try_overrides(change(profile, case.set))
    return []


CHECKS = (_changes, expected_kinds)
