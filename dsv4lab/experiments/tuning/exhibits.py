"""The table of a tuning's points, and the trade-off between throughput and latency."""

import math
from collections.abc import Iterable

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.display import Figure
from dsv4lab.experiments.points.contest import THROUGHPUT, Contender, Contest
from dsv4lab.experiments.points.point import Point
from dsv4lab.experiments.tuning.stage import LATENCY_FIGURES, TTFT_FIGURES
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

LOOKS: dict[str, Json] = {  # of the points in the figure, by their label
    "measured once": {"marker": "o", "color": display.BLUE, "mfc": "white"},
    "measured again": {"marker": "o", "color": display.BLUE},
    "the profile's own": {"marker": "s", "color": display.COLOURS[1]},
    "chosen": {"marker": "*", "color": display.RED, "ms": 13},
}
Place = tuple[float, float]  # a latency and a throughput


def show(lab: Lab, contest: Contest) -> None:
    """Show the trade-off and every point, and keep them for the report."""
    lab.figure("trade_off", "Throughput against latency, by point", trade_off(contest))
    lab.table("points", "Points", table(contest))


def planned(points: list[Point]) -> Frame:
    """A row for each point, with what rules it out."""
    return to_frame(
        {"point": number, **point.columns, "ruled_out": point.refusal}
        for number, point in enumerate(points)
    )


def table(contest: Contest) -> Frame:
    """A row for each point. The winner comes first, and those that are not ranked last."""
    rank_by = contest.rules.rank_by
    figures = dict.fromkeys([rank_by, THROUGHPUT, *_latencies(rank_by)])

    def place(numbered: tuple[int, Contender]) -> tuple[bool, bool, float]:
        _, contender = numbered
        figure = contender.figure(rank_by) or 0
        badness = figure if contest.rules.lower_is_better else -figure
        return contender is not contest.winner, bool(contender.fault), badness

    rows = []
    for number, contender in sorted(enumerate(contest.contenders), key=place):
        row: Json = {"point": number, **contender.point.columns, "rounds": len(contender.levels)}
        for name in figures:
            row[name] = None if contender.fault else contender.figure(name)
        row["result"] = _status(contest, contender)
        if contender.fault:
            row["why"] = clip(contender.fault, 300)
        rows.append(row)
    return to_frame(rows)


def _status(contest: Contest, contender: Contender) -> Sentence:
    if contender.ruled_out:
        return say("ruled out")
    if contender.fault:
        return say("not ranked")
    if contender is contest.winner:
        return say("not judged") if contender.awaits_audit else say("best")
    most_rounds = max(len(each.levels) for each in contest.contenders)
    return say("dropped early") if len(contender.levels) < most_rounds else say("ranked")


def _latencies(rank_by: str) -> list[str]:
    """The two that are shown. The one that ranks takes the place of its kind."""
    first_token = "p90_ttft_ms"
    later_tokens = "median_tpot_ms"
    if rank_by in TTFT_FIGURES:
        first_token = rank_by
    elif rank_by in LATENCY_FIGURES:
        later_tokens = rank_by
    return [first_token, later_tokens]


def _pareto_front(places: Iterable[Place]) -> list[Place]:
    """The places that no other beats on both latency and throughput, from left to right."""
    front = []
    highest = -math.inf
    for latency, throughput in sorted(places, key=lambda place: (place[0], -place[1])):
        if throughput > highest:
            front.append((latency, throughput))
            highest = throughput
    return front


@display.drawing
def trade_off(contest: Contest) -> Figure | None:
    """Draw each ranked point, and join those that no other beats on both throughput and latency."""
    ranked = {
        number: contender
        for number, contender in enumerate(contest.contenders)
        if contender.levels and not contender.fault
    }
    latencies = [
        name
        for name in _latencies(contest.rules.rank_by)
        if any(contender.figure(name) for contender in ranked.values())
    ]
    if not latencies:
        return None
    groups = {
        "measured once": [n for n in ranked if len(ranked[n].levels) == 1],
        "measured again": [n for n in ranked if len(ranked[n].levels) > 1],
        "the profile's own": [n for n in ranked if ranked[n] is contest.baseline],
        "chosen": [n for n in ranked if ranked[n] is contest.winner and not ranked[n].awaits_audit],
    }
    figure, panels = display.panels(len(latencies), 4.8, 3.6)
    for axes, latency in zip(panels, latencies, strict=True):
        places = {
            number: (contender.figure(latency) or 0, contender.figure(THROUGHPUT) or 0)
            for number, contender in ranked.items()
        }
        front = _pareto_front(places.values())
        axes.plot(*zip(*front, strict=True), color=display.GREY, lw=1, label="best trade-offs")
        for label, numbers in groups.items():
            if group := [places[number] for number in numbers]:
                axes.plot(*zip(*group, strict=True), ls="", label=label, **LOOKS[label])
        for number, place in places.items():
            axes.annotate(str(number), place, xytext=(5, 4), textcoords="offset points", size=8)
        axes.set(xlabel=f"{latency} (lower is better)", ylabel="total tok/s")
        axes.margins(0.12)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=5, fontsize=8, frameon=False)
    return figure
