"""How far each of the canary's answers lies from the reference."""

from __future__ import annotations

from matplotlib.figure import Figure

from dsv4lab.conclusion import tokens_label
from dsv4lab.files import Json
from dsv4lab.studies.canary.checks import TOLERANCE, top5_error
from dsv4lab.views import style


@style.drawing
def errors(records: list[Json]) -> Figure | None:
    judged = [record for record in records if record["step_errors"]]
    if not judged:
        return None
    lengths = sorted({record["target_tokens"] for record in judged})
    ways = list(dict.fromkeys(record["check"] for record in judged))
    figure, (axes,) = style.panels(1, 7)

    def draw(chosen: list[Json], **look: object) -> None:
        places = [
            lengths.index(r["target_tokens"])
            + 0.15 * (ways.index(r["check"]) - (len(ways) - 1) / 2)
            for r in chosen
        ]
        heights = [max(top5_error([r]) or 0, 0.01) for r in chosen]
        axes.plot(places, heights, linestyle="", **look)  # type: ignore[arg-type]

    for index, way in enumerate(ways):
        draw(
            [r for r in judged if r["check"] == way],
            label=way,
            alpha=0.7,
            **style.line_style(index),
        )
    if missed := [record for record in judged if record["outcome"] != "pass"]:
        draw(missed, label="key missed", marker="x", color="black", markersize=9)
    axes.axhline(TOLERANCE, color=style.RED, linestyle="--", label="limit of a check's mean")
    axes.set(xlabel="Prompt tokens", ylabel="Top-5 logprob error", yscale="log", ylim=(0.008, 15))
    axes.set_xticks(range(len(lengths)), map(tokens_label, lengths))
    axes.set_xlim(-0.5, len(lengths) - 0.5)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
