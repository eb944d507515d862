"""The site's first page, in each language: any article, the cards, and the list of all runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from dsv4lab.base import files
from dsv4lab.base.publishing import Scrubber
from dsv4lab.report import pages, statuses
from dsv4lab.report.views import RunSummary, Title
from dsv4lab.runs import Run
from dsv4lab.runs.results import as_csv

MAX_CARDS = 12
LIST = "runs.csv"


@dataclass(frozen=True)
class FrontPage:
    """A finished text that stands above the cards."""

    name: str  # of the file that it was made from
    title: str
    language: str
    html: str  # harmless, with its pictures in `images_folder(language)`
    images: dict[str, bytes]
    runs: list[tuple[Run, Title | None]]  # that it shows, each with the title that it gives it


def images_folder(language: str) -> str:
    return f"images/{language}/"


def write(
    folder: Path,
    summaries: list[RunSummary],
    problems: list[str],
    front_pages: Sequence[FrontPage],
    named: bool,
) -> list[RunSummary]:
    """Write the pages, and return the runs that have a card. Runs that were `named` all get one."""
    studies = [run for run in summaries if run["published"]]
    measured = [run for run in summaries if not run["published"]]
    shows_all = named or (front_pages and len(measured) <= MAX_CARDS)
    current = measured if shows_all else _latest(measured)
    cards = current if named else current[:MAX_CARDS]
    for language, name in pages.PAGES.items():
        front = _front_page_for(language, front_pages)
        if front:
            for image, content in front.images.items():
                files.write(folder / images_folder(front.language) / image, content)
        page = pages.render(
            language,
            "index.html",
            root="",
            article=front,
            prose=Markup(front.html if front else ""),
            named=named,
            tally=_tally(current) if len(current) > 1 else [],
            problems=Scrubber().data(problems),
            cards=cards,
            studies=studies,
            measured=measured,
        )
        files.write(folder / name, page)
    files.write(folder / LIST, as_csv([_row(run) for run in measured]))
    return cards + studies


def _front_page_for(language: str, front_pages: Sequence[FrontPage]) -> FrontPage | None:
    """The front page in this language, or else the first."""
    return min(front_pages, key=lambda page: page.language != language, default=None)


def _latest(newest_first: list[RunSummary]) -> list[RunSummary]:
    """Each server's latest run, and each earlier run that asked something that none has settled."""
    settled: set[str] = set()
    latest = []
    for run in newest_first:
        if not {run["server"], *run["asks"]} <= settled:
            latest.append(run)
        settled |= {run["server"], *run["settles"]}
    return latest


def _tally(runs: list[RunSummary]) -> list[tuple[str, int]]:
    """How many runs have each status, the worst first."""
    counts = Counter(run["status"] for run in runs)
    return [(status, counts[status]) for status in statuses.WORST_FIRST if counts[status]]


def _row(run: RunSummary) -> dict[str, str]:
    return {
        "run": run["name"],
        "status": run["status"],
        "source": run["source"]["text"],
        "finding": " ".join(line["text"] for line in run["finding"]),
    }
