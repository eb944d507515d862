"""Finds what is wrong with a profile before its launch. Nothing is started or changed.

An experiment adds checks in its own preflight.py. Its CHECKS are of the settings alone, and its
LAUNCH_CHECKS look at the engine that would be launched.
"""

from collections.abc import Callable

from dsv4lab.profile import Profile
from dsv4lab.server.preflight import engine, machine, model, paths, settings
from dsv4lab.server.preflight.deployment import require_deployable as require_deployable
from dsv4lab.server.preflight.engine import defects as defects
from dsv4lab.server.preflight.problems import Problem, Problems, gathered
from dsv4lab.server.preflight.settings import address as address
from dsv4lab.server.preflight.verdict import checks as checks

OVERRIDE = "To launch all the same, pass --force or set engine.ignore_preflight=true."


def settings_problems(profile: Profile) -> list[Problem]:
    """Mistakes in the profile itself, which are the same on every machine."""
    return check(profile, launch=False)


def check(profile: Profile, *, launch: bool = True) -> list[Problem]:
    """Every problem at once, errors first."""
    chosen: list[Callable[[Profile], Problems]] = [*settings.OF_AN_EXTERNAL_SERVER]
    if profile.launches:
        chosen = [*settings.CHECKS]
    chosen += settings.of_the_experiments("CHECKS")
    if profile.launches and launch:
        chosen += [*model.CHECKS, *engine.CHECKS, *machine.CHECKS, paths.missing]
        chosen += settings.of_the_experiments("LAUNCH_CHECKS")
    return gathered(chosen, profile)


def blocking(profile: Profile, problems: list[Problem], compared: bool = False) -> list[Problem]:
    """The errors that stop a launch. engine.ignore_preflight lifts all but two kinds.

    A server that is `compared` with its run's own, as a stock arm is, may leave fixes out.
    """
    errors = [problem for problem in problems if problem.level == "error"]
    if compared:
        errors = [problem for problem in errors if problem.kind != engine.FIX_LEFT_OUT]
    if profile.engine.ignore_preflight:  # an open server has an opt-out of its own
        return [problem for problem in errors if problem.kind in ("open_server", "no_url")]
    return errors
