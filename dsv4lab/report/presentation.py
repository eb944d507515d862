"""How the report presents a stage. An experiment says so in its reporting.py."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dsv4lab import experiments
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.lab import Lab
from dsv4lab.verdicts import Check

PUBLISHED = Check.fact(say("what the study published"), holds=True)


class Beside(NamedTuple):
    """A figure that the report sets beside a published study's figure of the same name."""

    study: str
    figure: str


@dataclass(frozen=True)
class Presentation:
    stage: str
    place: int = 0  # on a run's page: results first, then what they were obtained on
    about: Sentence | None = None  # what the stage does, for a newcomer
    # Its main exhibits. The first figure among them stands for the run, and other tables are
    # folded. With None, it leads with its first figure.
    leads: tuple[str, ...] | None = None
    published: Callable[[Lab, Json], Conclusion | None] = lambda lab, study: None
    beside: Beside | None = None
    workload: Callable[[list[Any]], Sentence | None] = lambda records: None  # what was asked

    def register(self) -> None:
        _registered[self.stage] = self


_registered: dict[str, Presentation] = {}


def of(stage: str) -> Presentation:
    for path in Path(experiments.__path__[0]).glob("*/reporting.py"):
        importlib.import_module(f"{experiments.__name__}.{path.parent.name}.reporting")
    return _registered.get(stage, Presentation(stage))
