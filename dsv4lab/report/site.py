"""The report: a static site of every run. A run's pages are made again only when it has changed."""

import shutil
from pathlib import Path

from filelock import FileLock

from dsv4lab import files, workspace
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import REPORT
from dsv4lab.files import Json, expand
from dsv4lab.frames import Frame, to_frame
from dsv4lab.privacy import Scrubber
from dsv4lab.report import pages, published
from dsv4lab.report.summary import status
from dsv4lab.report.summary import summary as summarise
from dsv4lab.results import as_csv
from dsv4lab.runs import Run, every_run, scan

MARK = ".dsv4lab-site"
STAMP = ".stamp"


def build(out: Path | None = None, only: list[Run] | None = None) -> Path:
    """Build the site from every run, or from `only` these, and return its first page."""
    out = expand(out or workspace.outputs() / "site").absolute()
    files.require_ours(out, MARK, "a report", ignore=["CNAME"])
    runs = [*reversed(only or every_run()), *map(published.run, published.names())]
    problems = [] if only else scan()[1]
    for name in (MARK, ".nojekyll"):
        files.write(out / name, "")
    with FileLock(out / ".lock"):
        summaries = []
        for run in runs:
            try:
                summaries.append(_build_run(run, out / "runs"))
            except (BadInput, FileNotFoundError, KeyError) as error:  # one run never hides the rest
                problems.append(f"{run.name} is damaged: {error}")
        for stamp in (out / "runs").glob(f"*/{STAMP}"):
            if stamp.parent.name not in {summary["name"] for summary in summaries}:
                shutil.rmtree(stamp.parent)
        measured = [summary for summary in summaries if not summary["published"]]
        latest = {s["title"]: s for s in reversed(measured) if s["status"] != "not started"}
        rows = [{"run": s["name"], "status": s["status"], "source": s["source"]} for s in measured]
        files.write(out / "runs.csv", as_csv(rows))
        pages.write(
            out,
            "index.html",
            root="",
            latest=[summary for summary in measured if summary is latest.get(summary["title"])][:6],
            measured=measured,
            studies=[summary for summary in summaries if summary["published"]],
            problems=list(map(Scrubber(), problems)),
        )
    return out / "index.html"


def _build_run(run: Run, parent: Path) -> Json:
    scrub = Scrubber(run.path, run.profile.model.id)
    summary: Json = scrub.data(summarise(run))
    folder = parent / summary["name"]
    sources = sorted([*run.path.glob("stages/*/[!.]*"), *run.path.glob("notebooks/*.ipynb")])
    own = (run.path / "stages" / REPORT, f"11_{REPORT}")  # these change while the site is built
    sources = [path for path in sources if not {path.parent, path.stem} & set(own)]
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    stamp = files.digest(workspace.code_digest(), summary, stats, len(scrub.secrets))
    if not (folder / STAMP).exists() or (folder / STAMP).read_text() != stamp:
        pages.write_run(run, summary, folder, scrub)
        files.write(folder / STAMP, stamp)
    return summary


def conclude(index: Path) -> Conclusion:
    text = "Runs in the report: {count}. It opens at {path}"
    line = say(text, count=len(every_run()), path=str(index))
    return Conclusion([line], [say("Left out: {why}", why=why) for why in scan()[1]])


def listing() -> Frame:
    return to_frame({"run": run.name, "status": status(run)} for run in reversed(every_run()))
