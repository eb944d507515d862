"""How results look: cells as text, the figures' style, and outputs in a notebook.

Each output is also glued with scrapbook. The plotting libraries load only when something is drawn.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec
from urllib.parse import quote

from dsv4lab.base.files import Json
from dsv4lab.conclusion import percent
from dsv4lab.frames import Rows, columns, to_frame, to_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
    from matplotlib.figure import Figure as Figure
else:
    Axes = Figure = object

P = ParamSpec("P")
MAX_ROWS = 200
SENTENCE = {"text", "template", "values"}
SHARES = (
    *("depth", "share", "draft_acceptance", "prefix_hit_rate", "peak_kv_use"),
    *("pass_rate", "low_95", "high_95", "bad_share", "doubtful_share", "good_share"),
)
# These classes keep MathJax from typesetting a model's dollar signs.
WRAPPER = '<div class="mathjax_ignore tex2jax_ignore">{}</div>'
# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#666666")
BLUE = COLOURS[0]
RED = COLOURS[4]
GREY = COLOURS[5]
MARKERS = "os^DvP"
# seaborn's "whitegrid", written out, since seaborn takes a second to import
STYLE: Any = {
    **dict.fromkeys(("figure.facecolor", "axes.facecolor", "patch.edgecolor"), "white"),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), ".15"),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), ".8"),
    **dict.fromkeys(("axes.grid", "axes.axisbelow", "patch.force_edgecolor"), True),
    **dict.fromkeys(("xtick.bottom", "xtick.top", "ytick.left", "ytick.right"), False),
    **{f"axes.spines.{side}": True for side in ("left", "right", "top", "bottom")},
    "font.family": ["sans-serif"],
    "font.sans-serif": ["Arial", "DejaVu Sans", "Liberation Sans", "sans-serif"],
    "grid.linestyle": "-",
    "lines.solid_capstyle": "round",
    "text.parse_math": False,
}


def plain(value: Any) -> Any:
    """A stored cell's value. A sentence is stored with its template."""
    return value["text"] if isinstance(value, dict) and value.keys() == SENTENCE else value


def cell_text(column: str, value: Any) -> str:
    value = plain(value)
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and column in SHARES:
        return percent(value, int(0 < value < 0.01))
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"
    return str(value)


def drawing(draw: Callable[P, Figure | None]) -> Callable[P, Figure | None]:
    """Draw in the workbench's style, and leave the user's own settings as they were."""

    @functools.wraps(draw)
    def styled(*args: P.args, **kwargs: P.kwargs) -> Figure | None:
        import matplotlib as mpl

        with mpl.rc_context(STYLE):
            return draw(*args, **kwargs)

    return styled


def panels(
    count: int, width: float = 5.0, height: float = 3.4, across: int = 2
) -> tuple[Figure, list[Axes]]:
    from matplotlib.figure import Figure

    across = min(count, across)
    down = -(-count // across)
    figure = Figure(figsize=(width * across, height * down), layout="constrained")
    grid = figure.add_gridspec(down, across)
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def log_x(axes: Axes, ticks: Sequence[float], labels: Sequence[str]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, labels)
    axes.minorticks_off()


def error_bars(axes: Axes, places: Sequence[float], bands: Sequence[Any], **look: Any) -> None:
    """Points with bars. Each band is a middle, a low and a high; None stands for no bar."""
    spans = [[abs(b[end] - b[0]) if b[end] is not None else 0 for b in bands] for end in (1, 2)]
    axes.errorbar(places, [band[0] for band in bands], spans, **look)


def shell() -> Any:
    """The IPython shell that we run in, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def show(output: Any, **options: Any) -> None:
    from IPython.display import display

    display(output, **options)


def _html(html: str, text: str) -> None:
    if shell():
        show({"text/html": WRAPPER.format(html), "text/plain": text}, raw=True)
    else:
        print(text)


def details(title: str, html: str, folded: bool) -> str:
    """A block of HTML that can be folded under its title."""
    summary = f"<summary><b>{escape(title)}</b></summary>"
    return WRAPPER.format(f"<details{'' if folded else ' open'}>{summary}{html}</details>")


def table_html(rows: list[Json]) -> str:
    names = columns(rows)
    shown = to_frame({n: cell_text(n, row.get(n)) for n in names} for row in rows[:MAX_ROWS])
    rest = f"<p>The first {MAX_ROWS} of {len(rows):,} rows.</p>" if len(rows) > MAX_ROWS else ""
    return shown.to_html(index=False, border=0) + rest


def _glue(name: str, value: object, encoder: str) -> None:
    if shell():
        import scrapbook

        scrapbook.glue(name, value, encoder=encoder)


def table(name: str, title: str, data: Rows, folded: bool = False) -> None:
    """Show a table. A DataFrame is glued as one, and a list of dicts as JSON."""
    if not (rows := [{k: plain(v) for k, v in row.items()} for row in to_rows(data)]):
        return
    _html(details(title, table_html(rows), folded), f"{title}: {len(rows)} rows")
    if isinstance(data, list):
        _glue(name, rows, "json")
    else:  # scrapbook stores a frame as Parquet, which takes one simple type a column
        frame = to_frame(rows)
        for column in frame.columns[frame.dtypes == "object"]:
            if not {type(row[column]) for row in rows} <= {bool, type(None)}:
                frame[column] = frame[column].astype("string")
        _glue(name, frame, "pandas")


def text(title: str, body: str, folded: bool = False) -> None:
    _html(details(title, f"<pre>{escape(body)}</pre>", folded), f"{title}\n{body}")


def figure(name: str, title: str, png: bytes) -> None:
    from IPython.display import Image

    _html(f"<b>{escape(title)}</b>", title)
    _glue(name, Image(png), "display")


def conclusion_lines(stored: Json) -> list[str]:
    warnings = [f"Warning: {line['text']}" for line in stored["warnings"]]
    return [line["text"] for line in stored["lines"]] + warnings


def conclusion(stored: Json) -> None:
    lines = conclusion_lines(stored)
    _html(f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>", "\n".join(lines))
    texts = {key: [line["text"] for line in stored[key]] for key in ("lines", "warnings")}
    _glue("conclusion", {"passed": stored["passed"], "verdict": stored["verdict"], **texts}, "json")


def link(path: Path, text: str) -> None:
    """Show a relative link, which JupyterLab resolves under any path prefix."""
    target = quote(os.path.relpath(path))
    _html(f'<a href="{escape(target)}">{escape(text)}</a>', f"{text}: {path}")
