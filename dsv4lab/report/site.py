"""The report: a static site of the runs, with any article as its front page.

A run's pages are made again only when the run has changed. Nothing reaches the site's folder before
it has been scanned for credentials.
"""

import contextlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from markupsafe import Markup

from dsv4lab import display, workspace
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json, expand
from dsv4lab.base.privacy import Scrubber
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import REPORT
from dsv4lab.frames import Frame, to_frame
from dsv4lab.report import article, documents, onefile, pages, summary
from dsv4lab.report.choice import Choice, Title, is_hidden
from dsv4lab.runs import Run, every_run, scan
from dsv4lab.runs.results import as_csv
from dsv4lab.verdicts import Check

MARK = ".dsv4lab-site"
STAMP = ".stamp"
CARDS = 12
WORST_FIRST = (
    *("failed", "not judged", "interrupted", "in progress"),
    *("not started", "skipped", "partial", "passed"),
)
SOURCES = ("records.jsonl", "stages/*/[!.]*", "notebooks/*.ipynb", "logs/*.log")  # of a run's pages
DAMAGE = (BadInput, OSError, LookupError, TypeError, ValueError, AttributeError)


def build(
    out: Path | None = None,
    only: list[Run] | None = None,
    articles: Sequence[article.Article] | None = None,
    hide: Sequence[str] = (),
) -> Path:
    """Build the site, and return its first page. What is not given is taken from report.yaml."""
    out = expand(out or workspace.outputs() / "site").absolute()
    files.require_ours(out, MARK, "a report", ignore=["CNAME"])
    choice = Choice.stored()
    if articles is None:
        articles = [article.read(workspace.outputs() / expand(path)) for path in choice.articles]
    runs, problems = (choice.chosen(hide), scan()[1]) if only is None else (only, [])
    titles = {run.name: title for each in articles for run, title in each.titles}
    _require_shown(articles, [*hide, *choice.hide] if only is None else hide)
    studies = [run.name for run in runs if "published" in run.read()]
    for name in (MARK, ".nojekyll"):
        files.write(out / name, "")
    with FileLock(out / ".lock"), tempfile.TemporaryDirectory() as scratch:
        draft, told = Path(scratch), []
        for run in {run.name: run for run in runs}.values():
            try:
                title = titles.get(run.name) or choice.title(run)
                told.append(_run_pages(run, title, studies, out, draft))
            except DAMAGE as error:  # one run never hides the rest
                problems.append(f"{run.name} is damaged: {type(error).__name__}: {error}")
        shown = _front_pages(draft, told, problems, articles, only is not None or bool(choice.runs))
        privacy.require_clean(draft, "The site", choice.allow)
        _move_in(draft, out, {each["name"] for each in told})
        order = dict.fromkeys(each["name"] for each in (*shown, *told))
        files.write(out / onefile.NAME, onefile.of(out, list(order)))
    for problem in problems:
        print(f"Left out: {privacy.redact(problem)}")
    return out / "index.html"


def _require_shown(articles: Sequence[article.Article], hide: Sequence[str]) -> None:
    for each in articles:
        for run, _ in each.titles:
            if is_hidden(run, hide):
                raise BadInput(
                    f"{run.name} is to be hidden, but the front page shows it. Take it out of "
                    f"{each.name}, or take that article out of report.yaml."
                )


def _run_pages(run: Run, title: Title | None, studies: list[str], out: Path, draft: Path) -> Json:
    """The run's summary. Its pages are written into the draft, unless the site has them."""
    scrub = run.scrubber()
    name, info = scrub(run.name), run.read()
    # The report's own stage changes while the site is built.
    info["stages"].pop(REPORT, None)
    info.pop("kernel", None)
    sources = [path for pattern in SOURCES for path in sorted(run.path.glob(pattern))]
    sources = [p for p in sources if p.parent.name != REPORT and p.stem != f"11_{REPORT}"]
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    hidden = scrub.secrets, scrub.names
    stamp = files.digest(workspace.code_digest(), info, run.runner(), stats, hidden, title, studies)
    with contextlib.suppress(BadInput):
        if (kept := files.read_json(out / "runs" / name / STAMP)).get("stamp") == stamp:
            return dict(kept["summary"])
    told = summary.of(run, title)
    try:
        pages.write_run(run, told, draft / "runs" / name, documents.scrubber(run), studies)
    except BaseException:
        shutil.rmtree(draft / "runs" / name, ignore_errors=True)
        raise
    files.write_json(draft / "runs" / name / STAMP, {"stamp": stamp, "summary": told})
    return told


