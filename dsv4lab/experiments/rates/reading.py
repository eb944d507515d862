"""Stored levels at a rate as a reader sees them: the table and the curves."""

from operator import itemgetter

from dsv4lab import display
from dsv4lab.display import Axes, Figure
from dsv4lab.experiments.load.reading import table_rows
from dsv4lab.experiments.load.records import Level, figure_of
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.frames import Rows, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile

COLUMNS = (
    *("completed", "failed", "peak_streams", "request_throughput", "output_throughput"),
    *("request_goodput", "good_share", "bad_share", "doubtful_share"),
    *("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms", "p99_late_ms"),
)


def show(lab: Lab, levels: Rows) -> None:
    """Show the curves and the table, and keep them for the report."""
    records: list[Level] = sorted(to_rows(levels), key=itemgetter("request_rate"))
    lab.figure("by_rate", "Load at a rate", curves(records, lab.profile))
    lab.table("rates", "Rates", table_rows(records, COLUMNS))


@display.drawing
def curves(levels: Rows, profile: Profile) -> Figure | None:
    """Draw the requests served, the TTFT and the TPOT against the rate at which they arrive."""
    served: list[Level] = [level for level in to_rows(levels) if level["completed"]]
    if not served:
        return None
    served.sort(key=itemgetter("request_rate"))
    targets_ms = LoadSettings.of(profile).goodput
    figure, (throughput_axes, *latency_axes) = display.panels(3, 3.5, 3.0, across=3)

    labels = {"request_throughput": "completed", "request_goodput": "within the targets"}
    _draw_panel(throughput_axes, served, "requests a second", labels)
    for axes, name in zip(latency_axes, ("ttft", "tpot"), strict=True):
        labels = {f"{rank}_{name}_ms": rank for rank in ("median", "p90", "p99")}
        _draw_panel(axes, served, f"{name.upper()} in ms", labels, targets_ms.get(name))
    return figure


def _draw_panel(
    axes: Axes,
    levels: list[Level],
    title: str,
    labels: dict[str, str],
    target_ms: float | None = None,
) -> None:
    """Draw a line for each figure that `labels` names."""
    for index, (name, label) in enumerate(labels.items()):
        points = [(level["request_rate"], figure_of(level, name)) for level in levels]
        known = [(rate, value) for rate, value in points if value is not None]
        if known:
            axes.plot(*zip(*known, strict=True), label=label, **display.line_style(index))
    if target_ms:
        axes.axhline(target_ms, color=display.RED, ls="--", label="latency target")
    axes.set(xlabel="arrivals a second", xlim=0, ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.set_title(title, fontsize=9)
    if axes.lines:
        axes.legend(fontsize=8)
