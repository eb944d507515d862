"""How the report presents it."""

from dsv4lab.conclusion import say
from dsv4lab.report.presentation import Presentation

Presentation(
    "locate",
    about=say(
        "Inside the engine, each operator is compared with a float32 reference on the same inputs."
    ),
    leads=("figure-by_layer", "table-operators"),
).register()
