"""Two runs side by side: what was changed, and which results moved beyond the noise."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

from dsv4lab import experiments, files, profile
from dsv4lab.experiments import Duration, Experiment, row_of
from dsv4lab.experiments.stats import (
    BETTER,
    CHANGED,
    FEWEST_RUNS,
    SAME,
    TOO_FEW,
    TURNS,
    UNLIKE,
    WORSE,
    fisher,
    grouped,
    t_quantile,
)
from dsv4lab.files import Json
from dsv4lab.records import UNANSWERED
from dsv4lab.report import summary
from dsv4lab.results import Results
from dsv4lab.runs import Run
from dsv4lab.server import weights

CHANCE = 0.05  # of any false finding among the pass rates, and likewise among the timings
# Two runs never share a start of the server, and a restart alone can move a timing this far.
LEAST_CHANGE = math.log(1.25)
SEE_RATES = "see the rates"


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
    exported = {f"${name}": value for name, value in variables.items()}
    return info.get("machine", {}) | study | exported


def _patches(run: Run) -> Json:
    return {f["path"]: f"{f['patches']} ({f['sha256'][:8]})" for f in summary.patched_files(run)}


def _by_stage(run: Run) -> Iterator[tuple[Experiment, list[Any]]]:
    for (stage,), records in grouped(run.records.last_attempts(), "stage").items():
        if stage:
            yield experiments.every(stage)[stage], records


def _outcomes(run: Run) -> dict[tuple[bool, str], dict[object, list[bool | None]]]:
    """Whether each request passed: by row, with True for a total, and then by cell."""
    found: dict[Any, dict[object, list[bool | None]]] = defaultdict(lambda: defaultdict(list))
    for experiment, records in _by_stage(run):
        for verdict in experiment.verdicts(records):
            for is_total, name in ((False, verdict.part), (True, verdict.total)):
                if name:
                    found[is_total, name][verdict.cell].append(verdict.passed)
    return found


def _moved(old: list[bool], new: list[bool], chance: float) -> str:
    """The verdict on two rates of something good."""
    if (change := fmean(new) - fmean(old)) == 0:
        return SAME
    if (fisher(old, new) if change < 0 else fisher(new, old)) > chance:
        return TOO_FEW
    return WORSE if change < 0 else BETTER


def _rates(first: Run, second: Run) -> Iterator[Json]:
    old, new = _outcomes(first), _outcomes(second)
    shared = {row: cells for row in old if (cells := old[row].keys() & new.get(row, {}).keys())}
    for row, cells in shared.items():
        # The totals are few and have the most trials, so they get half of the allowance.
        chance = CHANCE / 2 / sum(is_total == row[0] for is_total, _ in shared)
        pairs = [(old[row][cell], new[row][cell]) for cell in cells]
        judged = [pair for pair in pairs if all(set(side) != {None} for side in pair)]
        if judged:
            sides = [[p for pair in judged for p in pair[at] if p is not None] for at in (0, 1)]
            scores = [f"{sum(side)}/{len(side)}" for side in sides]
            yield row_of(row[1], scores, _moved(sides[0], sides[1], chance))
        sides = [[p is not None for pair in pairs for p in pair[at]] for at in (0, 1)]
        if not all(both := sides[0] + sides[1]):
            scores = [f"{side.count(False)}/{len(side)}" for side in sides]
            verdict = _moved(sides[0], sides[1], chance) if any(both) else UNLIKE
            yield row_of(f"{row[1]}, with no verdict", scores, verdict)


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
        yield row_of(name, [f"{math.exp(fmean(side)):.3g}" for side in sides], verdict)


def _answered(run: Run, stage: str) -> list[bool]:
    kinds = experiments.every(stage)[stage].asks
    asked = [record for kind in kinds for record in run.records.last_attempts(kind, stage)]
    return [record["outcome"] not in UNANSWERED for record in asked]


def _stages(first: Run, second: Run) -> Iterator[Json]:
    old, new = (run.read()["stages"] for run in (first, second))
    for name in (name for name in old if name in new):
        then, now = sides = [_answered(run, name) for run in (first, second)]
        if then and now and not all(then + now):
            verdict = _moved(then, now, CHANCE / len(old))
            if all(then) != all(now) or any(then) != any(now):  # that needs no test
                verdict = WORSE if fmean(now) < fmean(then) else BETTER
            counts = [f"{side.count(False)}/{len(side)}" for side in sides]
            yield row_of(f"{name}, requests with no answer", counts, verdict)
        if (before := old[name]["status"]) != (after := new[name]["status"]):
            # One miss can cross a pass mark, so there the rates decide.
            current = [run for run, s in ((first, old), (second, new)) if not s[name].get("stale")]
            marked = any(_only_below_mark(run, name) for run in current)
            verdict = SEE_RATES if marked else TURNS.get((before, after), UNLIKE)
            yield row_of(f"stage {name}", [before, after], verdict)


def _only_below_mark(run: Run, stage: str) -> bool:
    results = Results(run, stage)
    return bool(results.fact("below_mark") and not results.fact("faulty"))


def _paired(first: Run, second: Run) -> Iterator[Json]:
    others = {experiment.name: records for experiment, records in _by_stage(second)}
    for experiment, records in _by_stage(first):
        yield from experiment.paired(records, others.get(experiment.name, []))


def results(first: Run, second: Run) -> list[Json]:
    """A row for each result that both runs have."""
    return [row for rows in (_stages, _rates, _paired, _speeds) for row in rows(first, second)]


def judged(rows: list[Json]) -> int:
    """How many of the rows reached a verdict."""
    return sum(row["verdict"] in (SAME, WORSE, BETTER, CHANGED) for row in rows)


def left_out(first: Run, second: Run) -> list[str]:
    """The results that only one run has, or that the two measured in different ways."""
    old, new = _outcomes(first), _outcomes(second)
    rows = [row for row in old | new if not old.get(row, {}).keys() & new.get(row, {}).keys()]
    return [name for _, name in rows] + sorted(_timings(first).keys() ^ _timings(second).keys())
