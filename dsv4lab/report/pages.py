"""The site's pages, in English and in Chinese."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from dsv4lab import display
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.language import LANGUAGES, translate
from dsv4lab.base.privacy import Scrubber
from dsv4lab.conclusion import seconds_label, tokens_label
from dsv4lab.report import documents, exhibits, failures, summary
from dsv4lab.runs import Run
from dsv4lab.runs.results import as_csv

TEMPLATES = Path(__file__).parent / "templates"
INFIX = {"en": "", "zh": ".zh"}  # of a page's or a picture's file
PAGES = {code: f"index{infix}.html" for code, infix in INFIX.items()}
WORDED_COLUMNS = (
    *("status", "result", "verdict", "state", "gate", "check", "outcome", "cold", "cached"),
    *("confirmed", "level", "served_from", "cache", "flaw", "what", "detail", "phase", "why"),
    *("here", "study"),
)


def cell(code: str, column: str, value: Any) -> str:
    """A table's cell as text in a language."""
    is_sentence = display.plain(value) is not value
    if is_sentence or (isinstance(value, str) and column in WORDED_COLUMNS):
        return translate(code, value)
    text = display.cell_text(column, value)
    return translate(code, text) if isinstance(value, bool) else text


def heading(code: str, column: str) -> str:
    """A column's name as text in a language. A setting keeps its own spelling."""
    if column == "index_topk" or "." in column:
        return column
    return translate(code, column).replace("tok_s", "tok/s").replace("_", " ")


@cache
def _templates(code: str) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(TEMPLATES)
    found = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    found.filters |= {"tokens": tokens_label, "seconds": seconds_label}
    found.globals.update(t=partial(translate, code), cell=partial(cell, code))
    found.globals["heading"] = partial(heading, code)
    other = next(each for each in LANGUAGES if each != code)
    found.globals.update(lang=code, other=other, pages=PAGES, page=PAGES[code], infix=INFIX[code])
    found.globals.update(translate=translate, marks=summary.MARKS, stopped=summary.STOPPED)
    found.globals["style"] = Markup((TEMPLATES / "style.css").read_text(encoding="utf-8"))
    return found


def render(code: str, template: str, **values: Any) -> str:
    return _templates(code).get_template(template).render(**values)


def _write_files(run: Run, stage: Json, exhibit: Json, folder: Path) -> None:
    """Write an exhibit's pictures or its CSV file into its stage's folder."""
    stem = folder / stage["name"] / Path(exhibit["file"]).name
    if exhibit["kind"] == "figure":
        english, chinese = (exhibits.images(run, stage["name"], exhibit, c) for c in LANGUAGES)
        exhibit["english_only"] = not chinese
        for kind, image in english.items():
            files.write(Path(f"{stem}.{kind}"), image)
            files.write(Path(f"{stem}.zh.{kind}"), chinese.get(kind, image))
    elif "rows" in exhibit:
        table = as_csv(exhibit["rows"], run=folder.name, source=stage["source"]["text"])
        files.write(Path(f"{stem}.csv"), table)


def _linked(run: Run, stage: Json, shown: list[Json]) -> Iterator[Path]:
    """The notebook, logs and prompts that a stage's section links to."""
    trials = [trial for exhibit in shown for trial in _opened(exhibit)]
    for log in {*stage["logs"], *(each.get("log") for each in (*stage["failures"], *trials))}:
        yield from filter(None, [failures.log_file(run, log)])
    yield from (run.path / "prompts" / trial["prompt"] for trial in trials if trial.get("prompt"))
    if stage["notebook"]:
        yield run.path / "notebooks" / f"{stage['notebook']}.ipynb"


def write_run(run: Run, told: Json, folder: Path, scrub: Scrubber, studies: list[str]) -> None:
    """Write a run's pages, with their pictures, CSV files, notebooks, logs and prompts."""
    shown, linked = Json(), dict[Path, Json]()
    for stage in (stage for stage in told["stages"] if stage["ran"]):
        name = stage["name"]
        stored = [*exhibits.of(run, stage), *exhibits.beside(run, stage, studies)]
        shown[name] = scrub.data([exhibits.laid_out(run, name, each) for each in stored])
        for exhibit in shown[name]:
            _write_files(run, stage, exhibit, folder)
        linked |= dict.fromkeys(_linked(run, stage, shown[name]), stage)
    for path, stage in linked.items():
        read = documents.notebook if path.suffix == ".ipynb" else documents.text_file
        name = path.stem if path.suffix == ".ipynb" else scrub(path.name)
        values = {"run": told, "stage": stage, "title": name, "body": Markup(read(path, scrub))}
        files.write(folder / f"{name}.html", render("en", "document.html", **values))
    for code, name in PAGES.items():
        page = render(code, "run.html", root="../../", run=told, exhibits=shown)
        files.write(folder / name, page)


def _opened(exhibit: Json) -> list[Json]:
    rows = [row for matrix in exhibit.get("matrices", ()) for row in matrix["rows"]]
    return [trial for row in rows for cell in row["cells"] if cell for trial in cell["trials"]]
