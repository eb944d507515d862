"""Writing pages in both languages, and a run's own folder of the site."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path
from typing import Any, cast

import jinja2
from markupsafe import Markup

from dsv4lab import files
from dsv4lab.conclusion import say, seconds_label, tokens_label
from dsv4lab.files import Json
from dsv4lab.runs import Run
from dsv4lab.studies import published
from dsv4lab.views import inline
from dsv4lab.views.exhibits import Exhibits, as_csv, stored_rows
from dsv4lab.views.scrubbing import Scrubber
from dsv4lab.views.site import content, glance, language, notebooks

TEMPLATES = Path(__file__).parent / "templates"
# For each stage, the study that has a like figure, and that figure.
BESIDE = {"topk_sweep": ("dsw", "figure-coverage"), "load": ("mi300x", "figure-curves")}
WORDED_COLUMNS = (
    "status",
    "result",
    "verdict",
    "state",
    "gate",
    "confirmed",
    "level",
    "served_from",
    "cache",
)


@functools.cache
def _templates(code: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )

    def cell(column: str, value: Any) -> str:
        worded = isinstance(value, dict) or (isinstance(value, str) and column in WORDED_COLUMNS)
        return language.render(code, value) if worded else inline.cell_text(column, value)

    environment.filters |= {"tokens": tokens_label, "seconds": seconds_label}
    environment.globals |= {
        "t": functools.partial(language.render, code),
        "cell": cell,
        "lang": code,
        "pages": language.LANGUAGES,
        "page": language.LANGUAGES[code],
        # In the page itself, so that it also shows behind a Jupyter server's sandbox.
        "style": Markup((TEMPLATES / "style.css").read_text(encoding="utf-8")),
    }
    return environment


def write(folder: Path, template: str, **values: Any) -> None:
    for code, name in language.LANGUAGES.items():
        files.write(folder / name, _templates(code).get_template(template).render(**values))


def write_run(run: Run, summary: Json, folder: Path, scrub: Scrubber) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    page = {"root": "../../", "run": summary}
    exhibits: dict[str, list[Json]] = {}
    for stage in summary["stages"]:
        name = stage["name"]
        stored = [content.exhibit(run, name, entry) for entry in stage["exhibits"]]
        stored += _beside(run, name, stage["exhibits"])
        exhibits[name] = [content.laid_out(each) for each in cast(list[Json], scrub.data(stored))]
        for each in exhibits[name]:
            _write_files(Exhibits(run, name), each, folder / name)
        if stem := stage["notebook"]:
            body = Markup(notebooks.render(run.path / "notebooks" / f"{stem}.ipynb", scrub))
            html = (
                _templates("en").get_template("notebook.html").render(**page, title=stem, body=body)
            )
            files.write(folder / f"{stem}.html", html)
    ordered = sorted(
        summary["stages"], key=lambda stage: content.READING_ORDER.index(stage["name"])
    )
    write(folder, "run.html", **page, exhibits=exhibits, ordered=ordered)


def _beside(run: Run, stage: str, entries: list[Json]) -> list[Json]:
    study, figure = BESIDE.get(stage, ("", ""))
    if run.read().get("published") or figure not in [entry["file"] for entry in entries]:
        return []
    rows = stored_rows(glance.contrast(run, published.load(study), stage))
    title = say("Beside the published study").to_json()
    theirs = f"../published-{study}/{stage}/{figure}.svg"
    pair = {"ours": f"{stage}/{figure}.svg", "theirs": theirs}
    return [{"kind": "table", "file": "table-contrast", "title": title, "rows": rows, "pair": pair}]


def _write_files(exhibits: Exhibits, exhibit: Json, folder: Path) -> None:
    name = exhibits.path(exhibit, "csv").stem
    if "rows" in exhibit:
        files.write(folder / f"{name}.csv", as_csv(exhibit["rows"]))
    for suffix in ("png", "svg") if exhibit["kind"] == "figure" else ():
        files.write(folder / f"{name}.{suffix}", exhibits.path(exhibit, suffix).read_bytes())
