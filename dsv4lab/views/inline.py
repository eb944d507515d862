"""Results as a notebook shows them, each also glued with scrapbook."""

from __future__ import annotations

import os
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dsv4lab.conclusion import tokens_label
from dsv4lab.files import Json
from dsv4lab.views.exhibits import columns, plain

MAX_ROWS = 200
SHARES = (
    "depth",
    "share",
    "draft_acceptance",
    "prefix_hit_rate",
    "peak_kv_use",
    "pass_rate",
    "low_95",
    "high_95",
)
# These classes keep MathJax from typesetting a model's dollar signs.
WRAPPER = '<div class="mathjax_ignore tex2jax_ignore">{}</div>'


def cell_text(column: str, value: Any) -> str:
    value = plain(value)
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and column in SHARES:
        return f"{value:.0%}"
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"
    return str(value)


def trial_line(record: Json) -> str:
    place = f"{tokens_label(record['target_tokens']):>6} at {record['depth']:4.0%}"
    said = record["error"] or record["near_miss"] or record["answer"].strip()
    detail = f"  {record['key']} -> {said[:120]!r}" * (record["outcome"] != "pass")
    cached = "  (asked again)" * (record["cache"] == "cached")
    return f"{place}  {record['outcome']:7} {record['seconds']:7.1f} s{cached}{detail}"


def _show(html: str, text: str) -> None:
    from IPython.display import display

    bundle = {"text/html": WRAPPER.format(html), "text/plain": text}
    display(bundle, raw=True)  # type: ignore[no-untyped-call]


def _glue(name: str, value: object, **options: Any) -> None:
    import scrapbook

    scrapbook.glue(name, value, **options)


def table(name: str, title: str, rows: list[Json], folded: bool = False) -> None:
    import pandas as pd

    if not rows:
        return
    names = columns(rows)
    shown = [[cell_text(n, row.get(n)) for n in names] for row in rows[:MAX_ROWS]]
    frame = pd.DataFrame(shown, columns=names)
    heading = escape(title) + f" (the first {MAX_ROWS} of {len(rows):,})" * (len(rows) > MAX_ROWS)
    html = f"<summary><b>{heading}</b></summary>{frame.to_html(index=False, border=0)}"
    _show(f"<details{'' if folded else ' open'}>{html}</details>", f"{title}: {len(rows)} rows")
    _glue(name, [{key: plain(value) for key, value in row.items()} for row in rows], encoder="json")


def text(title: str, body: str, folded: bool = False) -> None:
    html = f"<summary><b>{escape(title)}</b></summary><pre>{escape(body)}</pre>"
    _show(f"<details{'' if folded else ' open'}>{html}</details>", f"{title}\n{body}")


def figure(name: str, title: str, png: bytes) -> None:
    from IPython.display import Image

    _show(f"<b>{escape(title)}</b>", title)
    _glue(name, Image(png), encoder="display")  # type: ignore[no-untyped-call]


def conclusion_lines(stored: Json) -> list[str]:
    warnings = [f"Warning: {line['text']}" for line in stored["warnings"]]
    return [line["text"] for line in stored["lines"]] + warnings


def conclusion(stored: Json) -> None:
    lines = conclusion_lines(stored)
    _show(f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>", "\n".join(lines))
    texts = {key: [line["text"] for line in stored[key]] for key in ("lines", "warnings")}
    _glue("conclusion", {"passed": stored["passed"], **texts}, encoder="json")


def link(path: Path, text: str) -> None:
    """A relative link, which JupyterLab resolves under whatever path prefix it is served at."""
    target = quote(os.path.relpath(path))
    _show(f'<a href="{escape(target)}">{escape(text)}</a>', f"{text}: {path}")
