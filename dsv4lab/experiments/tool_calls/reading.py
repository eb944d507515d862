"""Stored calls as others see them: the tables, the figure, and the verdicts for `compare`."""

from collections.abc import Iterator
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.client import background
from dsv4lab.conclusion import tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments import Verdict, needle, stats
from dsv4lab.experiments.tool_calls.concluding import counted, other_outcomes
from dsv4lab.experiments.tool_calls.conditions import CONDITIONS
from dsv4lab.experiments.tool_calls.records import ToolCall
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab

PLACE = ("suite", *CONDITIONS)
RATE_COLUMNS = (*PLACE, "asked", "pass", "judged", "low_95", "high_95", "other")
CALL_COLUMNS = (*PLACE, "case", "outcome", "detail", "calls", "prompt_tokens", "seconds")
COMPARED_AS = {
    "streamed": "tool calls, when streamed",
    "padding_tokens": "tool calls, on a long prompt",
    "load_streams": "tool calls, under load",
}


def show(lab: Lab, calls: Rows) -> None:
    """Show the rates and every call, and keep them for the report."""
    records: list[ToolCall] = to_rows(calls)
    rows = _rate_rows(records)
    lab.figure("rates", "Right calls", rates_figure(rows))
    lab.table("manners", "Calls by condition", to_frame(rows, *RATE_COLUMNS))
    lab.table("calls", "Every call", to_frame(records, *CALL_COLUMNS), folded=True)


def rates(calls: Rows) -> Frame:
    """The share of right calls, for each suite and condition."""
    return to_frame(_rate_rows(to_rows(calls)), *RATE_COLUMNS)


def _rate_rows(calls: list[ToolCall]) -> list[Json]:
    return [
        {
            **dict(zip(PLACE, place, strict=True)),
            **cell.row(),
            "judged": cell.judged,
            "other": other_outcomes(cell.trials),
        }
        for place, cell in stats.cells(counted(calls), *PLACE).items()
    ]


@display.drawing
def rates_figure(rates: Rows) -> Figure | None:
    """Draw the share of right calls with its interval, for each row of `rates`."""
    rows = [row for row in to_rows(rates) if row["judged"]]
    if not rows:
        return None
    figure, (axes,) = display.panels(1, 6.5, 0.3 * len(rows) + 1.0)
    for y, row in enumerate(rows):
        rate = row["pass"] / row["judged"]
        bar = [[abs(row["low_95"] - rate)], [abs(row["high_95"] - rate)]]
        axes.errorbar(rate, y, xerr=bar, capsize=3, **display.line_style(0))
    axes.set_yticks(range(len(rows)), [_label(row) for row in rows], fontsize=9)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("right calls, with 95% interval")
    axes.xaxis.set_major_formatter("{x:.0%}")
    return figure


def _label(row: Json) -> str:
    parts = [row["suite"]]
    if row["streamed"]:
        parts.append("streamed")
    if row["padding_tokens"]:
        parts.append(f"after {tokens_label(row['padding_tokens'])}")
    if row["load_streams"]:
        parts.append("under load")
    num_asked = row.get("asked") or row["judged"]  # an old table lacks it
    return f"{', '.join(parts)}: {row['pass']}/{num_asked}"


def verdicts(records: list[Any]) -> Iterator[Verdict]:
    """Whether each call was right. It counts once for its suite, and once for each condition."""
    yield from needle.verdicts(records)  # those with and without speculation
    calls: list[ToolCall] = [record for record in records if record["kind"] == "tool_call"]
    for call in calls:
        cell = (call["case"], str(call.get("settings")), *map(call.get, CONDITIONS))
        is_right = stats.is_right(call) if background.held(call) else None
        yield Verdict(f"tool calls, {call['suite']}", None, cell, is_right)
        parts = [COMPARED_AS[name] for name in CONDITIONS if call.get(name)]
        for part in parts or ["tool calls, plain"]:
            yield Verdict(None, part, (call["suite"], *cell), is_right)
