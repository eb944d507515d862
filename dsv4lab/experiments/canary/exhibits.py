"""The canary's tables and its figure."""

from typing import Any

from dsv4lab import display, verdicts
from dsv4lab.conclusion import Sentence, lengths_label, say, tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments.canary import groups, probes
from dsv4lab.experiments.canary.groups import NeedleGroup, ProbeGroup, top5_error
from dsv4lab.experiments.canary.records import (
    ALONE,
    CACHED,
    DRAFTED,
    FAR,
    LOW,
    NEAR,
    TOGETHER,
    CanaryRecord,
)
from dsv4lab.experiments.canary.starts import CanaryResult
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

# Each way of asking but FAR: as a part of a sentence, and as a table names it.
PHRASES = {
    ALONE: say("one at a time"),
    CACHED: say("again from the cache"),
    TOGETHER: say("all at once"),
    LOW: say("at a low index_topk"),
    NEAR: say("in the first blocks of a second KV pool"),
    DRAFTED: say("with speculation"),
}
LABELS = {
    ALONE: say("alone"),
    CACHED: say("cached"),
    TOGETHER: say("together"),
    LOW: say("low top-k"),
    NEAR: say("near"),
    DRAFTED: say("speculation"),
}


def gib_label(size: int) -> str:
    return f"{size / (1 << 30):.3g} GiB"


def way_of(record: CanaryRecord) -> Sentence:
    """How a request was asked, as a part of a sentence."""
    if record["check"] == FAR:
        return say("in blocks beyond {distance}", distance=gib_label(record["distance"]))
    return PHRASES[record["check"]]


def _status(group: groups.Group) -> verdicts.Verdict:
    judged = groups.judged(group.records)
    if not groups.all_pass(judged):
        return verdicts.FAILED
    is_whole = len(judged) == len(group.records) and not groups.misplaced(judged)
    return verdicts.PASSED if is_whole else verdicts.NOT_JUDGED


def _label(record: CanaryRecord) -> Sentence:
    if record["check"] == FAR:
        return say("beyond {distance}", distance=gib_label(record["distance"]))
    return LABELS[record["check"]]


def table(result: CanaryResult) -> Frame:
    """A row for each way of asking the needles."""
    return to_frame(
        {
            "check": _label(group.records[0]),
            "lengths": lengths_label(group.lengths),
            "index_topk": group.records[0]["index_topk"],
            "keys_found": group.num_found,
            "keys_asked": len(group.records),
            "prefill_error": group.prefill_error,
            "decode_error": group.decode_error,
            "status": _status(group),
        }
        for group in groups.grouped(result.records)
        if isinstance(group, NeedleGroup)
    )


def readings(result: CanaryResult) -> Frame:
    """A row for each probe. A reading of 1 is right."""
    return to_frame(
        {
            "check": _label(group.records[0]),
            "probe": probes.about(group.token),
            "prefill_reading": group.prefill_reading,
            "decode_reading": group.decode_reading,
            "status": _status(group),
        }
        for group in groups.grouped(result.records)
        if isinstance(group, ProbeGroup)
    )


def listing(result: CanaryResult) -> Frame:
    """A row for each needle."""
    rows = [
        {**r, "check": _label(r), "expected": r["key"], "top5_error": top5_error([r])}
        for r in groups.of_needles(result.records)
    ]
    names = ("index_topk", "prompt_tokens", "cached_tokens", "answer", "outcome", "error")
    return to_frame(rows, "check", "expected", *names, "top5_error")


@display.drawing
def errors_figure(records: list[CanaryRecord]) -> Figure | None:
    """Draw how far each answer lies from the reference."""
    judged = [record for record in groups.of_needles(records) if record["step_errors"]]
    if not judged:
        return None
    lengths = sorted({record["target_tokens"] for record in judged})
    ways = list(dict.fromkeys(record["check"] for record in judged))
    figure, (axes,) = display.panels(1, 7)
    middle = (len(ways) - 1) / 2
    shifts = {way: 0.6 / len(ways) * (index - middle) for index, way in enumerate(ways)}

    def draw(chosen: list[CanaryRecord], **look: Any) -> None:
        places = [lengths.index(r["target_tokens"]) + shifts[r["check"]] for r in chosen]
        axes.plot(places, [max(top5_error([r]) or 0, 0.01) for r in chosen], ls="", **look)

    for index, way in enumerate(ways):
        asked = [record for record in judged if record["check"] == way]
        draw(asked, label=way, alpha=0.7, **display.line_style(index))
    if missed := [record for record in judged if record["outcome"] != "pass"]:
        draw(missed, label="key missed", marker="x", color="black", markersize=9)
    axes.axhline(groups.TOLERANCE, color=display.RED, ls="--", label="limit of a check's mean")
    axes.set(xlabel="Prompt tokens", ylabel="Top-5 logprob error", yscale="log", ylim=(0.008, 15))
    axes.set_xticks(range(len(lengths)), map(tokens_label, lengths))
    axes.set_xlim(-0.5, len(lengths) - 0.5)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def show(lab: Lab, result: CanaryResult) -> None:
    """Show the errors and the checks, and keep them for the report."""
    lab.figure("errors", "Distance from the reference", errors_figure(result.records))
    lab.table("checks", "Checks", table(result))
    lab.table("probes", "Probes", readings(result))
    lab.table("needles", "Every needle", listing(result), folded=True)
