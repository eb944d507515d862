"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.experiments import deferred
from dsv4lab.report import outline
from dsv4lab.report.presentation import Presentation

Presentation(
    "tuning",
    place=12,
    about=say(
        "Each combination of settings is started, checked for right answers, and put under load."
    ),
    leads=("figure-trade_off", "table-points"),
    workload=deferred("dsv4lab.experiments.load:workload"),
    section=outline.SWEEP,
).register()
