"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.experiments import needle
from dsv4lab.report.presentation import Presentation

Presentation(
    "needle",
    place=20,
    about=say(
        "In a needle test, a made-up key is hidden in a long prompt, and the model is asked for it."
    ),
    leads=("figure-heatmap",),
    workload=needle.workload,
).register()
