"""What a check is, and what it reports."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from dsv4lab.errors import LabError
from dsv4lab.profile import Profile
from dsv4lab.verdicts import Check

KNOWN_DEFECT = "known_defect"
FIX_LEFT_OUT = "fix_left_out"  # a known defect that is the user's own doing


@dataclass(frozen=True)
class Problem:
    """Something wrong with a profile. An error is certain to cause a failure of this `kind`."""

    level: Literal["error", "warning"]
    kind: str
    message: str


Problems = Iterable[Problem]
ProfileCheck = Callable[[Profile], Problems]


@dataclass(frozen=True)
class Checklist:
    """The checks that apply to one launcher."""

    of_the_settings: Sequence[ProfileCheck]  # these give the same on every machine
    of_a_launch: Sequence[ProfileCheck]
    gaps: Sequence[Callable[[Profile], Iterable[Check]]]  # each lists what could not be examined


def error(kind: str, message: str) -> Problem:
    return Problem("error", kind, message)


def warning(kind: str, message: str) -> Problem:
    return Problem("warning", kind, message)


def error_if(certain: object, kind: str, message: str) -> Problem:
    """An error where the failure is certain, and otherwise a warning."""
    return error(kind, message) if certain else warning(kind, message)


def gathered(checks: Iterable[ProfileCheck], profile: Profile) -> list[Problem]:
    """Every problem at once, errors first. A check that cannot go on hides none of the others."""
    problems: list[Problem] = []
    for check in checks:
        try:
            problems += check(profile)
        except LabError as mistake:
            problems.append(error("settings", str(mistake)))
    return sorted(dict.fromkeys(problems), key=lambda problem: problem.level != "error")
