"""The table of experiments. Each declares itself, and nothing else lists them.

An experiment is one module, or a folder whose files are found by their names:

    stage.py       its settings, and the `Experiment` that it registers
    __init__.py    what its notebook calls
    preflight.py   the mistakes that can be found before a launch
    reporting.py   how the report presents it
    command.py     its commands
    reproducing.py what a bug report says of its faults
    zh.yaml        its Chinese lines

The first two are needed, and only stage.py is read before the experiment is used.
A folder with no stage.py, such as stats/, is a part that experiments share.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from dsv4lab import errors, workspace
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput

if TYPE_CHECKING:
    from dsv4lab.profile.schema import Model, Profile
    from dsv4lab.profile.sections import ExperimentSettings

REPORT = "report"
OWN = "own"  # in place of a number, for a stage of the user's
OWN_PLACE = "08z"  # such stages run while the launch's server is still up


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


def deferred(name: str) -> Callable[..., Any]:
    """The function "module:name", which is imported only when it is called."""
    return lambda *arguments: pkgutil.resolve_name(name)(*arguments)


@dataclass(frozen=True)
class Experiment:
    """What the workbench knows of a stage. Its notebook does the work."""

    number: str
    name: str
    title: str
    obstacle: Callable[[Profile], str | None] = lambda profile: None  # a reason to skip it
    _: KW_ONLY
    settings: tuple[type[ExperimentSettings], ...] = ()  # its sections of a profile
    needs: tuple[str, ...] = ()  # it is also skipped when none of these settings is set
    switch: str | None = None  # without this setting it runs only when it is asked for by name
    builds_on: tuple[str, ...] = ()  # optional experiments, without which it is skipped
    default_profile: str = "cpu"  # until the user chooses one
    model: Callable[[Profile], Model] = lambda profile: profile.model  # that it asks
    helper_kinds: tuple[str, ...] = ()  # of records that only prepare or sum up other requests
    is_the_default: bool = False  # see `default`
    # For the pipeline
    blocks: Callable[[Profile], bool] = lambda profile: False  # its failure ends the run
    when_forced: tuple[str, ...] = ()  # the settings with which --force keeps it from blocking
    blocks_a_resume: bool = False  # also one that leaves this stage out
    prepares: bool = False  # what it makes may be wiped, so a resume makes it again
    outlives_its_server: bool = False  # it can pass though a server failed; a resume asks again
    # For `compare`. The functions get the last attempts of the stage's records
    asks: tuple[str, ...] = ("ask",)  # the kinds of request that ought to get an answer
    verdicts: Callable[[list[Any]], Iterable[Verdict]] = lambda records: ()
    durations: Callable[[list[Any]], Iterable[Duration]] = lambda records: ()
    paired: Callable[[list[Any], list[Any]], Iterable[Json]] = lambda first, second: ()  # own rows

    @property
    def is_own(self) -> bool:
        """Whether it is a notebook of the user's, and not a shipped stage."""
        return self.number == OWN

    @property
    def section(self) -> str:
        """The dotted key of its own settings."""
        if self.is_own:
            return f"experiments.{self.name}"
        return self.settings[0].section if self.settings else self.name

    @property
    def notebook(self) -> str:
        """The name of its executed notebook."""
        return f"{self.number}_{self.name}.ipynb"

    def register(self) -> None:
        """Add it to the table. The same declaration may come again, as it does on a reload."""
        other = _registered.get(self.name, self)
        if (other.number, other.title) != (self.number, self.title):
            raise BadInput(f"Two experiments are called {self.name}. Give one another name.")
        _registered[self.name] = self

    def skip_reason(self, profile: Profile, named: bool = False) -> str | None:
        if self.switch and not (named or attrgetter(self.switch)(profile)):
            return f"The profile does not set {self.switch}."
        if reason := self.obstacle(profile):
            return reason
        if self.needs and not any(attrgetter(key)(profile) for key in self.needs):
            return f"The profile sets no {self.needs[0]}."
        if missing := self.missing():
            return f"It builds on the experiment {missing[0]}, which is not installed."
        return None

    def missing(self) -> list[str]:
        """The experiments that it builds on, and that are not installed."""
        table = every()
        lacking = [name for name in self.builds_on if name not in table]
        return lacking or [name for other in self.builds_on for name in table[other].missing()]

    def source(self) -> Path | None:
        """Its notebook in the workspace, which the user may have edited, or else as it ships."""
        for folder in (workspace.root() / "notebooks", workspace.shipped("notebooks")):
            for path in sorted(folder.glob("*.ipynb")):
                is_own = self.is_own and _stage_name(path.name) == self.name
                if is_own or path.name == self.notebook:
                    return path
        return None


_registered: dict[str, Experiment] = {}


def every(*own: str) -> dict[str, Experiment]:
    """The shipped experiments and the named stages of the user's, in the order of a run."""
    _read_declarations()
    found = {name: _own(name) for name in own if name not in _registered} | _registered
    order = sorted(found.values(), key=lambda each: each.number.replace(OWN, OWN_PLACE))
    return {experiment.name: experiment for experiment in order}


def default() -> Experiment:
    """The experiment that a lab with no stage has settings for, and that any stage may ask."""
    return next(experiment for experiment in every().values() if experiment.is_the_default)


@functools.cache
def sections() -> list[type[ExperimentSettings]]:
    """The sections that the experiments add to a profile."""
    return [section for experiment in every().values() for section in experiment.settings]


@functools.cache
def removed() -> set[str]:
    """The stages whose notebook ships, and whose code has been deleted."""
    notebooks = workspace.shipped("notebooks").glob("[0-9]*.ipynb")
    stages = {_stage_name(path.name) for path in notebooks if not path.name.startswith("00_")}
    return stages - every().keys()


def helper_kinds() -> set[str]:
    """The kinds of record that only prepare other requests, or sum them up."""
    return {"counting"}.union(*(experiment.helper_kinds for experiment in every().values()))


def parts(name: str) -> list[ModuleType]:
    """Each experiment's file of this name, read without the rest of its folder."""
    paths = sorted(path for folder in __path__ for path in Path(folder).glob(f"*/{name}.py"))
    return [_read_alone(f"{__name__}.{path.parent.name}.{name}", path) for path in paths]


def _read_alone(name: str, path: Path) -> ModuleType:
    """Import a module, and not the __init__.py beside it, which holds the whole experiment."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@functools.cache
def _read_declarations() -> None:
    parts("stage")
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        if not module.ispkg:
            importlib.import_module(module.name)


def _own(name: str) -> Experiment:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise BadInput(f"A stage's name is up to 64 letters, digits, - and _, not {name[:80]!r}.")
    return Experiment(OWN, name, name.replace("_", " "), verdicts=default().verdicts)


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
    experiment = find(name)
    if experiment.name in removed():
        raise BadInput(f"The experiment {experiment.name} is not installed.")
    if experiment.source():
        return experiment
    if not experiment.is_own:
        raise BadInput(f"The experiment {experiment.name} has no notebooks/{experiment.notebook}.")
    folder = workspace.root() / "notebooks"
    own = [_stage_name(path.name) for path in folder.glob("*.ipynb")]
    hint = f"{errors.suggest(experiment.name, {*every(), *own})} Stages: {', '.join(every())}."
    raise BadInput(f"No stage '{name}', and no notebook of that name in {folder}.{hint}")


def not_ours(profile: Profile) -> str | None:
    """The reason to skip a stage that needs a server which the workbench starts."""
    from dsv4lab.server import launcher

    return None if launcher.of(profile).starts_server else "The server was started by someone else."
