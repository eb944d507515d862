"""The preflight of a deployment. It runs elsewhere, so this machine is not looked at."""

from typing import TYPE_CHECKING

from dsv4lab import verdicts
from dsv4lab.errors import Failed, NotJudged
from dsv4lab.profile import Profile, change
from dsv4lab.server.preflight.problems import gathered
from dsv4lab.verdicts import Check

if TYPE_CHECKING:
    from dsv4lab.server.stack import JudgedStack

OVERRIDE = "To write the stack all the same, pass --force."


def require_deployable(profile: Profile, stack: "JudgedStack", force: bool = False) -> list[str]:
    """Like `require_sound`, for a stack that runs in the profile's image."""
    changes = {"engine.launcher": "compose", "engine.port": stack.port}
    if hasattr(profile, "ray"):  # a sweep on Ray does not go with that launcher
        changes["ray.address"] = None
    return require_sound(change(profile, changes), stack, force)


def require_sound(profile: Profile, stack: "JudgedStack", force: bool = False) -> list[str]:
    """Raise if the stack will not start, or if its answers are wrong or may be.

    With `force`, nothing is raised. Returns all that the user is to be warned of.
    """
    from dsv4lab.server.preflight import engine, model

    problems = gathered([*engine.OF_THE_FLAGS, *model.OF_THE_FLAGS], profile)
    errors = [problem.message for problem in problems if problem.level == "error"]
    warnings = [problem.message for problem in problems if problem.level == "warning"]
    faults = [*stack.defects, *errors]
    checks = [Check.fact("its flags and patches", not faults)]
    checks += [Check.not_made("its answers", doubt) for doubt in stack.doubts]
    verdict = verdicts.decide(checks)
    if verdict != verdicts.PASSED and not (force or profile.engine.ignore_preflight):
        message = "\n".join([*faults, *stack.doubts, OVERRIDE])
        raise Failed(message) if verdict == verdicts.FAILED else NotJudged(message)
    return list(dict.fromkeys([*faults, *stack.warnings, *warnings]))
