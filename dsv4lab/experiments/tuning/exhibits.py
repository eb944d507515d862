"""The table of a tuning's points, and the trade-off between throughput and latency."""

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import clip, say
from dsv4lab.display import Figure
from dsv4lab.experiments.tuning import Point, Result
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

THROUGHPUT = "output_throughput"
LATENCIES = ("p90_ttft_ms", "median_tpot_ms")
LOOKS: dict[str, Json] = {  # of the points in the figure, by their label
    "measured once": {"marker": "o", "color": display.BLUE, "mfc": "white"},
    "measured again": {"marker": "o", "color": display.BLUE},
    "the profile's own": {"marker": "s", "color": display.COLOURS[1]},
    "chosen": {"marker": "*", "color": display.RED, "ms": 13},
}


def _latencies(result: Result) -> list[str]:
    """The two that are drawn. The one that ranks takes the place of its kind."""
    if not result.rank_by.endswith("_ms"):
        return list(LATENCIES)
    is_ttft = "ttft" in result.rank_by
    return [result.rank_by, LATENCIES[1]] if is_ttft else [LATENCIES[0], result.rank_by]


def planned(points: list[Point]) -> Frame:
    """A row for each point, with what rules it out."""
    return to_frame(
        {"point": number, **point.columns, "ruled_out": point.fault if point.ruled_out else None}
        for number, point in enumerate(points)
    )


def table(result: Result) -> Frame:
    """A row for each point. The winner comes first, and those that are not ranked last."""
    most = max(len(point.levels) for point in result.points)
    names, rows = dict.fromkeys([result.rank_by, THROUGHPUT, *_latencies(result)]), []

    def place(numbered: tuple[int, Point]) -> tuple[bool, bool, float]:
        _, point = numbered
        score = result.sign * (point.figure(result.rank_by) or 0)
        return point is not result.winner, bool(point.fault), -score

    for number, point in sorted(enumerate(result.points), key=place):
        status = "dropped early" if len(point.levels) < most else "ranked"
        if point.fault:
            status = "ruled out" if point.ruled_out else "not ranked"
        elif point is result.winner:
            status = "not judged" if point.awaits_audit else "best"
        row: Json = {"point": number, **point.columns, "rounds": len(point.levels)}
        row |= {name: None if point.fault else point.figure(name) for name in names}
        row["result"] = say(status)
        rows.append(row | ({"why": clip(point.fault, 300)} if point.fault else {}))
    return to_frame(rows)


@display.drawing
def trade_off(result: Result) -> Figure | None:
    """Draw each ranked point, and join those that no other beats on both throughput and latency."""
    ranked = {n: p for n, p in enumerate(result.points) if p.levels and not p.fault}
    names = [name for name in _latencies(result) if any(p.figure(name) for p in ranked.values())]
    if not names:
        return None
    groups = {
        "measured once": [n for n in ranked if len(ranked[n].levels) == 1],
        "measured again": [n for n in ranked if len(ranked[n].levels) > 1],
        "the profile's own": [n for n in ranked if n == 0],
        "chosen": [n for n in ranked if ranked[n] is result.winner and not ranked[n].awaits_audit],
    }
    figure, panels = display.panels(len(names), 4.8, 3.6)
    for axes, name in zip(panels, names, strict=True):
        places = {n: (p.figure(name) or 0, p.figure(THROUGHPUT) or 0) for n, p in ranked.items()}
        front: list[tuple[float, float]] = []
        for place in sorted(places.values(), key=lambda place: (place[0], -place[1])):
            front += [place] if not front or place[1] > front[-1][1] else []
        axes.plot(*zip(*front, strict=True), color=display.GREY, lw=1, label="best trade-offs")
        for label, numbers in groups.items():
            if own := [places[n] for n in numbers]:
                axes.plot(*zip(*own, strict=True), ls="", label=label, **LOOKS[label])
        for number, place in places.items():
            axes.annotate(str(number), place, xytext=(5, 4), textcoords="offset points", size=8)
        axes.set(xlabel=f"{name} (lower is better)", ylabel="total tok/s")
        axes.margins(0.12)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=5, fontsize=8, frameon=False)
    return figure


def show(lab: Lab, result: Result) -> None:
    """Show the trade-off and every point, and keep them for the report."""
    lab.figure("trade_off", "Throughput against latency, by point", trade_off(result))
    lab.table("points", "Points", table(result))
