"""Finds what is wrong with a profile before its launch. Nothing is started or changed."""

from collections.abc import Callable

from dsv4lab.profile import Profile
from dsv4lab.server.preflight import engine, machine, model, paths, settings
from dsv4lab.server.preflight.deployment import require_deployable as require_deployable
from dsv4lab.server.preflight.engine import defects as defects
from dsv4lab.server.preflight.problems import Problem, Problems, gathered
from dsv4lab.server.preflight.settings import address as address
from dsv4lab.server.preflight.settings import expected_kinds as expected_kinds
from dsv4lab.server.preflight.settings import swept_path as swept_path
from dsv4lab.server.preflight.settings import tuned_paths as tuned_paths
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
    if profile.launches and launch:
        chosen += [*model.CHECKS, *engine.CHECKS, *machine.CHECKS, paths.missing]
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
