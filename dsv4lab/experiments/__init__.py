"""The table of experiments. Each module here registers its own, and nothing else lists them.

The pipeline, the commands, the report and `compare` all loop over this table. The types
that most experiments need, such as `Lab`, can be imported from here.
"""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dsv4lab import errors, workspace
from dsv4lab.client.endpoint import Endpoint as Endpoint
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.display import Figure as Figure
from dsv4lab.errors import BadInput as BadInput
from dsv4lab.files import Json as Json
from dsv4lab.lab import Lab as Lab
from dsv4lab.profile import Profile as Profile
from dsv4lab.profile import value as setting
from dsv4lab.server import engines
from dsv4lab.verdicts import Check

MODULES = [module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
Hook = Callable[[], object] | None  # called just before a request that is really sent
REPORT = "report"
OWN = "own"  # in place of a number, for a stage of the user's
OWN_PLACE = "08z"  # such stages run before the sweep, while the launch's server is still up
PUBLISHED = Check.fact(say("what the study published"), holds=True)


class Verdict(NamedTuple):
    """One request, for `compare`. Only cells that both runs have are compared."""

    total: str | None  # the row that pools many cells
    part: str | None  # a finer row
    cell: object
    passed: bool | None  # None if it got no verdict


class Duration(NamedTuple):
    """One timing, for `compare`. Those with a `start` show how far a restart moves it."""

    what: str
    seconds: float
    start: str | None = None
    batch: str | None = None  # the level of load, whose requests are not independent
    place: int = 0  # in the order in which that level sent its requests
    per_second: bool = False  # it is shown as its inverse, a throughput


def row_of(what: str, sides: Sequence[str], verdict: str) -> Json:
    """One row of `compare`."""
    return {"what": what, "first": sides[0], "second": sides[1], "verdict": verdict}


class Beside(NamedTuple):
    """A figure that the report sets beside a published study's figure of the same name."""

    study: str
    figure: str


@dataclass(frozen=True)
class Experiment:
    """What the workbench knows of a stage. Its notebook does the work."""

    number: str
    name: str
    title: str
    obstacle: Callable[[Profile], str | None] = lambda profile: None  # a reason to skip it
    needs: tuple[str, ...] = ()  # it is also skipped when none of these settings is set
    switch: str | None = None  # without this setting it runs only when it is asked for by name
    default_profile: str = "cpu"  # until the user chooses one
    # For the pipeline
    blocks: Callable[[Profile], bool] = lambda profile: False  # its failure ends the run
    blocks_a_resume: bool = False  # also one that leaves this stage out
    prepares: bool = False  # what it makes may be wiped, so a resume makes it again
    outlives_its_server: bool = False  # it can pass though a server failed; a resume asks again
    # For the report
    place: int = 0  # on a run's page: results first, then what they were obtained on
    published: Callable[[Lab, Json], Conclusion | None] = lambda lab, study: None
    beside: Beside | None = None
    workload: Callable[[list[Any]], Sentence | None] = lambda records: None  # what was asked
    # For `compare`. The functions get the last attempts of the stage's records
    asks: tuple[str, ...] = ("ask",)  # the kinds of request that ought to get an answer
    verdicts: Callable[[list[Any]], Iterable[Verdict]] = lambda records: ()
    durations: Callable[[list[Any]], Iterable[Duration]] = lambda records: ()
    paired: Callable[[list[Any], list[Any]], Iterable[Json]] = lambda first, second: ()  # own rows

    @property
    def notebook(self) -> str:
        """The name of its executed notebook."""
        return f"{self.number}_{self.name}.ipynb"

    def register(self) -> None:
        """Add it to the table."""
        _registered[self.name] = self

    def skip_reason(self, profile: Profile, named: bool = False) -> str | None:
        if self.switch and not (named or setting(profile, self.switch)):
            return f"The profile does not set {self.switch}."
        is_set = not self.needs or any(setting(profile, key) for key in self.needs)
        unset = None if is_set else f"The profile sets no {self.needs[0]}."
        return self.obstacle(profile) or unset

    def source(self) -> Path | None:
        """Its notebook in the workspace, which the user may have edited, or else as it ships."""
        for folder in (workspace.root() / "notebooks", workspace.shipped("notebooks")):
            for path in sorted(folder.glob("*.ipynb")):
                is_own = self.number == OWN and _stage_name(path.name) == self.name
                if is_own or path.name == self.notebook:
                    return path
        return None


_registered: dict[str, Experiment] = {}


def every(*own: str) -> dict[str, Experiment]:
    """The shipped experiments and the named stages of the user's, in the order of a run."""
    for name in MODULES:
        importlib.import_module(name)
    found = {name: _own(name) for name in own if name not in _registered} | _registered
    order = sorted(found.values(), key=lambda each: each.number.replace(OWN, OWN_PLACE))
    return {experiment.name: experiment for experiment in order}


def _own(name: str) -> Experiment:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise BadInput(f"A stage's name is up to 64 letters, digits, - and _, not {name[:80]!r}.")
    return Experiment(OWN, name, name.replace("_", " "), verdicts=_own_needles)


def _own_needles(records: list[Any]) -> Iterable[Verdict]:
    """A stage of the user's may ask needles, which `compare` then reads as it does any others."""
    return every()["needle"].verdicts(records)


def _stage_name(notebook: str) -> str:
    return re.sub(r"^\d+[a-z]?_|\.ipynb$", "", notebook)


def find(name: str) -> Experiment:
    """The shipped stage with this name, number or notebook, or else a stage of the user's."""
    word = Path(name.strip()).name.removesuffix(".ipynb").replace("-", "_").lower()
    for each in every().values():
        by_number = word and word.lstrip("0") == each.number.lstrip("0")
        if by_number or word in (each.name, Path(each.notebook).stem):
            return each
    return _own(_stage_name(Path(name).name) if name.endswith(".ipynb") else _stage_name(name))


def runnable(name: str) -> Experiment:
    """Like `find`, for a stage that must have a notebook."""
    if not (experiment := find(name)).source():
        folder = workspace.root() / "notebooks"
        own = [_stage_name(path.name) for path in folder.glob("*.ipynb")]
        hint = f"{errors.suggest(experiment.name, {*every(), *own})} Stages: {', '.join(every())}."
        raise BadInput(f"No stage '{name}', and no notebook of that name in {folder}.{hint}")
    return experiment


def not_ours(profile: Profile) -> str | None:
    """The reason to skip a stage that needs a server which the workbench starts."""
    return None if profile.launches else "The server was started by someone else."


def _no_patches(profile: Profile) -> str | None:
    if engines.in_container(profile.engine):
        return "The launch mounts the patches into the container."
    if engines.is_vllm(profile):
        return None
    return not_ours(profile) or "The patches are for vLLM, and this engine is not."


def _versions(lab: Lab, study: Json) -> Conclusion | None:
    rows = [{"what": name, "value": value} for name, value in study.get("environment", {}).items()]
    lab.table("versions", "Versions", rows)
    return Conclusion([], checks=[PUBLISHED]) if rows else None


_preparation = functools.partial(Experiment, blocks=lambda _: True, prepares=True)
Experiment("01", "environment", "Environment", place=90, published=_versions).register()
_preparation("02", "download", "Download", not_ours, place=91).register()
_preparation("03", "runtime_tree", "Runtime tree", not_ours, place=92).register()
# The launch's preflight refuses a server that lacks a needed patch, and honours --force.
Experiment("04", "patches", "Patches", _no_patches, prepares=True, place=80).register()
Experiment("11", REPORT, "Report", place=99).register()