def _latest(measured: list[Json]) -> list[Json]:
    """Each server's latest run, and each earlier run that asked something that none has settled."""
    settled, shown = set[str](), []
    for run in measured:  # newest first
        if not {run["server"], *run["asks"]} <= settled:
            shown.append(run)
        settled |= {run["server"], *run["settles"]}
    return shown


def _tally(runs: list[Json]) -> list[tuple[str, int]]:
    """How many runs have each status, the worst first."""
    counts = Counter(run["status"] for run in runs)
    return [(status, counts[status]) for status in WORST_FIRST if counts[status]]


def _front_pages(
    draft: Path,
    told: list[Json],
    problems: list[str],
    articles: Sequence[article.Article],
    named: bool,
) -> list[Json]:
    """Write the index in each language, and return the runs that have a card on it."""
    measured = [run for run in told if not run["published"]]
    current = measured if named or (articles and len(measured) <= CARDS) else _latest(measured)
    cards = current if named else current[:CARDS]
    values: Json = {"root": "", "measured": measured, "cards": cards, "named": named}
    values["tally"] = _tally(current) if len(current) > 1 else []
    values |= {"studies": [run for run in told if run["published"]]}
    values["problems"] = Scrubber().data(problems)
    for code, name in pages.PAGES.items():
        for own in sorted(articles, key=lambda each: each.language != code)[:1]:
            values |= {"article": own, "prose": Markup(own.html(f"images/{own.language}/"))}
            for image, content in own.images.items():
                files.write(draft / "images" / own.language / image, content)
        files.write(draft / name, pages.render(code, "index.html", **values))
    rows = [
        {"run": run["name"], "status": run["status"], "source": run["source"]["text"]}
        | {"finding": " ".join(line["text"] for line in run["finding"])}
        for run in measured
    ]
    files.write(draft / "runs.csv", as_csv(rows))
    return [*cards, *values["studies"]]


def _move_in(draft: Path, out: Path, names: set[str]) -> None:
    """Put the draft into the site. What is withdrawn goes first, also if it was half copied."""
    with files.writing(out):
        for name in (onefile.NAME, "runs.csv", *pages.PAGES.values()):
            (out / name).unlink(missing_ok=True)
            for half_written in out.glob(f".{name}.*"):
                half_written.unlink()
        for folder in (out / "runs").glob("*/"):
            is_kept = folder.name in names and not (draft / "runs" / folder.name).exists()
            holds_records = (folder / "run.json").exists()  # `run --out` was given this folder
            if not (is_kept or holds_records):
                (folder / STAMP).unlink(missing_ok=True)  # or it would vouch for half a folder
                shutil.rmtree(folder)
        for code in pages.PAGES:
            shutil.rmtree(out / "images" / code, ignore_errors=True)
    files.copy_into(draft, out)


def link(index: Path, text: str = "Open the report") -> None:
    """In a notebook, link to the site as one file, which is the only way that JupyterLab shows."""
    whole = index.with_name(onefile.NAME)
    display.link(whole if index.name == "index.html" and whole.is_file() else index, text)


def conclude(index: Path) -> Conclusion:
    shown = [path for path in index.parent.glob("runs/*") if not path.name.startswith("published-")]
    line = say("Runs in the report: {count}. It opens at {path}", count=len(shown), path=str(index))
    checks = [
        Check.fact(say("The site has {page}", page=name), index.with_name(name).is_file())
        for name in (*pages.PAGES.values(), onefile.NAME)
    ]
    return Conclusion([line], [say("Left out: {why}", why=why) for why in scan()[1]], checks=checks)


def listing() -> Frame:
    runs = [run for run in reversed(every_run()) if not summary.is_empty(run)]
    return to_frame({"run": run.name, "status": summary.status(run)} for run in runs)
