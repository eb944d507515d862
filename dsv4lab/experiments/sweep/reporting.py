"""How the report presents this experiment."""

from dsv4lab.conclusion import say
from dsv4lab.experiments import needle, sweep
from dsv4lab.report.presentation import Beside, Presentation

Presentation(
    "topk_sweep",
    place=10,
    about=say(
        "Keys are hidden in long prompts, and asked for at each value of one setting. "
        "That is usually index_topk, which limits how much of a prompt the model's "
        "indexer keeps for attention."
    ),
    leads=("figure-matrix", "figure-coverage", "figure-timing", "table-recommendation"),
    published=sweep.published,
    beside=Beside("dsw", "coverage"),
    workload=needle.workload,
).register()
