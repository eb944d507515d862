"""Chinese figures for a run of release 83a1bad, which stored its own in English only.

They are drawn from its tables and records. One that holds a verdict is not, as today's may differ.
"""

import contextlib
from collections.abc import Callable

from dsv4lab.base import files, pictures
from dsv4lab.base.files import Json
from dsv4lab.display import Figure
from dsv4lab.errors import LabError
from dsv4lab.experiments import load, needle, stats, tool_calls
from dsv4lab.experiments.sweep import exhibits
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.runs.results import Results
from dsv4lab.server import provenance


def _rows(results: Results, name: str) -> list[Json]:
    return list(files.read_json(results.folder / f"{name}.json")["rows"])


def _arms(results: Results) -> list[Series]:
    own = {row.get("arm") or "": row["own_value"] for row in _rows(results, "table-plan")}
    timed = [r for r in results.run.records.last_attempts(stage=results.stage) if "phase" in r]
    found = []
    for (arm,), trials in stats.grouped(_rows(results, "trials-trials"), "arm").items():
        values = list(dict.fromkeys(trial["value"] for trial in trials))
        lengths = sorted({trial["target_tokens"] for trial in trials})
        series = Series(arm or "", SweepSettings.of(results.run.profile).key, values, lengths)
        series.own, series.trials = str(own[series.name]), list(trials)
        series.timings = [record for record in timed if record.get("arm", "") == series.name]
        found.append(series)
    return found


FIGURES: dict[str, Callable[[Results], Figure | None]] = {
    "needle/figure-heatmap": lambda results: needle.heatmap(_rows(results, "trials-trials")),
    "topk_sweep/figure-matrix": lambda results: exhibits.correctness_matrix(_arms(results)),
    "topk_sweep/figure-timing": lambda results: exhibits.timing_figure(_arms(results)),
    "tool_calls/figure-rates": lambda r: tool_calls.rates_figure(_rows(r, "table-manners")),
    "load/figure-curves": lambda r: load.curves(r.run.records.last_attempts("load", "load")),
}


def in_chinese(results: Results, entry: Json) -> dict[str, bytes]:
    """The figure's PNG and SVG. Empty if it cannot be drawn again."""
    run, draw = results.run, FIGURES.get(f"{results.stage}/{entry['file']}")
    with contextlib.suppress(LabError, LookupError, TypeError, ValueError):
        if draw and (figure := draw(results)):
            source = provenance.source(run, results.stage)
            return pictures.captioned(figure, source, "zh", run.scrubber())
    return {}
