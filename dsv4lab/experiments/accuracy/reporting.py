"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "accuracy",
    place=25,
    about=say(
        "Accuracy is judged by the model's likeliest tokens on fixed texts, and by a benchmark."
    ),
    leads=("figure-distances", "table-scores"),
    section=outline.CORRECTNESS,
).register()
