"""Everything that can be seen to be wrong before a launch. Nothing is started or changed."""

from __future__ import annotations

from dsv4lab.errors import LabError
from dsv4lab.profile import Profile
from dsv4lab.serving.preflight import engine, machine, model, settings
from dsv4lab.serving.preflight.problem import Problem
from dsv4lab.serving.preflight.settings import swept_path

__all__ = ["Problem", "blocking", "check", "settings", "settings_problems", "swept_path"]

OF_SETTINGS = (settings.address, settings.lengths, settings.config_keys, settings.patch_names)
OF_LAUNCH = (
    *(model.weights, model.length, model.cache_dtype, model.speculation, model.kv_budget),
    *(
        engine.interpreter,
        engine.version,
        engine.flags,
        engine.variables,
        engine.patches,
        engine.index_topk,
    ),
    *(machine.port, machine.disk, machine.memory, machine.gpu),
)
OVERRIDE = "To launch all the same, pass --force or set engine.ignore_preflight=true."


def settings_problems(profile: Profile) -> list[Problem]:
    """Mistakes in the profile itself, which are the same on every machine."""
    return check(profile, launch=False)


def check(profile: Profile, *, launch: bool = True) -> list[Problem]:
    """Every problem at once, errors first. A check that cannot go on hides none of the others."""
    checks = (*OF_SETTINGS, *OF_LAUNCH * launch) if profile.launches else (settings.url,)
    problems: list[Problem] = []
    for each in checks:
        try:
            problems += each(profile)
        except LabError as error:
            problems.append(Problem("error", "settings", str(error)))
    return sorted(dict.fromkeys(problems), key=lambda problem: problem.level != "error")


def blocking(profile: Profile, problems: list[Problem]) -> list[Problem]:
    """An open server has an opt-out of its own, so ignoring the preflight does not cover it."""
    errors = [problem for problem in problems if problem.level == "error"]
    return [
        p
        for p in errors
        if not profile.engine.ignore_preflight or p.kind in ("open_server", "no_url")
    ]
