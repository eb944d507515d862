"""A sweep's figures and tables, with all its arms in each."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.sweep import analysis
from dsv4lab.experiments.sweep.indexer import coverage_cells, coverage_table, indexer_health
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PHASE_LABELS = {stats.SWEEP: "sweep", stats.AGAIN: "baseline again"}
CONFIRMING = "fresh restart"  # the label of every other phase


def show(lab: Lab, results: list[Series]) -> None:
    """Show correctness, coverage, speed and what to use, and keep them for the report."""
    lab.figure("matrix", "Correctness matrix", correctness_matrix(results))
    lab.trials("trials", "Every trial", trials(results), by="value")
    lab.figure("coverage", "Recall against coverage", recall_by_coverage(results))
    lab.table("cells", "Recall by coverage", _of_every_arm(results, coverage_table))
    lab.figure("timing", "Time to first token", timing_figure(results))
    lab.table("timings", "Cold timings", _of_every_arm(results, analysis.timing_table))
    lab.table("recommendation", "What to use", _of_every_arm(results, analysis.recommend))


def _of_every_arm(results: list[Series], rows_of: Callable[[Series], Iterable[Any]]) -> Frame:
    """The rows of every arm in one frame. An arm's name, where it has one, comes first."""
    rows = []
    for series in results:
        arm = {"arm": series.name} if series.name else {}
        rows += [{**arm, **row} for row in rows_of(series)]
    return to_frame(rows)


def trials(results: list[Series]) -> Frame:
    """A row for each needle trial."""

    def by_value(series: Series) -> list[Any]:
        return sorted(series.trials, key=lambda trial: series.values.index(trial["value"]))

    has_arms = any(series.name for series in results)
    columns = ["arm", "value"] if has_arms else ["value"]
    return needle.listing(_of_every_arm(results, by_value), *columns)


@display.drawing
def correctness_matrix(results: list[Series]) -> Figure | None:
    """Draw the score of each value at each length."""
    results = [series for series in results if series.lengths]
    if not results:
        return None
    widths = [len(series.lengths) for series in results]
    size = needle.matrix_size(max(len(series.values) for series in results), max(widths))
    figure, panels = display.panels(len(results), *size)
    grid = panels[0].get_gridspec()
    if grid and len(results) == 2:
        grid.set_width_ratios(widths)
    for axes, series in zip(panels, results, strict=True):
        labels = {value: value for value in series.values}
        if series.default in labels:
            labels[series.default] += "\n(default)"
        needle.matrix(axes, labels, series.lengths, series.cells, no_server=series.failures)
        axes.set(ylabel=series.key)
        axes.set_title(series.title or axes.get_title(), fontsize=10)
    return figure


@display.drawing
def recall_by_coverage(results: list[Series]) -> Figure | None:
    """Draw recall against coverage, with a line for each length."""
    results = [series for series in results if coverage_cells(series)]
    if not results:
        return None
    figure, panels = display.panels(len(results))
    for axes, series in zip(panels, results, strict=True):
        _draw_recall(axes, series)
    return figure


def _draw_recall(axes: "Axes", series: Series) -> None:
    cells = coverage_cells(series)
    lengths = sorted({each.length for each in cells})
    for index, length in enumerate(lengths):
        line = [each for each in cells if each.length == length]
        # A slight shift keeps the lengths apart where their coverage is the same.
        shift = 1.04 ** (index - (len(lengths) - 1) / 2)
        places = [each.coverage * shift for each in line]
        bands = [(each.cell.rate, *each.cell.interval) for each in line]
        look = {"label": tokens_label(length), **display.line_style(index)}
        display.error_bars(axes, places, bands, elinewidth=0.6, linewidth=1, **look)
    health = indexer_health(series)
    if health.boundary:
        label = f"boundary at {tokens_label(health.length)}"
        axes.axvspan(*health.boundary, color=display.GREY, alpha=0.15, lw=0, label=label)

    lowest = min(each.coverage for each in cells)
    halvings = max(math.ceil(-math.log2(lowest)), 1)
    divisors = [2**power for power in range(0, halvings + 1, 1 + halvings // 8)]
    ticks = ["1" if divisor == 1 else f"1/{divisor}" for divisor in divisors]
    display.log_x(axes, [1 / divisor for divisor in divisors], ticks)
    axes.set(xlabel="coverage = min(1, 4 x index_topk / tokens)")
    axes.set(ylabel="recall, with 95% interval", ylim=(-0.05, 1.05))
    axes.set_title(f"{series.title}\nindexer: {health.verdict}".strip(), fontsize=10)
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


@display.drawing
def timing_figure(results: list[Series]) -> Figure | None:
    """Draw each value's time to the first token, with a panel for each arm and length."""
    timed = [(series, length) for series in results for length in series.comparisons()]
    if not timed:
        return None
    figure, panels = display.panels(len(timed))
    for axes, (series, length) in zip(panels, timed, strict=True):
        rows = [row for row in analysis.timing_table(series) if row["target_tokens"] == length]
        _draw_timings(axes, series, rows)
        _label_timings(axes, series, length, rows)
    return figure


def _draw_timings(axes: "Axes", series: Series, rows: list[Json]) -> None:
    for index, label in enumerate([*PHASE_LABELS.values(), CONFIRMING]):
        group = [row for row in rows if PHASE_LABELS.get(row["phase"], CONFIRMING) == label]
        if not group:
            continue
        places = [series.values.index(row[series.key]) + 0.14 * index for row in group]
        bands = [(row["ttft_s"], row["low_95_s"], row["high_95_s"]) for row in group]
        look = {"ls": "none", "capsize": 3, "label": label, **display.line_style(index)}
        display.error_bars(axes, places, bands, **look)


def _label_timings(axes: "Axes", series: Series, length: int, rows: list[Json]) -> None:
    rates = {row[series.key]: row["prefill_tok_s"] for row in rows if row["phase"] == stats.SWEEP}
    ticks = [
        f"{value}\n{rates[value]:,.0f}" if rates.get(value) else value for value in series.values
    ]
    axes.set_xticks(range(len(ticks)), ticks, fontsize=9)
    bars = "with 95% interval" if any(row["runs"] > 1 for row in rows) else "one run each"
    label = series.key
    title = f"{tokens_label(length)} tokens"
    if series.times_prefill:
        label += ", and effective prefill in tok/s"
    else:
        title = f"a short request behind {title}"
    axes.set(xlabel=label, xlim=(-0.5, len(ticks) - 0.4))
    axes.set(ylabel=f"cold TTFT in s, {bars}", ylim=(0, axes.get_ylim()[1] * 1.1))
    axes.set_title(f"{series.title}\n{title}".strip(), fontsize=10)
    axes.legend(fontsize=8, loc="lower right")
