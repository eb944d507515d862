"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "profiling",
    place=32,
    about=say(
        "A profiler times each part of the model while it reads a prompt (prefill) and "
        "while it writes (decode)."
    ),
    leads=("figure-shares",),
    section=outline.BOTTLENECKS,
    measures_bottlenecks=True,
).register()
