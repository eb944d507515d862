"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.experiments import tool_calls
from dsv4lab.report.presentation import Presentation

Presentation(
    "tool_calls",
    place=40,
    about=say("The model is offered tools, and must call the right one with the right arguments."),
    leads=("figure-rates",),
    published=tool_calls.published,
).register()
