"""Stored trials as others see them: the heatmap, the tables, and the verdicts for `compare`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, lengths_label, percent, say, tokens_label
from dsv4lab.display import Axes, Figure
from dsv4lab.experiments import Verdict, stats
from dsv4lab.experiments.needle.concluding import cached_pairs
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.stats import Cell, Cells
from dsv4lab.frames import Frame, Rows, columns, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.runs.records import Record

TRIAL_COLUMNS = (
    *("target_tokens", "prompt_tokens", "depth", "repeat", "outcome", "key", "near_miss"),
    *("answer", "seconds", "cached_tokens", "attempt", "error", "flaw"),
)
# One miss makes a setting unsafe, so every rate short of 100% is a shade of orange.
SHADES = [(0, "#f0a04b"), (0.99, "#fdeedc"), (0.995, "#9ecae1"), (1, "#9ecae1")]


def show(lab: Lab, trials: Rows) -> None:
    """Show the heatmap and the tables, and keep them for the report."""
    records: list[NeedleRecord] = to_rows(trials)
    listed = [{name: trial.get(name) for name in TRIAL_COLUMNS} for trial in stats.cold(records)]
    lab.figure("heatmap", "Needles by length and depth", heatmap(records))
    lab.table("rates", "Pass rates", _as_shown(lab, pass_rates(records, "target_tokens")))
    lab.trials("trials", "Every trial", _as_shown(lab, listed), by="depth")
    lab.table("cached", "Cold against cached", _as_shown(lab, cached_pairs(records)))


def _as_shown(lab: Lab, rows: Sequence[Mapping[str, Any]]) -> Rows:
    """A notebook shows a table as a DataFrame. A command shows none, and so needs no pandas."""
    return to_frame(rows) if lab.results.shown else rows


def pass_rates(trials: list[NeedleRecord], *by: str) -> list[Json]:
    """A row for each group of trials: the count of each outcome, the pass rate and its interval."""
    rows = []
    for values, cell in stats.cells(trials, *by).items():
        rows.append({**dict(zip(by, values, strict=True)), **cell.row()})
    names = columns(rows)
    return [{name: row.get(name) for name in names} for row in rows]


def listing(trials: Rows, *first: str) -> Frame:
    """A row for each trial, with the usual columns after those named."""
    return to_frame(to_rows(trials), *first, *TRIAL_COLUMNS)


# The heatmap


@display.drawing
def heatmap(trials: Rows) -> Figure | None:
    """Draw the pass rates by depth and length."""
    cells = stats.cells(trials, "depth", "target_tokens")
    if not cells:
        return None
    depths = sorted({depth for depth, _ in cells})
    lengths = sorted({tokens for _, tokens in cells})
    figure, (axes,) = display.panels(1, *matrix_size(len(depths), len(lengths)))
    matrix(axes, {depth: f"{depth:.0%}" for depth in depths}, lengths, cells)
    axes.set(ylabel="depth of the needle")
    return figure


def matrix_size(num_rows: int, num_columns: int) -> tuple[float, float]:
    """The width and height of a matrix, in inches."""
    return max(1.0 * num_columns + 1.2, 4.2), 0.55 * num_rows + 1.2


def matrix(
    axes: Axes,
    rows: dict[Any, str],
    lengths: list[int],
    cells: Cells,
    no_server: Iterable[Any] = (),
) -> None:
    """Draw the pass rate of each `cells[row, length]`. `rows` gives each row its label."""
    from matplotlib.colors import LinearSegmentedColormap

    shades = []
    for y, row in enumerate(rows):
        cells_of_row = [cells.get((row, length), Cell([])) for length in lengths]
        shades.append([_shade(cell) for cell in cells_of_row])
        for x, cell in enumerate(cells_of_row):
            axes.text(
                x + 0.5,
                y + 0.5,
                _cell_text(cell) or ("no server" if row in no_server else "not tested"),
                ha="center",
                va="center",
                size=8.5,
                color="black" if cell.trials else display.GREY,
                family="DejaVu Sans",
            )
    colours = LinearSegmentedColormap.from_list("rates", SHADES)
    axes.pcolormesh(shades, vmin=0, vmax=1, cmap=colours, linewidths=1, edgecolor="#dddddd")

    axes.set_xlim(0, len(lengths))
    axes.set_ylim(len(rows), 0)  # the first row is at the top
    axes.set_xticks([x + 0.5 for x in range(len(lengths))], [tokens_label(n) for n in lengths])
    axes.set_yticks([y + 0.5 for y in range(len(rows))], list(rows.values()), va="center")
    axes.spines[:].set_visible(False)
    axes.grid(False)
    axes.set_xlabel("prompt tokens")
    axes.set_title("Keys found, with 95% intervals", fontsize=10)


def _shade(cell: Cell) -> float:
    """A cell's place in SHADES. One with no verdict stays white, and only a clean one is blue."""
    if cell.rate is None:
        return math.nan
    return cell.rate if cell.clean() else 0.98 * cell.rate


def _cell_text(cell: Cell) -> str:
    if cell.rate is None:
        return cell.label
    if cell.missed:
        mark = "✗"
    elif cell.clean():
        mark = "✓"
    else:
        mark = "?"
    low, high = map(percent, cell.interval)
    return f"{mark} {cell.label}\n{low}–{high}"


# For the report and for `compare`


def workload(records: list[Any]) -> Sentence | None:
    """What a stage asked, in a few words."""
    trials = stats.cold([record for record in records if record["kind"] == "needle"])
    if not trials:
        return None
    lengths = lengths_label(sorted({trial["target_tokens"] for trial in trials}))
    return say("prompts of {lengths} tokens, {count} in all", lengths=lengths, count=len(trials))


def place_of(record: Record) -> str:
    """Where a request was asked: its stage, and in a sweep its arm and its value."""
    parts = [record.get(name) for name in ("stage", "arm", "value")]
    return " ".join(str(part) for part in parts if part)


def verdicts(records: list[Any]) -> Iterator[Verdict]:
    """Whether each trial passed, and which trials of another run it may be compared with."""
    trials: list[NeedleRecord] = [record for record in records if record["kind"] == "needle"]
    for trial in trials:
        total = f"{trial['stage']}, all"
        part = f"{place_of(trial)} at {tokens_label(trial['target_tokens'])}"
        if trial.get("cache") not in (None, "cold"):
            total = f"{trial['stage']}, {trial['cache']}"
            part += f", {trial['cache']}"
        # In a sweep, `part` already names what was varied.
        settings = None if "value" in trial else str(trial.get("settings"))
        condition = [trial.get(name) for name in ("depth", "task", "language", "wording")]
        yield Verdict(total, part, (part, settings, *condition), stats.is_right(trial))
