"""How the report presents this experiment."""

from typing import Any

from dsv4lab.conclusion import say
from dsv4lab.display import Figure
from dsv4lab.experiments import deferred
from dsv4lab.report import exhibits, outline
from dsv4lab.report.presentation import Beside, Presentation, RequestKind
from dsv4lab.report.views import Exhibit
from dsv4lab.runs.results import Results


def _stored_levels(levels: list[Any]) -> Exhibit:
    from dsv4lab.experiments import load

    rows = load.reading.table_rows(levels, load.COLUMNS)
    return exhibits.table("stored-load", say("Levels that were stored"), rows)


def _stored_rates(levels: list[Any]) -> Exhibit:
    from dsv4lab.experiments import load, rates

    rows = load.reading.table_rows(levels, rates.COLUMNS)
    return exhibits.table("stored-rate", say("Levels that were stored"), rows)


def _curves(results: Results) -> Figure | None:
    from dsv4lab.experiments import load

    return load.curves(results.run.records.last_attempts("load", results.stage))


Presentation(
    "load",
    place=30,
    about=say(
        "Requests are sent at the same time. TTFT is the wait for a reply's first token, "
        "and tok/s is tokens a second."
    ),
    leads=("figure-curves", "figure-by_rate", "table-prefill"),
    section=outline.BOTTLENECKS,
    workload=deferred("dsv4lab.experiments.load:workload"),
    redrawn={"figure-curves": _curves},
    published=deferred("dsv4lab.experiments.load:published"),
    beside=Beside("mi300x", "curves"),
).register()
RequestKind("load", _stored_levels).register()
RequestKind("rate", _stored_rates).register()
