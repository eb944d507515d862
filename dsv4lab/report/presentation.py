"""What the report needs to know of an experiment. The experiment says it in its reporting.py:

    Presentation("echo", place=45, leads=("table-echoes",), section=outline.CORRECTNESS).register()

A stage with no reporting.py is shown with the defaults. So is a stage of the user's, and one whose
experiment has been removed. A reporting.py is read without the rest of its folder, so it imports
its experiment only inside a hook, or through `experiments.deferred`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dsv4lab import experiments
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.verdicts import Check

if TYPE_CHECKING:
    from dsv4lab.base.files import Json
    from dsv4lab.display import Figure
    from dsv4lab.lab import Lab
    from dsv4lab.profile import Profile
    from dsv4lab.report.outline import Section
    from dsv4lab.report.views import Exhibit, Matrix
    from dsv4lab.runs import Run
    from dsv4lab.runs.results import Results

PUBLISHED = Check.fact(say("what the study published"), holds=True)


class Beside(NamedTuple):
    """A figure that the report sets beside a published study's figure of the same name."""

    study: str
    figure: str


class Script(NamedTuple):
    """A script that every bundle gets. Its file is a template, like those in bundle_scripts/."""

    path: Path
    about: str  # for the bundle's README


@dataclass(frozen=True)
class Presentation:
    """How one stage is shown."""

    stage: str
    place: int = 0  # on a run's page: results first, then what they were obtained on
    about: Sentence | None = None  # what the stage does, for a newcomer
    # Its main exhibits. The first figure among them stands for the run, and other tables are
    # folded. With None, it leads with its first figure.
    leads: tuple[str, ...] | None = None
    section: Section | None = None  # of an article's draft
    workload: Callable[[list[Any]], Sentence | None] = lambda records: None  # what was asked
    swept_key: Callable[[Profile], str] | None = None  # the setting that a record's `value` is of
    measures_bottlenecks: bool = False  # so the report need not guess them from the settings
    # By an exhibit's file: draws again a figure that an earlier release stored in English only.
    redrawn: Mapping[str, Callable[[Results], Figure | None]] = field(default_factory=dict)
    script: Script | None = None
    # For published studies
    published: Callable[[Lab, Json], Conclusion | None] = lambda lab, study: None  # fills the stage
    caveat: Sentence | None = None  # on the card of a study that has this stage
    beside: Beside | None = None

    def register(self) -> None:
        _stages[self.stage] = self


@dataclass(frozen=True)
class RequestKind:
    """How the records of one kind are shown, whichever stage asked them."""

    kind: str
    exhibit: Callable[[list[Any]], Exhibit]  # stands in for the exhibits of an unfinished stage
    seed_key: str | None = None  # the setting that is the run's own seed while it is null
    matrices: Callable[[Run, str, Exhibit], list[Matrix]] | None = None  # of a stage's trials

    def register(self) -> None:
        _request_kinds[self.kind] = self


_stages: dict[str, Presentation] = {}
_request_kinds: dict[str, RequestKind] = {}


def of(stage: str) -> Presentation:
    """How a stage is shown."""
    _read_presentations()
    return _stages.get(stage, Presentation(stage))


@functools.cache
def _read_presentations() -> None:
    experiments.parts("reporting")


def every() -> list[Presentation]:
    """The presentation of each shipped stage, in the order of a run."""
    return [of(stage) for stage in experiments.every()]


def request_kinds() -> list[RequestKind]:
    """The kinds of record that some experiment can show. Those that are trials come first."""
    every()
    return sorted(_request_kinds.values(), key=lambda each: each.matrices is None)


def swept_key(profile: Profile) -> str | None:
    """The setting that a record's `value` is of. None if no installed experiment sweeps one."""
    return next((each.swept_key(profile) for each in every() if each.swept_key), None)
