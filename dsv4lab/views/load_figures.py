"""Figures of load and tool calls. Each is None when there is nothing to draw."""

from __future__ import annotations

from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dsv4lab.conclusion import tokens_label
from dsv4lab.files import Json
from dsv4lab.studies import load
from dsv4lab.studies.timing import Block
from dsv4lab.views import style


def _band(levels: list[Json], name: str) -> tuple[float, float, float] | None:
    """The middle, low and high of one level: over its requests, or for the total over repeats."""
    if name == "output_throughput":
        block = Block([level[name] for level in levels])
        return block.typical_s, *(block.interval_s() or (block.typical_s,) * 2)
    known = [level for level in levels if level.get(f"median_{name}")]
    if not known:
        return None
    middle, low, high = (
        median(k.get(f"{at}_{name}") or k[f"median_{name}"] for k in known)
        for at in ("median", "p10", "p90")
    )
    return middle, low, high


@style.drawing
def load_curves(levels: list[Json]) -> Figure | None:
    if not (groups := load.by_streams(levels)):
        return None
    figure, panels = style.panels(3, 3.5, 3.0, across=3)
    for axes, (name, title, bars) in zip(
        panels,
        (
            ("output_throughput", "total tok/s", "95% interval"),
            ("decode_tok_s", "median tok/s a stream", "10th to 90th percentile"),
            ("ttft_ms", "median TTFT in ms", "10th to 90th percentile"),
        ),
        strict=True,
    ):
        bands = {streams: band for streams, group in groups.items() if (band := _band(group, name))}
        spans = [[abs(band[end] - band[0]) for band in bands.values()] for end in (1, 2)]
        axes.errorbar(
            list(bands),
            [band[0] for band in bands.values()],
            spans,
            capsize=3,
            **style.line_style(0),
        )
        style.log_x(axes, list(groups), [str(streams) for streams in groups])
        note = f"bars: {bars}" if any(span > 1e-9 for span in spans[1]) else "one figure each"
        axes.set(xlabel="streams", ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.set_title(f"{title}\n({note})", fontsize=9)
    return figure


@style.drawing
def tool_call_rates(rows: list[Json]) -> Figure | None:
    if not (rows := [row for row in rows if row["judged"]]):
        return None
    figure, (axes,) = style.panels(1, 6.5, 0.3 * len(rows) + 1.0)
    labels = []
    for row in rows:
        manner = ["streamed"] * row["streamed"] + [
            f"after {tokens_label(row['padding_tokens'])}"
        ] * bool(row["padding_tokens"])
        manner += ["under load"] * bool(row["load_streams"])
        labels.append(f"{', '.join([row['suite'], *manner])}: {row['pass']}/{row['judged']}")
    rates = [row["pass"] / row["judged"] for row in rows]
    bars = [
        [abs(row[end] - rate) for row, rate in zip(rows, rates, strict=True)]
        for end in ("low_95", "high_95")
    ]
    axes.errorbar(
        rates, range(len(rows)), xerr=bars, linestyle="none", capsize=3, **style.line_style(0)
    )
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.set(
        xlim=(-0.03, 1.03), ylim=(len(rows) - 0.5, -0.5), xlabel="right calls, with 95% interval"
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
