"""What a preflight has examined, as the checks that give `dsv4lab check` its verdict.

`check` is a first step, so the engine and the weights may not be here yet. It then judges what it
can read, and lists the rest.
"""

import contextlib
from collections.abc import Iterator

from dsv4lab.conclusion import say
from dsv4lab.errors import LabError
from dsv4lab.patches import status
from dsv4lab.profile import Profile
from dsv4lab.server import engines, kv_budget, patching, weights
from dsv4lab.server.preflight.problems import Problem
from dsv4lab.tools import deploy, kv_plan
from dsv4lab.verdicts import Check


def checks(profile: Profile, problems: list[Problem]) -> list[Check]:
    """`problems` are those that the preflight found in this profile."""
    has_errors = any(problem.level == "error" for problem in problems)
    found = [Check.fact(say("the profile"), not has_errors)]
    if not profile.launches:
        why = say("Someone else starts it, and this command asks it nothing.")
        return [*found, Check.not_offered(say("the server"), why)]
    for part in (_weights, _engine, _kv_budget):
        with contextlib.suppress(LabError):  # that is among the problems
            found += part(profile)
    return found


def _weights(profile: Profile) -> Iterator[Check]:
    if not any(weights.location(profile.model).glob("[!.]*")):
        yield Check.not_offered(say("the weights"), say("They are not here yet."))


def _engine(profile: Profile) -> Iterator[Check]:
    name = say("the engine's flags and patches")
    if engines.in_container(profile.engine):
        in_doubt = bool(deploy.make(profile).doubts)
    elif planned := patching.plan(profile):
        in_doubt = bool(status.in_doubt(planned))
        if not planned.gpu and not profile.engine.install:
            yield Check.not_offered(say("the fixes for an AMD GPU"), say("None was found here."))
    else:
        in_doubt = False
        if not engines.find(profile.engine):
            yield Check.not_offered(name, say("The engine is not installed here yet."))
    if in_doubt:
        yield Check.not_made(name, say("It is not known whether this engine answers rightly."))


def _kv_budget(profile: Profile) -> Iterator[Check]:
    name = say("the KV budget")
    if not engines.is_vllm(profile):
        return
    try:
        plan = kv_budget.budget_of(profile).plan
    except kv_plan.NoRule as why:
        yield Check.not_offered(name, str(why))
        return
    if plan.kv_bytes is not None and not plan.has_room:
        yield Check.not_made(name, say("It probably does not fit. Only a launch can tell."))
    elif plan.fits is None:
        yield Check.not_offered(name, say("Only a launch can tell whether it fits."))
