"""What a check reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from dsv4lab.base.files import Json
from dsv4lab.errors import LabError
from dsv4lab.profile import Profile
from dsv4lab.server import weights


@dataclass(frozen=True)
class Problem:
    """Something wrong with a profile. An error is certain to cause a failure of this `kind`."""

    level: Literal["error", "warning"]
    kind: str
    message: str


Problems = Iterable[Problem]
Check = Callable[[Profile], Problems]
error, warning = partial(Problem, "error"), partial(Problem, "warning")


def error_if(certain: object, kind: str, message: str) -> Problem:
    return Problem("error" if certain else "warning", kind, message)


def gathered(checks: Iterable[Callable[[Profile], Problems]], profile: Profile) -> list[Problem]:
    """Every problem at once, errors first. A check that cannot go on hides none of the others."""
    problems: list[Problem] = []
    for each in checks:
        try:
            problems += each(profile)
        except LabError as mistake:
            problems.append(error("settings", str(mistake)))
    return sorted(dict.fromkeys(problems), key=lambda problem: problem.level != "error")


def config_of(profile: Profile) -> Json:
    return (weights.known_config(profile.model) or {}) | profile.model.overrides
