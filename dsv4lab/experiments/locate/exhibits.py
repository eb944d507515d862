"""The picture of the error by layer, and the table by operator."""

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import say
from dsv4lab.display import Figure
from dsv4lab.experiments.locate import observations
from dsv4lab.experiments.locate.examining import Located
from dsv4lab.experiments.locate.observations import OPERATORS, Reading
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

CONDITIONS = ("prefill", "decode")
SPAN = 30  # the colours reach from the limit over this to the limit times this


def _readings(result: Located, of_one_model: bool = False) -> list[Reading]:
    """Those of the round in which an operator was off, or else all."""
    records = [result.guilty] if result.guilty else result.observed
    if of_one_model:
        records = [r for r in records if r.get("settings") == records[-1].get("settings")]
    return [reading for record in records for reading in record["observation"]["readings"]]


def table(result: Located) -> Frame:
    """A row for each operator, with its largest distance in any layer."""
    rows = []
    every = _readings(result)
    for operator in OPERATORS:
        readings = [each for each in every if each["operator"] == operator]
        if not readings:
            continue
        layers = sorted({each["layer"] for each in readings if each["off"]})
        row: Json = {"operator": operator, "what": observations.about(operator)}
        for condition in CONDITIONS:
            distances = [each["distance"] for each in readings if each["condition"] == condition]
            row[f"{condition}_distance"] = max(distances, default=None)
        rows.append(
            row | {"limit": readings[0]["limit"], "layers_off": ", ".join(map(str, layers))}
        )
    return to_frame(rows)


@display.drawing
def by_layer(result: Located) -> Figure | None:
    """Draw each operator's distance in each layer, as a multiple of its limit."""
    import numpy as np
    from matplotlib.colors import LinearSegmentedColormap, LogNorm
    from matplotlib.ticker import MaxNLocator

    readings = _readings(result, of_one_model=True)
    if not readings:
        return None
    seen = {each["operator"] for each in readings}
    names = [operator for operator in OPERATORS if operator in seen]
    layers = 1 + max(each["layer"] for each in readings)
    figure, panels = display.panels(2, width=4.6, height=1.4 + 0.19 * len(names))
    colours = LinearSegmentedColormap.from_list("", [display.BLUE, "#f3efe6", display.RED])
    for axes, condition in zip(panels, CONDITIONS, strict=True):
        multiples = np.full((len(names), layers), np.nan)
        for each in readings:
            if each["condition"] == condition:
                cell = names.index(each["operator"]), each["layer"]
                multiples[cell] = np.fmax(multiples[cell], each["distance"] / each["limit"])
        clipped = multiples.clip(1 / SPAN, SPAN)
        image = axes.imshow(clipped, cmap=colours, norm=LogNorm(1 / SPAN, SPAN), aspect="auto")
        off = [each for each in readings if each["off"] and each["condition"] == condition]
        places = [each["layer"] for each in off], [names.index(each["operator"]) for each in off]
        axes.plot(*places, "kx", markersize=4, label=say("beyond its limit"))
        if readings[0]["off"] and readings[0]["condition"] == condition:
            first: Json = {"markersize": 12, "fillstyle": "none", "label": say("the first")}
            axes.plot(places[0][:1], places[1][:1], "ko", **first)
            figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
        axes.set(title=say("Prefill") if condition == "prefill" else say("Decoding"))
        axes.set(xlabel=say("Layer (white: not there, or not run)"))
        axes.set_yticks(range(len(names)), names if axes is panels[0] else [], fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False)
    bar = figure.colorbar(image, ax=panels, label=say("Distance ÷ limit"), extend="both")
    bar.set_ticks([0.1, 1, 10], labels=["0.1", "1", "10"])
    return figure


def show(lab: Lab, result: Located) -> None:
    """Show the picture and the table, and keep them for the report."""
    lab.figure("by_layer", "Error by operator and layer", by_layer(result))
    lab.table("operators", "Operators", table(result))
