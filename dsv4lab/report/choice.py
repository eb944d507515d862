"""What an author chooses to publish: runs by name, their titles, and outputs/report.yaml."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from dsv4lab import workspace
from dsv4lab.base.files import expand
from dsv4lab.errors import BadInput, suggest
from dsv4lab.report import published, summary
from dsv4lab.report.forms import Form, Names, read_form
from dsv4lab.runs import Run, every_run, find_run, run_folder

FILE = "report.yaml"
Title = str | Annotated[dict[Literal["en", "zh"], str], Field(min_length=1)]


class Choice(Form):
    """The keys of report.yaml. Its paths start from its own folder."""

    runs: Names = Field(default_factory=list)
    hide: Names = Field(default_factory=list)
    titles: dict[str, Title] = Field(default_factory=dict)
    published: Names = Field(default_factory=list)
    articles: Names = Field(default_factory=list)
    allow: Names = Field(default_factory=list)  # texts that only look like credentials

    @classmethod
    def stored(cls) -> "Choice":
        path = workspace.outputs() / FILE
        return read_form(cls, path) if path.is_file() else cls()

    def candidates(self) -> list[Run]:
        """Every run, newest first, and then the published ones."""
        added = [published.from_file(workspace.outputs() / expand(p)) for p in self.published]
        return [*reversed(every_run()), *map(published.run, published.names()), *added]

    def chosen(self, hide: Iterable[str] = (), named: list[Run] | None = None) -> list[Run]:
        """The runs to show. One that holds nothing, as `server up` leaves it, must be named."""
        named = named or [self.find(name, workspace.outputs()) for name in self.runs]
        every, patterns = [*named, *self.candidates()], [*self.hide, *hide]
        for pattern in (*patterns, *self.titles):  # a slip of the pen would publish the run
            if not any(_matches(run, pattern) for run in every):
                hint = suggest(pattern, (run.name for run in every))
                raise BadInput(f"There is no run '{pattern}' to hide or to give a title.{hint}")
        runs = named or [run for run in every if not summary.is_empty(run)]
        return [run for run in runs if not is_hidden(run, patterns)]

    def title(self, run: Run) -> Title | None:
        return next((title for name, title in self.titles.items() if _matches(run, name)), None)

    def find(self, name: str, beside: Path = Path()) -> Run:
        """A run by its name or folder, a study by its name or file, or a profile's latest run."""
        path = beside / expand(name)
        if path.suffix.lower() in (".yaml", ".yml"):
            return published.from_file(path)
        if folder := run_folder(path) or run_folder(name):
            return find_run(folder)
        for run in self.candidates() if name.startswith("published-") else ():
            if run.name == name:
                return run
        if latest := [run for run in every_run(name) if not summary.is_empty(run)]:
            return latest[-1]
        known = {each for run in self.candidates() for each in (run.name, _profile_name(run))}
        raise BadInput(f"No run '{name}' in {workspace.outputs() / 'runs'}.{suggest(name, known)}")


def is_hidden(run: Run, patterns: Iterable[str]) -> bool:
    return any(_matches(run, pattern) for pattern in patterns)


def _profile_name(run: Run) -> str:
    return run.name if "published" in run.read() else run.profile.name


def _matches(run: Run, pattern: str) -> bool:
    return fnmatchcase(run.name, Path(pattern).name) or pattern == _profile_name(run)
