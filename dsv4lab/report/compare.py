"""Two runs side by side: what was changed, and which results moved beyond the noise."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

from dsv4lab import experiments, files, profile
from dsv4lab.experiments import Duration, Experiment
from dsv4lab.experiments.stats import FEWEST_RUNS, SAME, TOO_FEW, Cell, grouped, t_quantile
from dsv4lab.files import Json
from dsv4lab.records import UNANSWERED
from dsv4lab.results import Results
from dsv4lab.runs import Run
from dsv4lab.server import weights

CHANCE = 0.05  # of any false finding among the pass rates, and likewise among the timings
# Two runs never share a start of the server, and a restart alone can move a timing this far.
LEAST_CHANGE = math.log(1.25)
WORSE, BETTER, UNLIKE = "regression", "improvement", "not comparable"
TURNS = {("passed", "failed"): WORSE, ("failed", "passed"): BETTER}


def changes(first: Run, second: Run) -> list[Json]:
    """What differs in the settings, the environment and the patches."""
    areas = {"settings": profile.differences(first.profile, second.profile)}
    for area, read in (("environment", _environment), ("patches", _patches)):
        old, new = read(first), read(second)
        areas[area] = {key: (old.get(key), new.get(key)) for key in old | new}
    return [
        {"area": area, "what": key, "first": before, "second": after}
        for area, pairs in areas.items()
        for key, (before, after) in pairs.items()
        if before != after and key != "about"
    ]


def _environment(run: Run) -> Json:
    info, report = run.read(), run.path / "env_report.json"
    variables = files.read_json(report)["variables"] if report.exists() else {}
    study = {k: v for k, v in info.get("published", {}).items() if k in ("hardware", "engine")}
    return (
        info.get("machine", {}) | study | {f"${name}": value for name, value in variables.items()}
    )


def _patches(run: Run) -> Json:
    patched = Results(run, "patches").fact("files") or ()
    return {file["path"]: f"{file['patches']} ({file['sha256'][:8]})" for file in patched}


def _by_stage(run: Run) -> Iterator[tuple[Experiment, list[Any]]]:
    for (stage,), records in grouped(run.records.last_attempts(), "stage").items():
        if stage:
            yield experiments.every(stage)[stage], records


def _outcomes(run: Run) -> dict[tuple[bool, str], dict[object, list[bool]]]:
    """Whether each request passed: by row, with True for a total, and then by cell."""
    found: dict[tuple[bool, str], dict[object, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for experiment, records in _by_stage(run):
        for verdict in experiment.verdicts(records):
            if verdict.part:
                found[False, verdict.part][verdict.cell].append(verdict.passed)
            found[True, verdict.total][verdict.cell].append(verdict.passed)
    return found


def _rates(first: Run, second: Run) -> Iterator[Json]:
    from scipy.stats import fisher_exact

    old, new = _outcomes(first), _outcomes(second)
    shared = {row: old[row].keys() & new[row].keys() for row in old if row in new}
    for row, cells in shared.items():
        sides = [[passed for cell in cells for passed in side[row][cell]] for side in (old, new)]
        if cells:
            change = fmean(sides[1]) - fmean(sides[0])
            table = [[sum(side), len(side) - sum(side)] for side in sides]
            p = fisher_exact(table, alternative="greater" if change < 0 else "less").pvalue
            # The totals are few and have the most trials, so they get half of the allowance.
            moved = p <= CHANCE / 2 / sum(is_total == row[0] for is_total, _ in shared)
            verdict = TOO_FEW if not moved else WORSE if change < 0 else BETTER
            yield _row(row[1], [f"{sum(s)}/{len(s)}" for s in sides], verdict if change else SAME)


def _timings(run: Run) -> dict[str, list[Duration]]:
    found = defaultdict(list)
    for experiment, records in _by_stage(run):
        for duration in experiment.durations(records):
            found[duration.what].append(duration)
    return found


def _restart_noise(timings: list[Duration]) -> float:
    """The largest shift of one timing between two starts with the same settings."""
    starts = {timing.start for timing in timings} - {None}
    means = [fmean(math.log(t.seconds) for t in timings if t.start == start) for start in starts]
    return max(means) - min(means) if means else 0.0


def _speeds(first: Run, second: Run) -> Iterator[Json]:
    def setting(run: Run) -> tuple[str, str | None]:
        model = run.read().get("served_model") or weights.title(run.profile.model)
        return model, _environment(run).get("hardware")

    old, new, alike = _timings(first), _timings(second), setting(first) == setting(second)
    shared = [name for name in old if name in new]
    least = LEAST_CHANGE + max(map(_restart_noise, [*old.values(), *new.values()]), default=0)
    for name in shared:
        sides = [[math.log(timing.seconds) for timing in side[name]] for side in (old, new)]
        change, fewest = fmean(sides[1]) - fmean(sides[0]), min(map(len, sides))
        verdict = TOO_FEW if alike else UNLIKE
        if alike and fewest >= FEWEST_RUNS:
            error = math.sqrt(sum(stdev(side) ** 2 / len(side) for side in sides))
            noise = t_quantile(1 - CHANCE / len(shared), fewest - 1) * error
            verdict = SAME if abs(change) <= max(noise, least) else WORSE if change > 0 else BETTER
        yield _row(name, [f"{math.exp(fmean(side)):.3g}" for side in sides], verdict)


def _unanswered(run: Run, stage: str) -> tuple[int, int]:
    kinds = experiments.every(stage)[stage].asks
    asked = [record for kind in kinds for record in run.records.last_attempts(kind, stage)]
    return Cell(asked).count(*UNANSWERED), len(asked)


def _stages(first: Run, second: Run) -> Iterator[Json]:
    old, new = (run.read()["stages"] for run in (first, second))
    for name in (name for name in old if name in new):
        (lost, asked), (lost_now, asked_now) = (_unanswered(run, name) for run in (first, second))
        if bool(lost) != bool(lost_now) or (lost_now == asked_now > 0 and lost < asked):
            counts = [f"{lost}/{asked}", f"{lost_now}/{asked_now}"]
            yield _row(f"{name}, requests with no answer", counts, WORSE if lost_now else BETTER)
        if (before := old[name]["status"]) != (after := new[name]["status"]):
            # One miss can cross a pass mark, so there the rates decide.
            current = [run for run, s in ((first, old), (second, new)) if not s[name].get("stale")]
            marked = any(Results(run, name).fact("below_mark") for run in current)
            verdict = "see the rates" if marked else TURNS.get((before, after), UNLIKE)
            yield _row(f"stage {name}", [before, after], verdict)


def _row(what: str, sides: list[str], verdict: str) -> Json:
    return {"what": what, "first": sides[0], "second": sides[1], "verdict": verdict}


def results(first: Run, second: Run) -> list[Json]:
    return [*_stages(first, second), *_rates(first, second), *_speeds(first, second)]
