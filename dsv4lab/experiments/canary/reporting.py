"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "canary",
    place=60,
    about=say(
        "The canary is a small DeepSeek-V4 whose right answers are known, so it tests the"
        " stack before any download."
    ),
    leads=("figure-errors", "table-checks"),
    section=outline.CORRECTNESS,
).register()
