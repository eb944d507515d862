"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "audit",
    place=5,
    about=say(
        "The audit looks for a condition, such as a length or a load, under which answers go wrong."
    ),
    leads=("figure-replies", "table-checks"),
    section=outline.CORRECTNESS,
).register()
