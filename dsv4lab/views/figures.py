"""Figures of needles and sweeps. Each is None when there is nothing to draw."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from dsv4lab.conclusion import tokens_label
from dsv4lab.files import Json
from dsv4lab.studies import advice, indexer, recall
from dsv4lab.studies.recall import Cell
from dsv4lab.studies.series import Series
from dsv4lab.views import style

# One miss makes a setting unsafe, so every rate short of 100% is a shade of orange.
RATES = LinearSegmentedColormap.from_list(
    "rates", [(0, "#f0a04b"), (0.99, "#fdeedc"), (0.995, "#9ecae1"), (1, "#9ecae1")]
)


def _shade(cell: Cell) -> float:
    return math.nan if cell.rate is None else cell.rate * (0.98 if cell.missed else 1)


def _matrix(
    axes: Axes,
    rows: dict[Any, str],
    lengths: Sequence[int],
    cell_at: Callable[[Any, int], Cell],
    blank: Callable[[Any], str] = lambda row: "not tested",
) -> None:
    """A cell with no verdict stays white, so that it never looks like a failure."""
    cells = [[cell_at(row, length) for length in lengths] for row in rows]
    rates = [[_shade(cell) for cell in line] for line in cells]
    ticks = {"xticklabels": [tokens_label(n) for n in lengths], "yticklabels": list(rows.values())}
    sns.heatmap(
        rates,
        vmin=0,
        vmax=1,
        cmap=RATES,
        cbar=False,
        linewidths=1,
        linecolor="#dddddd",
        ax=axes,
        **ticks,
    )
    axes.grid(False)
    axes.tick_params(rotation=0)
    axes.set_xlabel("prompt tokens")
    for y, (row, line) in enumerate(zip(rows, cells, strict=True)):
        for x, cell in enumerate(line):
            text = cell.label or blank(row)
            if cell.judged:
                low, high = cell.interval
                text = f"{'✗' if cell.missed else '✓'} {text}\n{low:.0%}–{high:.0%}"
            colour = "black" if cell.trials else style.GREY
            axes.text(
                x + 0.5,
                y + 0.5,
                text,
                ha="center",
                va="center",
                fontsize=8.5,
                color=colour,
                family="DejaVu Sans",
            )


def _matrix_size(rows: int, columns: int) -> tuple[float, float]:
    return max(1.0 * columns + 1.2, 4.2), 0.55 * rows + 1.2


@style.drawing
def needle_heatmap(trials: list[Json]) -> Figure | None:
    cells = recall.cells(trials, "depth", "target_tokens")
    if not cells:
        return None
    depths, lengths = (sorted({place[index] for place in cells}) for index in (0, 1))
    figure, (axes,) = style.panels(1, *_matrix_size(len(depths), len(lengths)))
    labels = {depth: f"{depth:.0%}" for depth in depths}
    _matrix(axes, labels, lengths, lambda depth, length: cells.get((depth, length), Cell([])))
    axes.set(ylabel="depth of the needle")
    axes.set_title("Keys found, with 95% intervals", fontsize=10)
    return figure


@style.drawing
def correctness_matrix(results: list[Series]) -> Figure | None:
    results = [series for series in results if series.lengths]
    if not results:
        return None
    size = _matrix_size(max(len(s.values) for s in results), max(len(s.lengths) for s in results))
    figure, panels = style.panels(len(results), *size)
    if len(results) == 2 and (grid := panels[0].get_gridspec()):
        grid.set_width_ratios([len(series.lengths) for series in results])
    for axes, series in zip(panels, results, strict=True):
        labels = {value: value + "\n(default)" * (value == series.own) for value in series.values}
        blanks = dict.fromkeys(labels, "not tested") | dict.fromkeys(series.failures, "no server")
        _matrix(axes, labels, series.lengths, series.cell, blanks.__getitem__)
        axes.set(ylabel=series.key)
        axes.set_title(series.name or "Keys found, with 95% intervals", fontsize=10)
    return figure


@style.drawing
def recall_by_coverage(results: list[Series]) -> Figure | None:
    results = [series for series in results if indexer.points(series)]
    if not results:
        return None
    figure, panels = style.panels(len(results))
    for axes, series in zip(panels, results, strict=True):
        points, health = indexer.points(series), indexer.health(series)
        lengths = sorted({point.length for point in points})
        for index, length in enumerate(lengths):
            own = [point for point in points if point.length == length]
            rates = [point.cell.rate or 0.0 for point in own]
            bars = [
                [abs(p.cell.interval[end] - r) for p, r in zip(own, rates, strict=True)]
                for end in (0, 1)
            ]
            # A slight shift keeps the lengths apart where their coverage is the same.
            shift = 1.04 ** (index - (len(lengths) - 1) / 2)
            xs = [point.coverage * shift for point in own]
            axes.errorbar(
                xs,
                rates,
                bars,
                label=tokens_label(length),
                elinewidth=0.6,
                linewidth=1,
                **style.line_style(index),
            )
        if health.boundary:
            axes.axvspan(
                *health.boundary, color=style.GREY, alpha=0.15, linewidth=0, label="boundary"
            )
        halvings = max(math.ceil(-math.log2(min(point.coverage for point in points))), 1)
        powers = range(0, halvings + 1, 1 + halvings // 8)
        style.log_x(axes, [2.0**-p for p in powers], [f"1/{2**p}" if p else "1" for p in powers])
        axes.set(
            xlabel="coverage = min(1, 4 x index_topk / tokens)",
            ylabel="recall, with 95% interval",
            ylim=(-0.05, 1.05),
        )
        title = f"{series.name} (verdict: {health.verdict})" if series.name else health.verdict
        axes.set_title(title, fontsize=10)
        axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure


@style.drawing
def sweep_timing(results: list[Series]) -> Figure | None:
    raced = [(series, length) for series in results for length in series.races()]
    if not raced:
        return None
    figure, panels = style.panels(len(raced))
    phases = {"sweep": "sweep", "again": "baseline again", "confirm": "fresh restart"}
    for axes, (series, length) in zip(panels, raced, strict=True):
        rows = [row for row in advice.timing_table(series) if row["target_tokens"] == length]
        for index, (phase, label) in enumerate(phases.items()):
            own = [row for row in rows if row["phase"].startswith(phase)]
            xs = [series.values.index(row[series.key]) + 0.14 * index for row in own]
            ys = [row["ttft_s"] for row in own]
            bars = [
                [abs((r[end] or r["ttft_s"]) - r["ttft_s"]) for r in own]
                for end in ("low_95_s", "high_95_s")
            ]
            if own:
                axes.errorbar(
                    xs,
                    ys,
                    bars,
                    linestyle="none",
                    capsize=3,
                    label=label,
                    **style.line_style(index),
                )
        rates = {
            row[series.key]: f"\n{row['prefill_tok_s']:,.0f}"
            for row in rows
            if row["phase"] == "sweep" and row["prefill_tok_s"]
        }
        axes.set_xticks(
            range(len(series.values)), [v + rates.get(v, "") for v in series.values], fontsize=9
        )
        axes.set(
            xlabel=series.key + ", and effective prefill in tok/s" * series.times_prefill,
            xlim=(-0.5, len(series.values) - 0.4),
        )
        repeated = any(row["runs"] > 1 for row in rows)
        axes.set(ylabel="cold TTFT in s, " + ("with 95% interval" if repeated else "one run each"))
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        behind = "" if series.times_prefill else "a short request behind "
        axes.set_title(
            f"{series.name}: {behind}{tokens_label(length)} tokens".lstrip(": "), fontsize=10
        )
        axes.legend(fontsize=8, loc="lower right")
    return figure
