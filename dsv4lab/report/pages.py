"""The site's pages, in English and in Chinese."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from dsv4lab import display, files
from dsv4lab.conclusion import seconds_label, tokens_label
from dsv4lab.files import Json
from dsv4lab.language import LANGUAGES, translate
from dsv4lab.privacy import Scrubber
from dsv4lab.report import documents, exhibits, failures, summary
from dsv4lab.results import Results, as_csv
from dsv4lab.runs import Run

TEMPLATES = Path(__file__).parent / "templates"
INFIX = {"en": "", "zh": ".zh"}  # of a page's or a picture's file
PAGES = {code: f"index{infix}.html" for code, infix in INFIX.items()}
WORDED_COLUMNS = (
    *("status", "result", "verdict", "state", "gate", "check", "outcome", "cold", "cached"),
    *("confirmed", "level", "served_from", "cache", "flaw", "what", "detail", "phase", "why"),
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
    found.globals.update(translate=translate, unrun=summary.UNRUN)
    found.globals["style"] = Markup((TEMPLATES / "style.css").read_text(encoding="utf-8"))
    return found


def render(code: str, template: str, **values: Any) -> str:
    return _templates(code).get_template(template).render(**values)


def write_run(run: Run, told: Json, folder: Path, scrub: Scrubber, studies: list[str]) -> None:
    """Write a run's pages, with their pictures, CSV files, notebooks, logs and prompts."""
    shown, linked = Json(), dict[Path, Json]()
    for stage in (stage for stage in told["stages"] if stage["status"] not in summary.UNRUN):
        name, results = stage["name"], Results(run, stage["name"])
        stored = [*exhibits.of(run, stage), *exhibits.beside(run, stage, studies)]
        shown[name] = scrub.data([exhibits.laid_out(run, name, each) for each in stored])
        for each in shown[name]:
            stem = folder / name / results.path(each, "x").stem
            for code, kind in ((c, k) for c in LANGUAGES for k in ("png", "svg")):
                if each["kind"] == "figure":
                    image = exhibits.picture(run, name, each, code, kind)
                    files.write(Path(f"{stem}{INFIX[code]}.{kind}"), image)
                    each["english_only"] = not results.path(each, "zh.svg").exists()
            if "rows" in each:
                origin = {"run": told["name"], "source": stage["source"]["text"]}
                files.write(Path(f"{stem}.csv"), as_csv(each["rows"], **origin))
        cases = [case for case in run.records.last_attempts("case") if case["stage"] == name]
        named = [
            *([stage["log"]] if stage["status"] in summary.STOPPED else ()),
            *(failures.log_of(run, case) for case in cases),
        ]
        told_of = {failure["log"] for failure in stage["failures"]}
        stage["logs"] = [log for log in dict.fromkeys(named) if log and log not in told_of]
        trials = [t for each in shown[name] for t in _opened(each)]
        paths = [run.path / "prompts" / t["prompt"] for t in trials if t.get("prompt")]
        logs = {*stage["logs"], *told_of, *(trial.get("log") for trial in trials)}
        paths += filter(None, (failures.log_file(run, log) for log in logs))
        paths += (
            [run.path / "notebooks" / f"{stage['notebook']}.ipynb"] if stage["notebook"] else []
        )
        linked |= dict.fromkeys(paths, stage)
    for path, stage in linked.items():
        read = documents.notebook if path.suffix == ".ipynb" else documents.text_file
        name = path.stem if path.suffix == ".ipynb" else scrub(path.name)
        values = {"run": told, "stage": stage, "title": name, "body": Markup(read(path, scrub))}
        files.write(folder / f"{name}.html", render("en", "document.html", **values))
    for code, name in PAGES.items():
        files.write(
            folder / name, render(code, "run.html", root="../../", run=told, exhibits=shown)
        )


def _opened(exhibit: Json) -> list[Json]:
    rows = [row for matrix in exhibit.get("matrices", ()) for row in matrix["rows"]]
    return [trial for row in rows for cell in row["cells"] if cell for trial in cell["trials"]]
