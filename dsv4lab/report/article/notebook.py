"""A notebook as an article's Markdown: its prose, its code and its stored outputs."""

import base64
from collections.abc import Iterator
from pathlib import Path

import nh3

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.privacy import Scrubber
from dsv4lab.errors import BadInput
from dsv4lab.report import documents
from dsv4lab.report.article import comments
from dsv4lab.report.article.names import fenced
from dsv4lab.tools.diagnosis.logs import uncoloured

# HTML on one line, with no braces or backticks, passes through Markdown as it is.
INERT = str.maketrans({"\n": "&#10;", "{": "&#123;", "`": "&#96;"})


def _picture(data: Json, images: dict[str, bytes]) -> str | None:
    for kind in sorted(data.keys() & {"image/png", "image/jpeg"}):
        name = f"notebook-{len(images) + 1}.{kind.removeprefix('image/')}"
        images[name] = base64.b64decode("".join(data[kind]))
        return f"images/{name}"
    return None


def _outputs(cell: Json, images: dict[str, bytes], scrub: Scrubber) -> Iterator[str]:
    for data in documents.outputs(cell):
        if drawn := _picture(data, images):
            yield f"![]({drawn})"
        elif "text/html" in data:
            tags = nh3.ALLOWED_TAGS - {"img", "a"}
            html = nh3.clean(scrub("".join(data["text/html"])), tags, attributes={})
            yield f"<div>{html.translate(INERT)}</div>"
        elif said := scrub(uncoloured("".join(data.get("text/plain", "")))).strip():
            yield fenced(said)


def _prose(cell: Json, origin: str, images: dict[str, bytes]) -> str:
    """A cell's text without its comments, and so without the pictures that only they name."""
    text = "".join(cell["source"])
    text, _ = comments.removed(text, comments.find(text, origin))
    for name, data in cell.get("attachments", {}).items():
        if f"attachment:{name}" in text:
            text = text.replace(f"attachment:{name}", _picture(data, images) or name)
    return text


def as_markdown(path: Path, images: dict[str, bytes]) -> str:
    """Tags hide a cell, its input or its output. Its pictures are added to `images`."""
    parts, scrub = [], Scrubber()
    try:
        cells = files.read_json(path)["cells"]
        documents.learn_tables(cells, scrub)
        for number, cell in enumerate(cells, 1):
            text, tags = "".join(cell["source"]), cell.get("metadata", {}).get("tags", ())
            if "remove-cell" in tags or not text.strip():
                continue
            if "remove-input" not in tags and cell["cell_type"] == "code":
                parts.append(fenced(text, "python"))
            elif "remove-input" not in tags:
                parts.append(_prose(cell, f"{path}, cell {number}", images))
            parts += () if "remove-output" in tags else _outputs(cell, images, scrub)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadInput(f"{path} is not a notebook.") from None
    return "\n\n".join(parts)
