"""The studies' published figures, in the shapes that measured ones have."""

from __future__ import annotations

from pathlib import Path

import yaml

from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput, suggest
from dsv4lab.files import Json
from dsv4lab.studies import negative
from dsv4lab.studies.series import Series

FOLDER = Path(__file__).parent
NEEDLE = ("value", "target_tokens", "depth", "outcome", "seconds", "answer")
TIMING = ("value", "target_tokens", "prompt_tokens", "ttft_s")


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def load(name: str) -> Json:
    if name not in names():
        raise BadInput(f"No published study '{name}'.{suggest(name, names())}")
    study: Json = yaml.safe_load((FOLDER / f"{name}.yaml").read_text(encoding="utf-8"))
    return study


def _records(columns: tuple[str, ...], rows: list[list[object]], **same: object) -> list[Json]:
    return [dict(zip(columns, row, strict=True)) | {"value": str(row[0]), **same} for row in rows]


def sweep(study: Json) -> list[Series]:
    results = []
    for name, arm in study.get("arms", {}).items():
        trials = _records(NEEDLE, arm["needles"], key=arm["key"], repeat=0, error=None)
        values = sorted({trial["value"] for trial in trials}, key=int)
        lengths = sorted({trial["target_tokens"] for trial in trials})
        series = Series(name, "index_topk", values, lengths, str(study["own_topk"]), trials=trials)
        series.timings = _records(TIMING, arm.get("timings", []), phase="sweep", time=0.0)
        if "profiled" in arm:
            text = (
                "The baseline, {value}, comes from an earlier run with a profiler attached, "
                "which may have slowed it."
            )
            series.notes.append(say(text, value=arm["profiled"]))
        results.append(series)
    return results


def levels(study: Json) -> list[Json]:
    names = ("max_concurrency", "output_throughput", "median_decode_tok_s", "median_ttft_ms")
    return [dict(zip(names, row, strict=True)) for row in study.get("load", ())]


def cases(study: Json) -> list[Json]:
    return [
        {
            "name": case["name"],
            "settings": case.get("settings", {}),
            "expected": case["kind"],
            "result": negative.AS_EXPECTED,
            "diagnosis": {"kind": case["kind"], "figures": case.get("figures", {})},
        }
        for case in study["negative_cases"]
    ]
