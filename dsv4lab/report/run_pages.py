"""One run's folder of the site: its pages, pictures, CSV files, notebooks, logs and prompts."""

from collections.abc import Iterator
from pathlib import Path

from markupsafe import Markup

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.publishing import Scrubber
from dsv4lab.report import documents, exhibits, failures, pages
from dsv4lab.report.views import Exhibit, RunSummary, StageView
from dsv4lab.runs import Run
from dsv4lab.runs.results import as_csv


def write(run: Run, summary: RunSummary, folder: Path, studies: list[str]) -> None:
    """Write the folder. `studies` are the names of the published runs that the site has."""
    scrub = documents.scrubber(run)
    shown: dict[str, list[Exhibit]] = {}
    linked: dict[Path, StageView] = {}
    for stage in summary["stages"]:
        if not stage["ran"]:
            continue
        name = stage["name"]
        stored = exhibits.of(run, stage) + exhibits.beside(run, stage, studies)
        shown[name] = scrub.data([exhibits.laid_out(run, name, each) for each in stored])
        for exhibit in shown[name]:
            _write_downloads(run, stage, exhibit, folder)
        for path in _linked_files(run, stage, shown[name]):
            linked[path] = stage
    for path, stage in linked.items():
        _write_document(path, summary, stage, folder, scrub)
    for language, name in pages.PAGES.items():
        page = pages.render(language, "run.html", root="../../", run=summary, exhibits=shown)
        files.write(folder / name, page)


def _write_downloads(run: Run, stage: StageView, exhibit: Exhibit, folder: Path) -> None:
    """Write an exhibit's pictures or its CSV file. A figure is marked if it has no Chinese."""
    stem = folder / stage["name"] / Path(exhibit["file"]).name
    if exhibit["kind"] == "figure":
        english = exhibits.images(run, stage["name"], exhibit, "en")
        chinese = exhibits.images(run, stage["name"], exhibit, "zh")
        exhibit["english_only"] = not chinese
        for kind, image in english.items():
            files.write(Path(f"{stem}.{kind}"), image)
            files.write(Path(f"{stem}.zh.{kind}"), chinese.get(kind, image))
    elif "rows" in exhibit:
        assert stage["source"]
        table = as_csv(exhibit["rows"], run=folder.name, source=stage["source"]["text"])
        files.write(Path(f"{stem}.csv"), table)


def _write_document(
    path: Path, summary: RunSummary, stage: StageView, folder: Path, scrub: Scrubber
) -> None:
    """Write a notebook, a log or a prompt as a page, which links back to its stage."""
    if path.suffix == ".ipynb":
        title = path.stem
        body = documents.notebook(path, scrub)
    else:
        title = scrub(path.name)
        body = documents.text_file(path, scrub)
    page = pages.render(
        "en", "document.html", run=summary, stage=stage, title=title, body=Markup(body)
    )
    files.write(folder / f"{title}.html", page)


def _linked_files(run: Run, stage: StageView, shown: list[Exhibit]) -> Iterator[Path]:
    """The logs, prompts and notebook that a stage's section links to."""
    trials = [trial for exhibit in shown for trial in _listed_trials(exhibit)]
    logs = {trial.get("log") for trial in trials}
    logs.update(stage["logs"], (failure["log"] for failure in stage["failures"]))
    for log in logs:
        if path := failures.log_file(run, log):
            yield path
    for trial in trials:
        if trial.get("prompt"):
            yield run.path / "prompts" / trial["prompt"]
    if stage["notebook"]:
        yield run.path / "notebooks" / f"{stage['notebook']}.ipynb"


def _listed_trials(exhibit: Exhibit) -> Iterator[Json]:
    for matrix in exhibit.get("matrices", ()):
        for row in matrix["rows"]:
            for cell in filter(None, row["cells"]):
                yield from cell["trials"]
