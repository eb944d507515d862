"""Writing the site. A run's pages are rendered again only when the run has changed."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path
from typing import Any

import jinja2
from filelock import FileLock

from dsv4lab import files, workspace
from dsv4lab.conclusion import Conclusion, say, seconds_label, tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.runs import Run, every_run, unreadable_runs
from dsv4lab.studies import published as studies
from dsv4lab.views import inline, published
from dsv4lab.views.site import content, notebooks

TEMPLATES = Path(__file__).parent / "templates"
MARK = ".dsv4lab-site"
STAMP = ".stamp"


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"tokens": tokens_label, "seconds": seconds_label}
    environment.globals["cell_text"] = inline.cell_text
    return environment


def _write_page(path: Path, template: str, **values: Any) -> None:
    files.write(path, _templates().get_template(template).render(**values))


def build(out: Path | None = None) -> Path:
    """Build the site, and return its first page."""
    out = (out or workspace.outputs() / "site").expanduser().absolute()
    foreign = out.is_file() or any(path.name != "CNAME" for path in out.glob("[!.]*"))
    if foreign and not (out / MARK).exists():
        raise BadInput(f"{out} holds something other than a report. Choose an empty folder.")
    runs = [*reversed(every_run()), *map(published.run, studies.names())]
    files.write(out / MARK, "")
    with FileLock(out / ".lock"):
        summaries = [_build_run(run, out / "runs" / run.name) for run in runs]
        for stamp in (out / "runs").glob(f"*/{STAMP}"):
            if stamp.parent.name not in {run.name for run in runs}:
                shutil.rmtree(stamp.parent)
        shutil.copyfile(TEMPLATES / "style.css", out / "style.css")
        _write_page(
            out / "index.html", "index.html", root="", runs=summaries, unreadable=unreadable_runs()
        )
    return out / "index.html"


def _build_run(run: Run, folder: Path) -> Json:
    summary = content.summary(run)
    sources = [path for stage in summary["stages"] for path in _sources(run, stage)]
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    stamp = files.digest(workspace.code_digest(), summary, stats)
    if (folder / STAMP).exists() and (folder / STAMP).read_text() == stamp:
        return summary
    shutil.rmtree(folder, ignore_errors=True)
    page = {"root": "../../", "run": summary}
    exhibits = {}
    for stage in summary["stages"]:
        name = stage["name"]
        exhibits[name] = [content.exhibit(run, name, entry) for entry in stage["exhibits"]]
        for path in _sources(run, stage):
            if path.suffix == ".ipynb":
                body = notebooks.render(path)
                _write_page(
                    folder / f"{path.stem}.html",
                    "notebook.html",
                    **page,
                    title=path.stem,
                    body=body,
                )
            elif path.suffix in (".csv", ".png", ".svg"):
                files.write(folder / name / path.name, path.read_bytes())
    _write_page(folder / "index.html", "run.html", **page, exhibits=exhibits)
    files.write(folder / STAMP, stamp)
    return summary


def _sources(run: Run, stage: Json) -> list[Path]:
    notebook = [run.path / "notebooks" / f"{stage['notebook']}.ipynb"] * bool(stage["notebook"])
    return sorted((run.path / "stages" / stage["name"]).glob("[!.]*")) + notebook


def listing() -> list[Json]:
    return [{"run": run.name, "status": content.status(run)} for run in reversed(every_run())]


def conclude(index: Path) -> Conclusion:
    line = say(
        "Runs in the report: {count}. It opens at {path}", count=len(every_run()), path=str(index)
    )
    return Conclusion([line], [say("Left out: {why}", why=why) for why in unreadable_runs()])
