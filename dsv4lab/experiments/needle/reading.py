"""What stored trials show: the tables, heatmap and verdicts for `compare`."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, lengths_label, percent, say, tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments import Verdict, stats
from dsv4lab.experiments.needle.concluding import cached_pairs
from dsv4lab.experiments.stats import Cell, Cells
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab

TRIAL_COLUMNS = (
    *("target_tokens", "prompt_tokens", "depth", "repeat", "outcome", "key", "near_miss"),
    *("answer", "seconds", "cached_tokens", "attempt", "error", "flaw"),
)
# One miss makes a setting unsafe, so every rate short of 100% is a shade of orange.
SHADES = [(0, "#f0a04b"), (0.99, "#fdeedc"), (0.995, "#9ecae1"), (1, "#9ecae1")]


def listing(trials: Rows, *first: str) -> Frame:
    """A row for each trial, with the usual columns after those named."""
    return to_frame(to_rows(trials), *first, *TRIAL_COLUMNS)


def matrix(
    axes: Any, rows: dict[Any, str], lengths: list[int], cells: Cells, no_server: Iterable[Any] = ()
) -> None:
    """Draw pass rates by row and length. A cell with no verdict stays white."""
    import seaborn as sns
    from matplotlib.colors import LinearSegmentedColormap

    shades = [[math.nan] * len(lengths) for _ in rows]
    for (y, row), (x, length) in itertools.product(enumerate(rows), enumerate(lengths)):
        cell = cells.get((row, length), Cell([]))
        text = cell.label or ("no server" if row in no_server else "not tested")
        if cell.rate is not None:
            shades[y][x] = cell.rate * (1 if cell.clean() else 0.98)
            low, high = map(percent, cell.interval)
            text = f"{'✗' if cell.missed else '✓' if cell.clean() else '?'} {text}\n{low}–{high}"
        font: Json = {"color": "black" if cell.trials else display.GREY, "family": "DejaVu Sans"}
        axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", size=8.5, **font)
    ticks = {"xticklabels": [tokens_label(n) for n in lengths], "yticklabels": list(rows.values())}
    colours = {"cmap": LinearSegmentedColormap.from_list("rates", SHADES), "linecolor": "#dddddd"}
    sns.heatmap(shades, vmin=0, vmax=1, cbar=False, linewidths=1, ax=axes, **colours, **ticks)
    axes.grid(False)
    axes.tick_params(rotation=0)
    axes.set_xlabel("prompt tokens")
    axes.set_title("Keys found, with 95% intervals", fontsize=10)


def matrix_size(rows: int, columns: int) -> tuple[float, float]:
    return max(1.0 * columns + 1.2, 4.2), 0.55 * rows + 1.2


@display.drawing
def heatmap(trials: Rows) -> Figure | None:
    """Draw the pass rates by depth and length."""
    if not (cells := stats.cells(trials, "depth", "target_tokens")):
        return None
    depths, lengths = (sorted({place[index] for place in cells}) for index in (0, 1))
    figure, (axes,) = display.panels(1, *matrix_size(len(depths), len(lengths)))
    matrix(axes, {depth: f"{depth:.0%}" for depth in depths}, lengths, cells)
    axes.set(ylabel="depth of the needle")
    return figure


def show(lab: Lab, trials: Rows) -> None:
    """Show the heatmap and the tables, and keep them for the report."""
    lab.figure("heatmap", "Needles by length and depth", heatmap(trials))
    lab.table("rates", "Pass rates", stats.rates(trials, by="target_tokens"))
    lab.trials("trials", "Every trial", listing(stats.cold(trials)), by="depth")
    lab.table("cached", "Cold against cached", to_frame(cached_pairs(trials)))


def workload(records: list[Any]) -> Sentence | None:
    if not (trials := stats.cold([r for r in records if r["kind"] == "needle"])):
        return None
    lengths = lengths_label(sorted({trial["target_tokens"] for trial in trials}))
    return say("prompts of {lengths} tokens, {count} in all", lengths=lengths, count=len(trials))


def place_of(record: Any) -> str:
    """The stage, and in a sweep the arm and the value."""
    return " ".join(record[name] for name in ("stage", "arm", "value") if record.get(name))


def verdicts(records: list[Any]) -> Iterator[Verdict]:
    for r in (r for r in records if r["kind"] == "needle"):
        state = "all" if r.get("cache") in (None, "cold") else r["cache"]
        part = f"{place_of(r)} at {tokens_label(r['target_tokens'])}"
        part += "" if state == "all" else f", {state}"
        varied = None if "value" in r else str(r.get("settings"))
        cell = (part, varied, *map(r.get, ("depth", "task", "language", "wording")))
        yield Verdict(f"{r['stage']}, {state}", part, cell, stats.is_right(r))
