"""An executed notebook as a fragment of HTML that can run nothing and load nothing."""

from __future__ import annotations

import functools
from html import escape
from pathlib import Path
from typing import Any

import nh3

ATTRIBUTES = {"*": {"class"}, "a": {"href"}, "img": {"src", "alt"}, "details": {"open"}}


@functools.cache
def _exporter() -> Any:
    from nbconvert import HTMLExporter

    return HTMLExporter(  # type: ignore[no-untyped-call]
        template_name="basic",
        exclude_anchor_links=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )


def _kept(tag: str, attribute: str, value: str) -> str | None:
    if attribute == "src":
        return value if value.startswith("data:image/png;") else None
    if attribute == "href":  # a link between notebooks leads nowhere in the report
        return value if value.startswith("https://") else None
    return value


def render(path: Path) -> str:
    import nbformat
    from nbconvert.preprocessors.coalescestreams import CoalesceStreamsPreprocessor

    try:
        notebook = nbformat.read(path, as_version=4)  # type: ignore[no-untyped-call]
    except ValueError as error:  # a kill can tear it
        return f"<p>{escape(str(error)[:200])}</p>"
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_scrap(output)]
    notebook, _ = CoalesceStreamsPreprocessor().preprocess(notebook, {})  # type: ignore[no-untyped-call]
    html, _ = _exporter().from_notebook_node(notebook)
    return nh3.clean(
        html, attributes=ATTRIBUTES, attribute_filter=_kept, url_schemes={"https", "data"}
    )


def _is_scrap(output: Any) -> bool:
    return any(kind.startswith("application/scrapbook") for kind in output.get("data", ()))
