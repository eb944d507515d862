"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.experiments import deferred
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "launch",
    place=70,
    about=say(
        "Before anything is measured, the server must list its model and answer a short question."
    ),
    leads=("text-command", "table-flags", "table-startup", "table-gates"),
    published=deferred("dsv4lab.experiments.launch:published"),
    section=outline.LAUNCH,
).register()
