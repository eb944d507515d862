"""How the report presents a bisection, and a fix that was tried."""

from dsv4lab.conclusion import say
from dsv4lab.report.presentation import Presentation

Presentation(
    "bisect",
    about=say(
        "A bisection starts the server with parts of what differs between a right launch and a "
        "wrong one, until the guilty change is left."
    ),
    leads=("table-starts", "table-changes"),
).register()
Presentation(
    "try_fix",
    about=say("The failing launch is started with and without a fix, and one judge asks both."),
    leads=("table-starts",),
).register()
