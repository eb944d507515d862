"""Stored levels as a reader sees them: the tables and the curves."""

from statistics import median
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, joined, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.load import judging
from dsv4lab.experiments.load.concluding import by_streams
from dsv4lab.experiments.load.records import Level, figure_of, measured_levels
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab

COLUMNS = (
    *("completed", "failed", "peak_streams", "peak_decoding"),
    *("output_throughput", "request_goodput", "good_share", "bad_share", "doubtful_share"),
    *("median_decode_tok_s", "median_ttft_ms", "p99_ttft_ms"),
    *("median_tpot_ms", "p99_tpot_ms", "median_itl_ms", "p99_itl_ms"),
)
SERVER = ("draft_acceptance", "prefix_hit_rate", "peak_kv_use", "preemptions", "gpu_used_bytes")
PANELS = (  # a figure, its title, and what its bars mean
    ("output_throughput", "total tok/s", "95% interval"),
    ("decode_tok_s", "median tok/s a stream", "10th to 90th percentile"),
    ("ttft_ms", "median TTFT in ms", "10th to 90th percentile"),
)
CROSS: Json = {"color": display.RED, "markersize": 12, "mew": 2, "zorder": 3}
Band = tuple[float, float | None, float | None]  # a middle, a low and a high


def show(lab: Lab, levels: Rows) -> None:
    """Show the curves and the tables, and keep them for the report."""
    records: list[Level] = to_rows(levels)
    lab.figure("curves", "Load curves", curves(records))
    lab.table("levels", "Levels", table(records))
    lab.table("server", "From the server", table(records, SERVER))


def table(levels: Rows, names: tuple[str, ...] = COLUMNS) -> Frame:
    """A row for each level, with the named figures."""
    return to_frame(table_rows(to_rows(levels), names))


def table_rows(levels: list[Level], names: tuple[str, ...] = COLUMNS) -> list[Json]:
    """Each level's streams or rate, and those of the named figures that any level has."""
    known = [name for name in names if any(level.get(name) is not None for level in levels)]
    if not known:
        return []
    rows = []
    for level in levels:
        if "max_concurrency" in level:
            row: Json = {"streams": level["max_concurrency"]}
        else:
            row = {"request_rate": level["request_rate"]}
        rows.append(row | {name: figure_of(level, name) for name in known})
    return rows


@display.drawing
def curves(levels: Rows) -> display.Figure | None:
    """Draw the total throughput, each stream's speed and the TTFT, by the number of streams."""
    groups = by_streams([level for level in to_rows(levels) if level.get("output_throughput")])
    if not groups:
        return None
    figure, panels = display.panels(3, 3.5, 3.0, across=3)
    for axes, (name, title, bars) in zip(panels, PANELS, strict=True):
        bands = {}
        for streams, repeats in groups.items():
            if band := _band(repeats, name):
                bands[streams] = band
        style = display.line_style(0)
        display.error_bars(axes, list(bands), list(bands.values()), capsize=3, **style)
        display.log_x(axes, list(groups), [str(streams) for streams in groups])

        garbled = [streams for streams in bands if judging.num_flawed(groups[streams])]
        if garbled:
            middles = [bands[streams][0] for streams in garbled]
            axes.plot(garbled, middles, "x", label="garbled replies", **CROSS)
            axes.legend(fontsize=8)

        has_bars = any(high and high - middle > 1e-9 for middle, _, high in bands.values())
        note = f"bars: {bars}" if has_bars else "one figure each"
        axes.set(xlabel="streams", ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.set_title(f"{title}\n({note})", fontsize=9)
    return figure


def _band(repeats: list[Level], name: str) -> Band | None:
    """How a figure varies: the total throughput over the repeats, and any other over requests."""
    if name == "output_throughput":
        block = stats.Block([level["output_throughput"] for level in repeats])
        low, high = block.interval_s()
        return block.typical_s, low, high
    middles, lows, highs = [], [], []
    for level in repeats:
        if middle := figure_of(level, f"median_{name}"):
            middles.append(middle)
            lows.append(figure_of(level, f"p10_{name}") or middle)
            highs.append(figure_of(level, f"p90_{name}") or middle)
    return (median(middles), median(lows), median(highs)) if middles else None


def workload(records: list[Any]) -> Sentence | None:
    """What the requests of a stage's levels were like, in a few words."""
    keys = ("prompt_words", "output_tokens", "temperature", "top_p")
    shapes = [
        say(
            "{words} words in, {tokens} tokens out, temperature {temperature}, top_p {top_p}",
            words=words,
            tokens=tokens,
            temperature=temperature,
            top_p=top_p,
        )
        for words, tokens, temperature, top_p in stats.grouped(measured_levels(records), *keys)
    ]
    return joined(shapes, "{first}; {second}") if shapes else None
