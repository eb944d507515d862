"""Finds what is wrong with a profile before its launch. Nothing is started or changed.

    problems = preflight.check(profile)    # every error and warning
    preflight.blocking(profile, problems)  # those that stop a launch

A check is a function from a profile to its problems. native.py, compose.py and external.py list
the checks that apply to each launcher. An experiment adds checks in its own preflight.py: its
CHECKS are of the settings alone, and its LAUNCH_CHECKS look at the engine that would be launched.
"""

import contextlib

from dsv4lab import experiments
from dsv4lab.conclusion import say
from dsv4lab.errors import LabError
from dsv4lab.profile import Profile
from dsv4lab.server import launcher
from dsv4lab.server.preflight.deployment import require_deployable as require_deployable
from dsv4lab.server.preflight.deployment import require_sound as require_sound
from dsv4lab.server.preflight.problems import FIX_LEFT_OUT, Problem, ProfileCheck, gathered
from dsv4lab.verdicts import Check

OVERRIDE = "To launch all the same, pass --force or set engine.ignore_preflight=true."
NEVER_IGNORED = ("open_server", "no_url")  # an open server has an opt-out of its own


def settings_problems(profile: Profile) -> list[Problem]:
    """Mistakes in the profile itself, which are the same on every machine."""
    return check(profile, launch=False)


def check(profile: Profile, *, launch: bool = True) -> list[Problem]:
    """Every problem at once, errors first."""
    checklist = launcher.load(profile).checklist()
    chosen = [*checklist.of_the_settings, *_of_the_experiments("CHECKS")]
    if launch and checklist.of_a_launch:
        chosen += [*checklist.of_a_launch, *_of_the_experiments("LAUNCH_CHECKS")]
    return gathered(chosen, profile)


def blocking(profile: Profile, problems: list[Problem], compared: bool = False) -> list[Problem]:
    """The errors that stop a launch. engine.ignore_preflight lifts all but two kinds.

    A server that is `compared` with its run's own, as a stock arm is, may leave fixes out.
    """
    errors = [problem for problem in problems if problem.level == "error"]
    if compared:
        errors = [problem for problem in errors if problem.kind != FIX_LEFT_OUT]
    if profile.engine.ignore_preflight:
        errors = [problem for problem in errors if problem.kind in NEVER_IGNORED]
    return errors


def checks(profile: Profile, problems: list[Problem]) -> list[Check]:
    """What gives `dsv4lab check` its verdict: the `problems`, and what could not be examined."""
    has_errors = any(problem.level == "error" for problem in problems)
    made = [Check.fact(say("the profile"), not has_errors)]
    for gap in launcher.load(profile).checklist().gaps:
        with contextlib.suppress(LabError):  # that is among the problems
            made += gap(profile)
    return made


def _of_the_experiments(name: str) -> list[ProfileCheck]:
    """The checks that the experiments list under this name, each in its preflight.py."""
    return [check for part in experiments.parts("preflight") for check in getattr(part, name, ())]
