"""Notebooks, logs and prompts as fragments of HTML that can run nothing and load nothing."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from html import escape, unescape
from pathlib import Path

import nh3

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.publishing import Scrubber
from dsv4lab.errors import BadInput
from dsv4lab.runs import Run
from dsv4lab.tools.diagnosis import logs

ATTRIBUTES = {"*": {"class"}, "a": {"href"}, "details": {"open"}}
TAGS = nh3.ALLOWED_TAGS - {"img"}
TABLE_CELL = re.compile(r"<t[hd]\b[^<>]*>([^<]*)")
MAX_OUTPUT_CHARS = 200_000
END_BYTES = 128 << 10  # of a longer log or prompt, so much of each end is shown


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


def _text(text: str, scrub: Scrubber, limit: int = MAX_OUTPUT_CHARS) -> str:
    plain = scrub(logs.uncoloured(text))
    if len(plain) > limit:
        plain = f"{plain[:limit]}…"
    return f'<pre class="output">{escape(plain)}</pre>' if plain.strip() else ""


def outputs(cell: Json) -> Iterator[Json]:
    """A cell's outputs, each by its MIME type or as "error". Lines printed in a row are one."""
    groups = itertools.groupby(cell.get("outputs", ()), lambda output: "text" in output)
    for is_printed, group in groups:
        if is_printed:
            yield {"text/plain": "".join("".join(output["text"]) for output in group)}
            continue
        for output in group:
            if "ename" in output:
                yield {"error": f"{output['ename']}: {output['evalue']}"}
            else:
                yield output.get("data", {})


def learn_tables(cells: list[Json], scrub: Scrubber) -> None:
    """Show the scrubber the tables that these cells display, by their columns' names."""
    for cell in cells:
        for output in outputs(cell):
            for table in "".join(output.get("text/html", "")).split("<table")[1:]:
                scrub.learn(_rows(table))


def _rows(table: str) -> list[dict[str, str]]:
    """The rows of an HTML table, whose first row names its columns."""
    rows = [list(map(unescape, TABLE_CELL.findall(row))) for row in table.split("<tr")[1:]]
    return [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]


def scrubber(run: Run) -> Scrubber:
    """The run's scrubber, which also knows the credentials in its own columns."""
    scrub = run.scrubber()
    scrub.learn(run.records.of("ask"))
    for path in run.path.glob("stages/*/table-*.json"):
        with contextlib.suppress(BadInput):  # the report says that it is damaged
            scrub.learn(files.read_json(path))
    return scrub


def _output(data: Json, scrub: Scrubber) -> str:
    if png := "".join(data.get("image/png", "")).strip():
        return f'<img alt="figure" src="data:image/png;base64,{escape(png)}">'
    if "text/html" in data:
        return f'<div class="scroll">{_clean(scrub("".join(data["text/html"])))}</div>'
    return _text(data.get("error") or "".join(data.get("text/plain", "")), scrub)


def notebook(path: Path, scrub: Scrubber) -> str:
    """An executed notebook: each cell's prose or code, and its outputs."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
    except (ValueError, KeyError, TypeError):
        return _text("The notebook was cut off while it was being saved.", scrub)
    parts = []
    for cell in cells:
        parts.append(_source(cell["cell_type"], scrub("".join(cell["source"]))))
        parts += [_output(data, scrub) for data in outputs(cell)]
    return "".join(parts)


def text_file(path: Path, scrub: Scrubber) -> str:
    """A log or a prompt. A long one loses its middle, between words, and says so."""
    with path.open("rb") as file:
        data = file.read(2 * END_BYTES)
        left_out = file.seek(0, os.SEEK_END) - len(data)
        if left_out:
            file.seek(-END_BYTES, os.SEEK_END)
            # The word at each cut goes too, since half a secret would not be recognised.
            head = data[:END_BYTES].rsplit(None, 1)[:1]
            tail = file.read().split(None, 1)[-1:]
            mark = f"[… about {left_out:,} bytes are left out here …]"
            parts = [*map(files.as_text, head), mark, *map(files.as_text, tail)]
        else:
            parts = [files.as_text(data)]
    return _text("\n\n".join(parts), scrub, 3 * END_BYTES)
