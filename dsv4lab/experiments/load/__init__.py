"""The load test: how fast a server is when many requests come at once, and whether it stays sound.

    lab = dsv4lab.open(stage="load", streams="1,8", repeats=1)
    levels = load.measure(lab)  # a DataFrame of 2 rows
    load.show(lab, levels)
    lab.conclude(load.conclude(levels, lab.profile))

A stream sends its next request as soon as its last one ends. A level is one measurement with so
many streams. With `load.rounds: 2`, the level of 8 streams sends 16 requests. If each reply has 256
tokens and the level takes 10 s, its `output_throughput` is 16 x 256 / 10 = 409.6 tokens a second.

    measuring.py   sends a level's requests, and stores them and the level
    records.py     lists what is stored
    judging.py     has the three checks of a level
    concluding.py  sums up the levels
    reading.py     has the tables and the curves
    samples.py     gives `compare` each request's verdict and times

The experiment `rates` sends requests at a rate in place of streams, and uses the same parts.
"""

from operator import itemgetter

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion
from dsv4lab.experiments.load import concluding, measuring
from dsv4lab.experiments.load.concluding import conclude
from dsv4lab.experiments.load.measuring import level
from dsv4lab.experiments.load.reading import COLUMNS, SERVER, curves, show, table, workload
from dsv4lab.experiments.load.records import Level
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.report.presentation import PUBLISHED

__all__ = ["conclude", "curves", "level", "measure", "show", "table"]
__all__ += ["COLUMNS", "SERVER", "Level", "published", "workload"]  # for the command and the report


def measure(lab: Lab) -> Frame:
    """Measure the levels that the profile plans, and return a row for each.

    The frame also has the levels of the same workload that this stage measured before.
    """
    planned = measuring.measure_planned(lab)
    levels = measuring.with_earlier(lab, planned, "load", measuring.question_today)
    return to_frame(sorted(levels, key=itemgetter("repeat", "max_concurrency")))


def published(lab: Lab, study: Json) -> Conclusion | None:
    """Store and show a published study's levels. They have four figures each, and no requests."""
    levels = [
        Level(
            max_concurrency=streams,
            output_throughput=total_tok_s,
            median_decode_tok_s=stream_tok_s,
            median_ttft_ms=ttft_ms,
        )
        for streams, total_tok_s, stream_tok_s, ttft_ms in study.get("load", ())
    ]
    if not levels:
        return None
    lab.backend.store(*({"kind": "load", **each} for each in levels))
    show(lab, levels)
    others = study.get("other_results", {}).items()
    lab.table("others", "Other results", [{"what": what, "value": value} for what, value in others])
    fastest = max(levels, key=itemgetter("output_throughput"))
    return concluding.summary(levels, fastest, all_sound=True) + Conclusion([], checks=[PUBLISHED])
