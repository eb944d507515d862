"""A notebook as an article's Markdown: its prose, its code and its stored outputs."""

import base64
from collections.abc import Iterator
from pathlib import Path

import nh3

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.publishing import Scrubber
from dsv4lab.errors import BadInput
from dsv4lab.report import documents
from dsv4lab.report.article import comments
from dsv4lab.report.article.escaping import fenced
from dsv4lab.tools.diagnosis.logs import uncoloured

# HTML on one line, with no braces or backticks, passes through Markdown as it is.
INERT = str.maketrans({"\n": "&#10;", "{": "&#123;", "`": "&#96;"})


def _picture(data: Json, images: dict[str, bytes]) -> str | None:
    """Add any picture of an output or an attachment to `images`, and return its path."""
    kinds = data.keys() & {"image/png", "image/jpeg"}
    if not kinds:
        return None
    kind = min(kinds)
    name = f"notebook-{len(images) + 1}.{kind.removeprefix('image/')}"
    images[name] = base64.b64decode("".join(data[kind]))
    return f"images/{name}"


def _outputs(cell: Json, images: dict[str, bytes], scrub: Scrubber) -> Iterator[str]:
    for data in documents.outputs(cell):
        if drawn := _picture(data, images):
            yield f"![]({drawn})"
        elif "text/html" in data:
            tags = nh3.ALLOWED_TAGS - {"img", "a"}
            html = nh3.clean(scrub("".join(data["text/html"])), tags, attributes={})
            yield f"<div>{html.translate(INERT)}</div>"
        elif text := scrub(uncoloured("".join(data.get("text/plain", "")))).strip():
            yield fenced(text)


def _prose(cell: Json, origin: str, images: dict[str, bytes]) -> str:
    """A cell's text without its comments, and so without the pictures that only they name."""
    text = "".join(cell["source"])
    text, _ = comments.removed(text, comments.find(text, origin))
    for name, data in cell.get("attachments", {}).items():
        if f"attachment:{name}" in text:
            text = text.replace(f"attachment:{name}", _picture(data, images) or name)
    return text


def as_markdown(path: Path, images: dict[str, bytes]) -> str:
    """A notebook as Markdown. Its pictures are added to `images`."""
    scrub = Scrubber()
    parts: list[str] = []
    try:
        cells = files.read_json(path)["cells"]
        documents.learn_tables(cells, scrub)
        for number, cell in enumerate(cells, 1):
            parts += _cell(cell, f"{path}, cell {number}", images, scrub)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadInput(f"{path} is not a notebook.") from None
    return "\n\n".join(parts)


def _cell(cell: Json, origin: str, images: dict[str, bytes], scrub: Scrubber) -> Iterator[str]:
    """A cell's input and outputs. Its tags can hide either, or both."""
    source = "".join(cell["source"])
    tags = cell.get("metadata", {}).get("tags", ())
    if "remove-cell" in tags or not source.strip():
        return
    if "remove-input" not in tags:
        is_code = cell["cell_type"] == "code"
        yield fenced(source, "python") if is_code else _prose(cell, origin, images)
    if "remove-output" not in tags:
        yield from _outputs(cell, images, scrub)
