"""The look that all figures share. Colour is never the only cue."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import matplotlib as mpl
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

P = ParamSpec("P")
# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, GREY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#666666",
)
COLOURS = (BLUE, ORANGE, GREEN, PURPLE, RED, GREY)
MARKERS = "os^DvP"


def drawing(draw: Callable[P, Figure | None]) -> Callable[P, Figure | None]:
    """Draw in the workbench's style, and leave the user's own settings as they were."""

    @functools.wraps(draw)
    def styled(*args: P.args, **kwargs: P.kwargs) -> Figure | None:
        with sns.axes_style("whitegrid"), mpl.rc_context({"text.parse_math": False}):
            return draw(*args, **kwargs)

    return styled


def panels(
    count: int, width: float = 5.0, height: float = 3.4, across: int = 2
) -> tuple[Figure, list[Axes]]:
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


def saved(figure: Figure | None, kind: str = "png") -> bytes:
    buffer = io.BytesIO()
    if figure is not None:
        figure.savefig(buffer, format=kind, dpi=130, bbox_inches="tight", facecolor="white")
    return buffer.getvalue()
