"""The preflight of a deployment. It runs elsewhere, so this machine is not looked at."""

from dsv4lab import profile as profiles
from dsv4lab import verdicts
from dsv4lab.errors import Failed, NotJudged
from dsv4lab.profile import Profile
from dsv4lab.server.preflight import engine, model
from dsv4lab.server.preflight.problems import gathered
from dsv4lab.tools import deploy
from dsv4lab.verdicts import Check

OVERRIDE = "To write the stack all the same, pass --force."


def require_deployable(profile: Profile, stack: deploy.Stack, force: bool = False) -> list[str]:
    """Raise if the stack will not start, or if its answers are wrong or may be.

    With `force`, nothing is raised. Returns all that the user is to be warned of.
    """
    port = profile.engine.port or deploy.PORT
    changes = {"engine.launcher": "compose", "engine.port": port, "ray.address": None}
    in_its_image = profiles.change(profile, changes)
    problems = gathered([*engine.OF_THE_FLAGS, *model.OF_THE_FLAGS], in_its_image)
    faults = [*stack.defects, *(each.message for each in problems if each.level == "error")]
    checks = [Check.fact("its flags and patches", not faults)]
    checks += [Check.not_made("its answers", doubt) for doubt in stack.doubts]
    verdict = verdicts.decide(checks)
    if verdict != verdicts.PASSED and not (force or profile.engine.ignore_preflight):
        error = Failed if verdict == verdicts.FAILED else NotJudged
        raise error("\n".join([*faults, *stack.doubts, OVERRIDE]))
    warnings = [each.message for each in problems if each.level == "warning"]
    return list(dict.fromkeys([*faults, *stack.warnings, *warnings]))
