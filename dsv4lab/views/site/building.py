"""Writing the site. A run's pages are rendered again only when the run has changed."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import cast

from filelock import FileLock

from dsv4lab import files, workspace
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json, expand
from dsv4lab.runs import Run, every_run, unreadable_runs
from dsv4lab.studies import published as studies
from dsv4lab.views import published
from dsv4lab.views.exhibits import as_csv
from dsv4lab.views.scrubbing import Scrubber
from dsv4lab.views.site import content, pages

MARK = ".dsv4lab-site"
STAMP = ".stamp"


def build(out: Path | None = None, only: list[Run] | None = None) -> Path:
    """Build the site from every run, or from `only` these, and return its first page."""
    out = expand(out or workspace.outputs() / "site").absolute()
    foreign = out.is_file() or any(path.name != "CNAME" for path in out.glob("[!.]*"))
    if foreign and not (out / MARK).exists():
        raise BadInput(f"{out} holds something other than a report. Choose an empty folder.")
    runs = [*reversed(only or every_run()), *map(published.run, studies.names())]
    problems = [] if only else unreadable_runs()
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
        latest = {
            summary["title"]: summary
            for summary in reversed(measured)
            if summary["status"] != "not started"
        }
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
    scrub = Scrubber(run)
    summary = cast(Json, scrub.data(content.summary(run)))
    folder = parent / summary["name"]
    sources = sorted([*run.path.glob("stages/*/[!.]*"), *run.path.glob("notebooks/*.ipynb")])
    stats = [
        (p.name, p.stat().st_size, p.stat().st_mtime_ns)
        for p in sources
        if "report" not in f"{p.parent.name}{p.name}"
    ]
    stamp = files.digest(workspace.code_digest(), summary, stats, len(scrub.secrets))
    if not (folder / STAMP).exists() or (folder / STAMP).read_text() != stamp:
        pages.write_run(run, summary, folder, scrub)
        files.write(folder / STAMP, stamp)
    return summary


def listing() -> list[Json]:
    return [{"run": run.name, "status": content.status(run)} for run in reversed(every_run())]


def conclude(index: Path) -> Conclusion:
    line = say(
        "Runs in the report: {count}. It opens at {path}", count=len(every_run()), path=str(index)
    )
    return Conclusion([line], [say("Left out: {why}", why=why) for why in unreadable_runs()])
