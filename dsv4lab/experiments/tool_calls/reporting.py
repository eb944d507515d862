"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.display import Figure
from dsv4lab.experiments import deferred
from dsv4lab.report import outline, redrawn
from dsv4lab.report.presentation import Presentation
from dsv4lab.runs.results import Results


def _rates_figure(results: Results) -> Figure | None:
    from dsv4lab.experiments import tool_calls

    return tool_calls.rates_figure(redrawn.table(results, "table-manners"))


Presentation(
    "tool_calls",
    place=40,
    about=say("The model is offered tools, and must call the right one with the right arguments."),
    leads=("figure-rates",),
    section=outline.CORRECTNESS,
    redrawn={"figure-rates": _rates_figure},
    published=deferred("dsv4lab.experiments.tool_calls:published"),
).register()
