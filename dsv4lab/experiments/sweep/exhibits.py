"""A sweep's figures and tables, with all its arms in each."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from dsv4lab import display
from dsv4lab.conclusion import tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments import needle
from dsv4lab.experiments.sweep import analysis
from dsv4lab.experiments.sweep.indexer import coverage_cells, coverage_table, indexer_health
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

PHASES = {"sweep": "sweep", "again": "baseline again", "confirm": "fresh restart"}


def joined(results: list[Series], rows_of: Callable[[Series], Iterable[Any]]) -> Frame:
    """The rows of every arm in one frame. An arm's name, where it has one, comes first."""
    return to_frame({"arm": s.name, **r} if s.name else r for s in results for r in rows_of(s))


def trials(results: list[Series]) -> Frame:
    """A row for each needle trial."""
    frame = joined(results, lambda s: sorted(s.trials, key=lambda t: s.values.index(t["value"])))
    return needle.listing(frame, *(["arm", "value"] if any(s.name for s in results) else ["value"]))


@display.drawing
def correctness_matrix(results: list[Series]) -> Figure | None:
    if not (results := [series for series in results if series.lengths]):
        return None
    widths = [len(series.lengths) for series in results]
    size = needle.matrix_size(max(len(series.values) for series in results), max(widths))
    figure, panels = display.panels(len(results), *size)
    if len(results) == 2 and (grid := panels[0].get_gridspec()):
        grid.set_width_ratios(widths)
    for axes, series in zip(panels, results, strict=True):
        labels = {v: f"{v}\n(default)" if v == series.own else v for v in series.values}
        needle.matrix(axes, labels, series.lengths, series.cells, no_server=series.failures)
        axes.set(ylabel=series.key)
        axes.set_title(series.title or axes.get_title(), fontsize=10)
    return figure


@display.drawing
def recall_by_coverage(results: list[Series]) -> Figure | None:
    if not (results := [series for series in results if coverage_cells(series)]):
        return None
    figure, panels = display.panels(len(results))
    for axes, series in zip(panels, results, strict=True):
        points, health = coverage_cells(series), indexer_health(series)
        lengths = sorted({point.length for point in points})
        for index, length in enumerate(lengths):
            own = [point for point in points if point.length == length]
            # A slight shift keeps the lengths apart where their coverage is the same.
            places = [point.coverage * 1.04 ** (index - (len(lengths) - 1) / 2) for point in own]
            bands = [(point.cell.rate, *point.cell.interval) for point in own]
            look = {"label": tokens_label(length), **display.line_style(index)}
            display.error_bars(axes, places, bands, elinewidth=0.6, linewidth=1, **look)
        if health.boundary:
            label = f"boundary at {tokens_label(health.length)}"
            axes.axvspan(*health.boundary, color=display.GREY, alpha=0.15, lw=0, label=label)
        halvings = max(math.ceil(-math.log2(min(point.coverage for point in points))), 1)
        powers = range(0, halvings + 1, 1 + halvings // 8)
        display.log_x(axes, [2.0**-p for p in powers], [f"1/{2**p}" if p else "1" for p in powers])
        axes.set(xlabel="coverage = min(1, 4 x index_topk / tokens)")
        axes.set(ylabel="recall, with 95% interval", ylim=(-0.05, 1.05))
        axes.set_title(f"{series.title}\nindexer: {health.verdict}".strip(), fontsize=10)
        axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure


@display.drawing
def timing_figure(results: list[Series]) -> Figure | None:
    if not (timed := [(series, length) for series in results for length in series.comparisons()]):
        return None
    figure, panels = display.panels(len(timed))
    for axes, (series, length) in zip(panels, timed, strict=True):
        rows = [row for row in analysis.timing_table(series) if row["target_tokens"] == length]
        for index, (phase, label) in enumerate(PHASES.items()):
            if own := [row for row in rows if row["phase"].startswith(phase)]:
                places = [series.values.index(row[series.key]) + 0.14 * index for row in own]
                bands = [(row["ttft_s"], row["low_95_s"], row["high_95_s"]) for row in own]
                look = {"ls": "none", "capsize": 3, "label": label, **display.line_style(index)}
                display.error_bars(axes, places, bands, **look)
        rates = {row[series.key]: row["prefill_tok_s"] for row in rows if row["phase"] == "sweep"}
        ticks = [f"{v}\n{rates[v]:,.0f}" if rates.get(v) else v for v in series.values]
        axes.set_xticks(range(len(ticks)), ticks, fontsize=9)
        bars = "with 95% interval" if any(row["runs"] > 1 for row in rows) else "one run each"
        label, title = series.key, f"{tokens_label(length)} tokens"
        if series.times_prefill:
            label += ", and effective prefill in tok/s"
        else:
            title = f"a short request behind {title}"
        axes.set(xlabel=label, xlim=(-0.5, len(ticks) - 0.4))
        axes.set(ylabel=f"cold TTFT in s, {bars}", ylim=(0, axes.get_ylim()[1] * 1.1))
        axes.set_title(f"{series.title}\n{title}".strip(), fontsize=10)
        axes.legend(fontsize=8, loc="lower right")
    return figure


def show(lab: Lab, results: list[Series]) -> None:
    """Show correctness, coverage, speed and what to use, and keep them for the report."""
    lab.figure("matrix", "Correctness matrix", correctness_matrix(results))
    lab.trials("trials", "Every trial", trials(results), by="value")
    lab.figure("coverage", "Recall against coverage", recall_by_coverage(results))
    lab.table("cells", "Recall by coverage", joined(results, coverage_table))
    lab.figure("timing", "Time to first token", timing_figure(results))
    lab.table("timings", "Cold timings", joined(results, analysis.timing_table))
    lab.table("recommendation", "What to use", joined(results, analysis.recommend))
