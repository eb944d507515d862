"""The canary's tables and its figure."""

from typing import Any

from dsv4lab import display
from dsv4lab.base import files
from dsv4lab.conclusion import Sentence, lengths_label, say, tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments.canary import checks, probes
from dsv4lab.experiments.canary.asking import FAR
from dsv4lab.experiments.canary.checks import NeedleCheck, ProbeCheck, top5_error
from dsv4lab.experiments.canary.records import CanaryRecord
from dsv4lab.experiments.canary.starts import Result
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

TEXT = files.data_beside(__file__, "sentences.yaml")


def gib_label(size: int) -> str:
    return f"{size / (1 << 30):.3g} GiB"


def way_of(record: CanaryRecord) -> Sentence:
    """How a request was asked, as a part of a sentence."""
    if record["check"] == FAR:
        return say(TEXT[FAR], distance=gib_label(record["distance"]))
    return say(TEXT[record["check"]])


def _status(group: checks.Group) -> str:
    judged = checks.judged(group.records)
    if not all(each.passed for each in checks.grouped(judged)):
        return "failed"
    is_whole = len(judged) == len(group.records) and not checks.misplaced(judged)
    return "passed" if is_whole else "not judged"


def _way(record: CanaryRecord) -> Sentence:
    if record["check"] == FAR:
        return say("beyond {distance}", distance=gib_label(record["distance"]))
    return say(record["check"])


def table(result: Result) -> Frame:
    """A row for each way of asking the needles."""
    return to_frame(
        {
            "check": _way(check.records[0]),
            "lengths": lengths_label(check.lengths),
            "index_topk": check.records[0]["index_topk"],
            "keys_found": check.found,
            "keys_asked": len(check.records),
            "prefill_error": check.prefill_error,
            "decode_error": check.decode_error,
            "status": _status(check),
        }
        for check in checks.grouped(result.records)
        if isinstance(check, NeedleCheck)
    )


def readings(result: Result) -> Frame:
    """A row for each probe. A reading of 1 is right."""
    return to_frame(
        {
            "check": _way(check.records[0]),
            "probe": say(probes.KINDS[check.token]["about"]),
            "prefill_reading": check.prefill_reading,
            "decode_reading": check.decode_reading,
            "status": _status(check),
        }
        for check in checks.grouped(result.records)
        if isinstance(check, ProbeCheck)
    )


def listing(result: Result) -> Frame:
    """A row for each needle."""
    rows = [
        {**r, "check": _way(r), "expected": r["key"], "top5_error": top5_error([r])}
        for r in checks.of_needles(result.records)
    ]
    names = ("index_topk", "prompt_tokens", "cached_tokens", "answer", "outcome", "error")
    return to_frame(rows, "check", "expected", *names, "top5_error")


@display.drawing
def errors_figure(records: list[CanaryRecord]) -> Figure | None:
    """Draw how far each answer lies from the reference."""
    judged = [record for record in checks.of_needles(records) if record["step_errors"]]
    if not judged:
        return None
    lengths = sorted({record["target_tokens"] for record in judged})
    ways = list(dict.fromkeys(record["check"] for record in judged))
    figure, (axes,) = display.panels(1, 7)

    def draw(chosen: list[CanaryRecord], **look: Any) -> None:
        shifts = {
            way: 0.6 / len(ways) * (index - (len(ways) - 1) / 2) for index, way in enumerate(ways)
        }
        places = [lengths.index(r["target_tokens"]) + shifts[r["check"]] for r in chosen]
        axes.plot(places, [max(top5_error([r]) or 0, 0.01) for r in chosen], ls="", **look)

    for index, way in enumerate(ways):
        own = [record for record in judged if record["check"] == way]
        draw(own, label=way, alpha=0.7, **display.line_style(index))
    if missed := [record for record in judged if record["outcome"] != "pass"]:
        draw(missed, label="key missed", marker="x", color="black", markersize=9)
    axes.axhline(checks.TOLERANCE, color=display.RED, ls="--", label="limit of a check's mean")
    axes.set(xlabel="Prompt tokens", ylabel="Top-5 logprob error", yscale="log", ylim=(0.008, 15))
    axes.set_xticks(range(len(lengths)), map(tokens_label, lengths))
    axes.set_xlim(-0.5, len(lengths) - 0.5)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def show(lab: Lab, result: Result) -> None:
    """Show the errors and the checks, and keep them for the report."""
    lab.figure("errors", "Distance from the reference", errors_figure(result.records))
    lab.table("checks", "Checks", table(result))
    lab.table("probes", "Probes", readings(result))
    lab.table("needles", "Every needle", listing(result), folded=True)
