"""A published study's sweep, shown and concluded like a measured one."""

from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.sweep.concluding import conclude
from dsv4lab.experiments.sweep.exhibits import show
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.lab import Lab
from dsv4lab.model import TOPK

NEEDLE_COLUMNS = ("value", "target_tokens", "depth", "outcome", "seconds", "answer")
TIMING_COLUMNS = ("value", "target_tokens", "prompt_tokens", "ttft_s")


def published(lab: Lab, study: Json) -> Conclusion | None:
    """Store the study's requests in the lab's run, and show them. None if it has no sweep."""
    results = published_series(study)
    if not results:
        return None
    records = [dict(record) for series in results for record in (*series.trials, *series.timings)]
    lab.backend.store(*records)
    show(lab, results)
    return conclude(results)


def published_series(study: Json) -> list[Series]:
    """A published study's arms, in the shape of measured ones."""
    default = str(study["own_topk"]) if "own_topk" in study else None
    return [_series(name, arm, default) for name, arm in study.get("arms", {}).items()]


def _series(name: str, arm: Json, default: str | None) -> Series:
    of_a_needle = {"key": arm["key"], "repeat": 0, "error": None, "kind": "needle", "arm": name}
    of_a_timing = {"phase": stats.SWEEP, "time": 0, "kind": "prefill", "arm": name}
    trials = _records(NEEDLE_COLUMNS, arm["needles"], of_a_needle)
    timings = _records(TIMING_COLUMNS, arm.get("timings", []), of_a_timing)
    values = sorted({trial["value"] for trial in trials}, key=int)
    lengths = sorted({trial["target_tokens"] for trial in trials})
    series = Series(name, TOPK, values, lengths, default, trials=trials, timings=timings)
    if "profiled" in arm:
        series.notes.append(
            say(
                "The baseline, {value}, comes from an earlier run with a profiler "
                "attached, which may have slowed it.",
                value=arm["profiled"],
            )
        )
    return series


def _records(columns: tuple[str, ...], rows: list[list[Any]], shared: Json) -> list[Any]:
    records = [dict(zip(columns, row, strict=True)) | shared for row in rows]
    for record in records:
        record["value"] = str(record["value"])
    return records
