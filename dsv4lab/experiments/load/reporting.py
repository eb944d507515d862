"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.experiments import load
from dsv4lab.report.presentation import Beside, Presentation

Presentation(
    "load",
    place=30,
    about=say(
        "Requests are sent at the same time. TTFT is the wait for a reply's first token, "
        "and tok/s is tokens a second."
    ),
    leads=("figure-curves", "figure-by_rate", "table-prefill"),
    published=load.published,
    beside=Beside("mi300x", "curves"),
    workload=load.workload,
).register()
