"""A run's pages, in English and in Chinese. zh.yaml is keyed by the English template.

An executed notebook becomes a fragment of HTML that can run nothing and load nothing.
"""

import functools
import json
import shutil
from html import escape
from pathlib import Path
from typing import Any

import jinja2
import nh3
from markupsafe import Markup

from dsv4lab import display, experiments, files
from dsv4lab.conclusion import say, seconds_label, tokens_label
from dsv4lab.experiments.stats import Cell, grouped
from dsv4lab.files import Json
from dsv4lab.frames import columns
from dsv4lab.privacy import Scrubber
from dsv4lab.report import published
from dsv4lab.results import Results, as_csv, stored_rows
from dsv4lab.runs import Run
from dsv4lab.server import weights
from dsv4lab.server.logs import COLOUR

TEMPLATES = Path(__file__).parent / "templates"
LANGUAGES = {"en": "index.html", "zh": "index.zh.html"}
WORDED_COLUMNS = (
    *("status", "result", "verdict", "state", "gate"),
    *("confirmed", "level", "served_from", "cache", "flaw"),
)
ATTRIBUTES = {"*": {"class"}, "a": {"href"}, "details": {"open"}}
TAGS = nh3.ALLOWED_TAGS - {"img"}
MAX_OUTPUT_CHARS = 200_000


@functools.cache
def chinese() -> dict[str, str]:
    return dict(files.data_beside(__file__, "zh.yaml"))


def translate(code: str, said: Any) -> str:
    """A stored sentence or a fixed phrase. What has no translation stays in English."""
    known = chinese() if code == "zh" else {}
    if not isinstance(said, dict):
        return known.get(str(said), str(said))
    values = {k: translate(code, v) if type(v) is dict else v for k, v in said["values"].items()}
    try:  # a run's own template is never formatted, since a run may come from anyone
        return known[said["template"]].format(**values)
    except (KeyError, ValueError):
        return translate(code, str(said["text"]))


@functools.cache
def _templates(code: str) -> jinja2.Environment:
    def cell(column: str, value: Any) -> str:
        is_sentence = display.plain(value) is not value
        worded = is_sentence or (isinstance(value, str) and column in WORDED_COLUMNS)
        return translate(code, value) if worded else display.cell_text(column, value)

    loader = jinja2.FileSystemLoader(TEMPLATES)
    found = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    found.filters |= {"tokens": tokens_label, "seconds": seconds_label}
    found.globals.update(t=functools.partial(translate, code), cell=cell)
    found.globals.update(lang=code, pages=LANGUAGES, page=LANGUAGES[code])
    # The style is in the page itself, so that it also shows behind a Jupyter server's sandbox.
    found.globals["style"] = Markup((TEMPLATES / "style.css").read_text(encoding="utf-8"))
    return found


def write(folder: Path, template: str, **values: Any) -> None:
    for code, name in LANGUAGES.items():
        files.write(folder / name, _templates(code).get_template(template).render(**values))


def write_run(run: Run, summary: Json, folder: Path, scrub: Scrubber) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    page, exhibits = {"root": "../../", "run": summary}, {}
    for stage in summary["stages"]:
        name, results = stage["name"], Results(run, stage["name"])
        stored = [*map(results.content, stage["exhibits"]), *_beside(run, name, stage["exhibits"])]
        exhibits[name] = [_laid_out(each) for each in scrub.data(stored)]
        for each in exhibits[name]:
            pictures = ("png", "svg") if each["kind"] == "figure" else ()
            for source in (results.path(each, suffix) for suffix in pictures):
                files.write(folder / name / source.name, source.read_bytes())
            if "rows" in each:
                files.write(folder / name / results.path(each, "csv").name, as_csv(each["rows"]))
        if stem := stage["notebook"]:
            body = Markup(_notebook(run.path / "notebooks" / f"{stem}.ipynb", scrub))
            template = _templates("en").get_template("notebook.html")
            files.write(folder / f"{stem}.html", template.render(**page, title=stem, body=body))
    write(folder, "run.html", **page, exhibits=exhibits)


