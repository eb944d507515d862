"""An executed notebook as a fragment of HTML that can run nothing and load nothing.

nbconvert's filters do the converting. They are called cell by cell, so that the prose and code that
all runs share are converted once.
"""

from __future__ import annotations

import functools
import json
from html import escape
from pathlib import Path

import nh3

from dsv4lab.files import Json
from dsv4lab.serving.logs import COLOUR
from dsv4lab.views.scrubbing import Scrubber

ATTRIBUTES = {"*": {"class"}, "a": {"href"}, "details": {"open"}}
TAGS = nh3.ALLOWED_TAGS - {"img"}
MAX_OUTPUT_CHARS = 200_000


def _clean(html: str) -> str:
    """A link between notebooks would lead nowhere in the report, so only https is kept."""
    return nh3.clean(html, TAGS, attributes=ATTRIBUTES, attribute_filter=_kept)


def _kept(tag: str, attribute: str, value: str) -> str | None:
    return value if attribute != "href" or value.startswith("https://") else None


@functools.lru_cache(maxsize=2048)
def _source(kind: str, text: str) -> str:
    from nbconvert.filters.highlight import Highlight2HTML
    from nbconvert.filters.markdown_mistune import markdown2html_mistune

    if kind == "markdown":
        return _clean(markdown2html_mistune(text).replace("&#182;", ""))
    return f'<div class="input">{_clean(Highlight2HTML("python")(text))}</div>'  # type: ignore[no-untyped-call]


def _text(text: str) -> str:
    plain = COLOUR.sub("", text[:MAX_OUTPUT_CHARS])
    return f'<pre class="output">{escape(plain)}</pre>' if plain.strip() else ""


def _output(output: Json, scrub: Scrubber) -> str:
    data = {
        kind: "".join(value)
        for kind, value in output.get("data", {}).items()
        if kind.startswith(("text", "image"))
    }
    if output["output_type"] == "error":
        return _text(scrub(f"{output['ename']}: {output['evalue']}"))
    if "image/png" in data:
        return f'<img alt="figure" src="data:image/png;base64,{escape(data["image/png"].strip())}">'
    if "text/html" in data:
        return f'<div class="scroll">{_clean(scrub(data["text/html"]))}</div>'
    return _text(scrub(data.get("text/plain", "")))


def render(path: Path, scrub: Scrubber) -> str:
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
