"""Two runs side by side: what was changed, and which results moved beyond the noise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev

from dsv4lab import files, profile
from dsv4lab.conclusion import tokens_label
from dsv4lab.files import Json
from dsv4lab.prepare import download
from dsv4lab.probes import prefill
from dsv4lab.runs import Run
from dsv4lab.studies.recall import UNJUDGED
from dsv4lab.studies.timing import FEWEST_RUNS, SAME, TOO_FEW, t_quantile

CHANCE = 0.05  # of any false finding among the pass rates, and likewise among the timings
# Two runs never share a start of the server, and a restart alone can move a timing this far.
LEAST_CHANGE = math.log(1.25)
WORSE, BETTER, UNLIKE = "regression", "improvement", "not comparable"
FEWEST_STREAMS = 8
Samples = dict[str, list[float]]


def changes(first: Run, second: Run) -> list[Json]:
    rows = [
        ("settings", key, *pair)
        for key, pair in profile.differences(first.profile, second.profile).items()
    ]
    for area, read in (("environment", _environment), ("patches", _patches)):
        old, new = read(first), read(second)
        rows += [
            (area, key, old.get(key), new.get(key))
            for key in old | new
            if old.get(key) != new.get(key)
        ]
    return [
        dict(zip(("area", "what", "first", "second"), row, strict=True))
        for row in rows
        if row[1] != "about"
    ]


def _environment(run: Run) -> Json:
    head, report = run.read(), run.path / "env_report.json"
    variables = files.read_json(report)["variables"] if report.exists() else {}
    published = (
        {key: head["published"][key] for key in ("hardware", "engine")}
        if "published" in head
        else {}
    )
    return (
        (head.get("machine") or {})
        | published
        | {f"${name}": value for name, value in variables.items()}
    )


def _patches(run: Run) -> Json:
    table = run.path / "stages" / "patches" / "table-files.json"
    rows = files.read_json(table)["rows"] if table.exists() else []
    return {row["path"]: f"{row['patches']} ({row['sha256'][:8]})" for row in rows}


def _final(run: Run, *kinds: str) -> Iterator[Json]:
    """The last attempt at each question."""
    records = (record for kind in kinds for record in run.records.of(kind))
    yield from {record.get("id", index): record for index, record in enumerate(records)}.values()


def _place(record: Json) -> str:
    point = f"{record.get('arm', '')} {record['value']}".strip() if "value" in record else ""
    return f"{record['stage']} {point}".strip()


def _outcomes(run: Run) -> dict[str, dict[object, list[bool]]]:
    """By what is reported, and within that by cell, so that only like cells are pooled."""
    found: dict[str, dict[object, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for r in _final(run, "needle"):
        if (
            r["outcome"] not in UNJUDGED
            and r.get("cache", "cold") == "cold"
            and r["stage"] in ("needle", "topk_sweep")
        ):
            cell = (_place(r), r["target_tokens"], r["depth"], r.get("task"), r.get("language"))
            for name in (
                f"{_place(r)} at {tokens_label(r['target_tokens'])}",
                f"{r['stage']}, all",
            ):
                found[name][cell].append(r["outcome"] == "pass")
    for r in _final(run, "tool_call"):
        if r["outcome"] not in UNJUDGED:
            cell = (r["case"], r["streamed"], r["padding_tokens"], r["load_streams"], None)
            found[f"tool calls, {r['suite']}"][cell].append(r["outcome"] == "pass")
    return found


def _rates(first: Run, second: Run) -> Iterator[Json]:
    from scipy.stats import fisher_exact

    old, new = _outcomes(first), _outcomes(second)
    shared = {name: old[name].keys() & new[name].keys() for name in old if name in new}
    for name, cells in shared.items():
        sides = [[passed for cell in cells for passed in side[name][cell]] for side in (old, new)]
        if cells:
            fell, rose = (sign * (fmean(sides[0]) - fmean(sides[1])) > 0 for sign in (1, -1))
            table = [[sum(side), len(side) - sum(side)] for side in sides]
            p = fisher_exact(table, alternative="greater" if fell else "less").pvalue
            # The totals are few and have the most trials, so they get half of the allowance.
            totals = sum("at" not in other.split() for other in shared)
            family = totals if "at" not in name.split() else len(shared) - totals
            moved = p <= CHANCE / 2 / family
            verdict = (
                SAME if not (fell or rose) else TOO_FEW if not moved else WORSE if fell else BETTER
            )
            yield _row(name, [f"{sum(side)}/{len(side)}" for side in sides], verdict)


def _timings(run: Run) -> Samples:
    found: Samples = defaultdict(list)
    for r in _final(run, "prefill", "prefill_pair", "isolation"):
        if r["ttft_s"] and not prefill.hit_cache(r):
            what = "TTFT s behind" if r["kind"] == "isolation" else "TTFT s at"
            found[f"{_place(r)}: {what} {tokens_label(r['target_tokens'])}"].append(r["ttft_s"])
    levels = {level["batch"]: level for level in _final(run, "load") if "batch" in level}
    for r in run.records.of("stream"):
        if (
            (level := levels.get(r["batch"]))
            and r["outcome"] == "pass"
            and level["completed"] >= FEWEST_STREAMS
        ):
            shape = (
                "{max_concurrency} streams, {prompt_words} words in, {output_tokens} out".format(
                    **level
                )
            )
            found[f"{shape}: TTFT s"].append(r["ttft_s"])
            if (tokens := r["completion_tokens"] or 0) > 1 and r["last_token_s"] > r["ttft_s"]:
                found[f"{shape}: TPOT s"].append((r["last_token_s"] - r["ttft_s"]) / (tokens - 1))
    return found


def _restart_noise(run: Run) -> float:
    """The largest shift that the run itself saw between two starts with the same settings."""
    levels: dict[tuple[str, int], dict[object, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for r in _final(run, "prefill", "isolation"):
        if r["ttft_s"]:
            levels[_place(r), r["target_tokens"]][r.get("start")].append(math.log(r["ttft_s"]))
    means = [[fmean(logs) for logs in starts.values()] for starts in levels.values()]
    return max((max(each) - min(each) for each in means), default=0.0)


def _speeds(first: Run, second: Run) -> Iterator[Json]:
    old, new = _timings(first), _timings(second)
    shared = [name for name in old if name in new]
    models = {
        run.read().get("served_model") or download.title(run.profile.model)
        for run in (first, second)
    }
    alike = len(models) == 1 and _environment(first).get("hardware") == _environment(second).get(
        "hardware"
    )
    least = LEAST_CHANGE + max(map(_restart_noise, (first, second)))
    for name in shared:
        sides = [list(map(math.log, side[name])) for side in (old, new)]
        change, fewest = fmean(sides[1]) - fmean(sides[0]), min(map(len, sides))
        verdict = UNLIKE if not alike else TOO_FEW
        if alike and fewest >= FEWEST_RUNS:
            error = math.sqrt(sum(stdev(side) ** 2 / len(side) for side in sides))
            noise = t_quantile(1 - CHANCE / len(shared), fewest - 1) * error
            verdict = SAME if abs(change) <= max(noise, least) else WORSE if change > 0 else BETTER
        yield _row(name, [f"{math.exp(fmean(side)):.3g}" for side in sides], verdict)


def _unanswered(run: Run, stage: str) -> tuple[int, int]:
    asked = [r for r in _final(run, "needle", "tool_call", "stream") if r["stage"] == stage]
    return sum(record["outcome"] in ("error", "timeout") for record in asked), len(asked)


def _stages(first: Run, second: Run) -> Iterator[Json]:
    old, new = (run.read()["stages"] for run in (first, second))
    for name in (name for name in old if name in new):
        states = [old[name]["status"], new[name]["status"]]
        counts = [_unanswered(run, name) for run in (first, second)]
        before, after = (bool(lost) for lost, _ in counts)
        if before != after or (counts[1][0] == counts[1][1] > 0 and counts[0][0] < counts[0][1]):
            yield _row(
                f"{name}, requests with no answer",
                [f"{a}/{b}" for a, b in counts],
                WORSE if after else BETTER,
            )
        if states[0] != states[1]:
            turn = {("passed", "failed"): WORSE, ("failed", "passed"): BETTER}.get(
                (states[0], states[1]), UNLIKE
            )
            # One miss can cross a pass mark, so there the rates decide.
            marked = "pass mark" in f"{old[name]['reason']} {new[name]['reason']}"
            yield _row(f"stage {name}", states, "see the rates" if marked else turn)


def _row(what: str, sides: list[str], verdict: str) -> Json:
    return {"what": what, "first": sides[0], "second": sides[1], "verdict": verdict}


def results(first: Run, second: Run) -> list[Json]:
    return [*_stages(first, second), *_rates(first, second), *_speeds(first, second)]
