"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "gemms",
    place=34,
    about=say("AITER's tuner picks the fastest kernel for each shape of matrix product."),
    leads=(),
    section=outline.BOTTLENECKS,
).register()
