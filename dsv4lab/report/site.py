"""The report: a static site of the runs. This is what its notebook and its command call."""

from collections.abc import Sequence
from pathlib import Path

from dsv4lab import display, workspace
from dsv4lab.base import privacy
from dsv4lab.base.files import expand
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput
from dsv4lab.frames import Frame, to_frame
from dsv4lab.report import onefile, pages, site_folder, statuses
from dsv4lab.report.choice import Choice, is_hidden
from dsv4lab.report.index_pages import FrontPage
from dsv4lab.runs import Run, every_run, scan
from dsv4lab.verdicts import Check

INDEX = pages.PAGES["en"]


def build(
    out: Path | None = None,
    only: list[Run] | None = None,
    front_pages: Sequence[FrontPage] | None = None,
    hide: Sequence[str] = (),
) -> Path:
    """Build the site, and return its first page. What is not given is taken from report.yaml."""
    out = expand(out or workspace.outputs() / "site").absolute()
    site_folder.require_ours(out)
    choice = Choice.stored()
    if front_pages is None:
        front_pages = [_front_page(path) for path in choice.articles]
    if only is None:
        runs = choice.chosen(hide)
        _, unreadable = scan()
        _require_shown(front_pages, [*hide, *choice.hide])
    else:
        runs = only
        unreadable = []
        _require_shown(front_pages, hide)
    named = only is not None or bool(choice.runs)
    problems = site_folder.write(out, runs, front_pages, choice, named=named, unreadable=unreadable)
    for problem in problems:
        print(f"Left out: {privacy.redact(problem)}")
    return out / INDEX


def _front_page(path: str) -> FrontPage:
    """An article that report.yaml lists. Without one, no code of articles is loaded."""
    from dsv4lab.report import article

    return article.read(workspace.outputs() / expand(path)).as_front_page()


def _require_shown(front_pages: Sequence[FrontPage], hide: Sequence[str]) -> None:
    for page in front_pages:
        for run, _ in page.runs:
            if is_hidden(run, hide):
                raise BadInput(
                    f"{run.name} is to be hidden, but the front page shows it. Take it out of "
                    f"{page.name}, or take that article out of report.yaml."
                )


def link(index: Path, text: str = "Open the report") -> None:
    """In a notebook, link to the site as one file, which is the only way that JupyterLab shows."""
    whole = index.with_name(onefile.NAME)
    display.link(whole if index.name == INDEX and whole.is_file() else index, text)


def conclude(index: Path) -> Conclusion:
    """The conclusion of the report's own stage, which passes if the site has its main pages."""
    count = site_folder.count_measured(index.parent)
    line = say("Runs in the report: {count}. It opens at {path}", count=count, path=str(index))
    _, unreadable = scan()
    warnings = [say("Left out: {why}", why=why) for why in unreadable]
    checks = [
        Check.fact(say("The site has {page}", page=name), index.with_name(name).is_file())
        for name in (*pages.PAGES.values(), onefile.NAME)
    ]
    return Conclusion([line], warnings, checks=checks)


def listing() -> Frame:
    """Each run that holds something, newest first, with its status."""
    runs = [run for run in reversed(every_run()) if not statuses.is_empty(run)]
    return to_frame({"run": run.name, "status": statuses.of_run(run)} for run in runs)
