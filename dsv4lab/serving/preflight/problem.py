"""One finding of the preflight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Problem:
    """An error is a certain failure, and a warning a doubt. `kind` is the diagnosis it foresees."""

    level: Literal["error", "warning"]
    kind: str
    message: str


def error_if(certain: object, kind: str, message: str) -> Problem:
    return Problem("error" if certain else "warning", kind, message)