def _beside(run: Run, stage: str, entries: list[Json]) -> list[Json]:
    """A published figure to show beside the run's own, never without how the two differ."""
    beside = experiments.every(stage)[stage].beside
    figure = beside and f"figure-{beside.figure}"
    if not beside or "published" in run.read() or figure not in [e["file"] for e in entries]:
        return []
    profile, info, study = run.profile, run.read(), published.load(beside.study)
    machine = info.get("machine", {})
    measured = {
        "hardware": machine.get("hardware") or say("unknown"),
        "model": info.get("served_model") or weights.title(profile.model),
        "engine": f"{profile.engine.kind} {machine.get(profile.engine.kind) or ''}",
        "workload": beside.workload(profile),
    }
    rows = stored_rows(
        {"what": say(k), "measured": measured[k], "published": study[k]} for k in measured
    )
    title = say("Beside the published study").to_json()
    ours = f"{stage}/{figure}.svg"
    pair = {"ours": ours, "theirs": f"../published-{beside.study}/{ours}"}
    return [{"kind": "table", "file": "table-contrast", "title": title, "rows": rows, "pair": pair}]


def _laid_out(exhibit: Json) -> Json:
    if exhibit["kind"] == "table":
        return exhibit | {"columns": columns(exhibit["rows"])}
    matrices = []
    for (arm,), trials in grouped(exhibit.get("rows", ()), "arm").items():
        rows: Json = {}
        for (name, length), group in grouped(trials, exhibit["by"], "target_tokens").items():
            rows.setdefault(name, {})[length] = Cell(group)
        lengths = sorted({trial["target_tokens"] for trial in trials})
        matrices.append({"arm": arm, "lengths": lengths, "rows": rows})
    return exhibit | {"matrices": matrices}


def _clean(html: str) -> str:
    """Harmless HTML. Only https links are kept, since those between notebooks lead nowhere."""
    return nh3.clean(html, TAGS, attributes=ATTRIBUTES, attribute_filter=_kept)


def _kept(tag: str, attribute: str, value: str) -> str | None:
    return value if attribute != "href" or value.startswith("https://") else None


@functools.lru_cache(maxsize=2048)
def _source(kind: str, text: str) -> str:
    """A cell's prose or code. It is cached, since all runs share most of it."""
    from nbconvert.filters.highlight import Highlight2HTML
    from nbconvert.filters.markdown_mistune import markdown2html_mistune

    if kind == "markdown":
        return _clean(markdown2html_mistune(text).replace("&#182;", ""))
    return f'<div class="input">{_clean(Highlight2HTML("python")(text))}</div>'  # type: ignore[no-untyped-call]


def _text(text: str) -> str:
    plain = COLOUR.sub("", text[:MAX_OUTPUT_CHARS])
    return f'<pre class="output">{escape(plain)}</pre>' if plain.strip() else ""


def _output(output: Json, scrub: Scrubber) -> str:
    given = output.get("data", {})
    data = {kind: "".join(given[kind]) for kind in given if kind.startswith(("text", "image"))}
    if output["output_type"] == "error":
        return _text(scrub(f"{output['ename']}: {output['evalue']}"))
    if "image/png" in data:
        return f'<img alt="figure" src="data:image/png;base64,{escape(data["image/png"].strip())}">'
    if "text/html" in data:
        return f'<div class="scroll">{_clean(scrub(data["text/html"]))}</div>'
    return _text(scrub(data.get("text/plain", "")))


def _notebook(path: Path, scrub: Scrubber) -> str:
    try:
        cells = json.loads(path.read_bytes())["cells"]
    except (ValueError, KeyError):
        return _text("The notebook was cut off while it was being saved.")
    parts = []
    for cell in cells:
        parts.append(_source(cell["cell_type"], scrub("".join(cell["source"]))))
        printed = ""
        for output in cell.get("outputs", ()):
            if output["output_type"] == "stream":
                printed += "".join(output["text"])
            else:
                parts += [_text(scrub(printed)), _output(output, scrub)]
                printed = ""
        parts.append(_text(scrub(printed)))
    return "".join(parts)
