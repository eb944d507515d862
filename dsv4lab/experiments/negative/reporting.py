"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.experiments import deferred
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "negative_cases",
    place=50,
    about=say("These failures are kept on record, so that others can recognise them."),
    leads=("table-cases",),
    published=deferred("dsv4lab.experiments.negative:published"),
    section=outline.NEGATIVE_CASES,
).register()
