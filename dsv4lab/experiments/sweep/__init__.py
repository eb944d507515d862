"""A sweep of one setting: for each value a tree, a restart, needles and cold timings."""

import contextlib
import time
from collections import Counter, defaultdict
from dataclasses import replace
from statistics import fmean
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say, seconds_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.sweep import analysis, points
from dsv4lab.experiments.sweep.analysis import conclude
from dsv4lab.experiments.sweep.design import Arm, FrontierSearch, arms, cell_size, whole_cell
from dsv4lab.experiments.sweep.exhibits import show, trials
from dsv4lab.experiments.sweep.points import Executor, Point
from dsv4lab.experiments.sweep.series import TEXT, Series
from dsv4lab.lab import Lab
from dsv4lab.runs.records import UNJUDGED, SizedRequest
from dsv4lab.tools.diagnosis import Diagnosis

__all__ = [
    "TEXT",
    "arms",
    "conclude",
    "measure",
    "run",
    "show",
    "trials",
]
REPORT_EVERY_S = 30
# Of a published study's rows
NEEDLE_COLUMNS = ("value", "target_tokens", "depth", "outcome", "seconds", "answer")
TIMING_COLUMNS = ("value", "target_tokens", "prompt_tokens", "ttft_s")


def measure(lab: Lab) -> list[Series]:
    """Run the profile's sweep. Each arm's results include the needles of its earlier sweeps."""
    design = arms(lab)
    return [_with_earlier(arm, found) for arm, found in zip(design, run(lab, design), strict=True)]


def run(lab: Lab, design: list[Arm]) -> list[Series]:
    """Run these arms, one after another."""
    with points.executor(lab) as execute:
        runner = _Runner(lab, execute)
        return [runner.run(arm, design[index + 1 :]) for index, arm in enumerate(design)]


def _with_earlier(arm: Arm, series: Series) -> Series:
    base, found = arm.labs[arm.baseline], {trial["id"]: trial for trial in series.trials}
    records = base.run.records.last_attempts("needle", base.stage)
    for value in dict.fromkeys(r["value"] for r in records if r.get("arm") == arm.name):
        with contextlib.suppress(BadInput):  # a value of another key
            lab = arm.labs.get(value) or base.at({arm.path: value})
            earlier = needle.answered(lab.target({"arm": arm.name, "value": value}))
            # This sweep does not ask those again, so one that got no answer could never be settled.
            found |= {t["id"]: t for t in earlier if t["outcome"] not in UNJUDGED}
    values = list(dict.fromkeys([*series.values, *(trial["value"] for trial in found.values())]))
    with contextlib.suppress(ValueError):
        values = sorted(values, key=float)
    lengths = sorted({*series.lengths, *(trial["target_tokens"] for trial in found.values())})
    return replace(series, values=values, lengths=lengths, trials=list(found.values()))


class _Runner:
    """Runs one arm after another, and prints each result with an estimate of the time left."""

    def __init__(self, lab: Lab, execute: Executor) -> None:
        self.records, self.execute = lab.run.records, execute
        self.restarts, self.requests = 0, Counter[int]()  # still to come. Requests are by length
        self.seconds: dict[int, list[float]] = defaultdict(list)  # that requests took, by length
        self.printed = time.monotonic()

    def run(self, arm: Arm, later: list[Arm]) -> Series:
        self.arm, self.later, settings = arm, later, arm.settings
        values, lengths, timed = list(arm.labs), settings.lengths, settings.timing_lengths
        self.series = Series(arm.name, arm.key, values, lengths, arm.own, cell_size(settings))
        if arm.engine:
            self.series.engine = arm.engine
            with arm.labs[arm.baseline].run.editing() as info:
                info.setdefault("arms", {})[arm.name] = arm.engine
        if settings.search == "frontier":
            self._search(values)
        else:  # it starts with the profile's value, whose server may be up
            order = sorted(values, key=lambda value: value != arm.baseline)
            grid = [whole_cell(settings, length) for length in lengths]
            self._expect(len(values))
            self._measure(*(Point(arm.name, value, "sweep", grid, timed) for value in order))
        if arm.times_again and (usable := stats.usable(self.series.timings)):
            self._expect(0)
            self._measure(Point(arm.name, usable[0]["value"], "again", [], timed))
            self._confirm()
        return self.series

    def _search(self, values: list[str]) -> None:
        """Search for the frontier, one value at a time. Each step depends on the one before."""
        search, timed = FrontierSearch(self.arm.settings), self.arm.settings.timing_lengths
        for index, value in enumerate(values):
            if (cells := search.cells(value == self.arm.own)) or timed:
                self._expect(len(values) - index, search.open_lengths)
                point = Point(self.arm.name, value, "sweep", cells, timed, stop_at_miss=True)
                search.learn(self._measure(point)[value].trials)

    def _confirm(self) -> None:
        """Time the winners and their rivals again. The order of turns cancels a steady drift."""
        contests = set(analysis.contests(self.series))
        for turn in range(self.arm.settings.confirm_restarts):
            values = {value for _, *pair in contests for value in pair}
            lengths = sorted({length for length, *_ in contests})
            for value in sorted(values, reverse=turn % 2 == 1):
                self._measure(Point(self.arm.name, value, f"confirm {turn + 1}", [], lengths))
            contests = {c for c in contests if not stats.lost_a_turn(*self.series.turns(*c))}

    def _measure(self, *plans: Point) -> dict[str, Point]:
        """Measure points, add them to the series, and return them by value."""
        ended, work = {}, [(self.arm.labs[plan.value], plan) for plan in plans]
        for done in self.execute(work, self._observe):
            ended[done.value], self.restarts = done, max(self.restarts - 1, 0)
            self._print(_line(self.arm, done))
        for done in (ended[plan.value] for plan in plans):  # in the plan's order
            self.series.trials += done.trials
            self.series.timings += done.timings
            if done.failure:
                self.series.failures[done.value] = done.failure
        return ended

    def _expect(self, values: int, open_lengths: list[int] | None = None) -> None:
        """Count the work that is left: so many values of this arm, and all the later arms."""
        self.restarts, self.requests = self.arm.work(values, open_lengths)
        for restarts, requests in (arm.work(len(arm.labs)) for arm in self.later):
            self.restarts, self.requests = self.restarts + restarts, self.requests + requests

    def _observe(self, record: SizedRequest, reused: bool) -> None:
        length = record["target_tokens"]
        self.seconds[length].append(record["seconds"])
        self.requests[length] = max(self.requests[length] - 1, 0)
        if not reused and time.monotonic() - self.printed > REPORT_EVERY_S:
            self._print(f"  {record['kind']} at {length:,} tokens: {record['outcome']}")

    def _print(self, line: str) -> None:
        """Print with the time left. A length not yet seen is scaled from the nearest that was."""
        left_s = 0.0
        if self.seconds:
            left_s = self.restarts * fmean([r["seconds"] for r in self.records.of("launch")] or [0])
            for length, count in self.requests.items():
                seen = min(self.seconds, key=lambda known: abs(known - length))
                left_s += count * fmean(self.seconds[seen]) * length / seen
        print(f"{line} (about {seconds_label(left_s)} left)" if left_s else line)
        self.printed = time.monotonic()


def _line(arm: Arm, done: Point) -> str:
    score = stats.Cell(done.trials).label.replace("\n", ", ")
    parts = [f"needles {score}"] if done.trials else []
    for timings in stats.grouped(done.timings, "target_tokens").values():
        parts += [f"TTFT {block.typical_s:.2f} s" for block in stats.blocks(timings).values()]
    if done.failure:
        parts.append(f"{done.failure['what']}\n{Diagnosis(**done.failure['diagnosis'])}")
    phase = "" if done.phase == "sweep" else f" ({done.phase})"
    return f"{arm.name} {arm.key} {done.value}{phase}: {', '.join(parts)}".lstrip()


def published_series(study: Json) -> list[Series]:
    """A published study's arms, in the shape of measured ones."""

    def records(kind: str, names: tuple[str, ...], rows: list[Any], **same: Any) -> list[Any]:
        same.update(kind=kind, arm=name)
        return [dict(zip(names, row, strict=True), value=str(row[0]), **same) for row in rows]

    results, own = [], str(study["own_topk"]) if "own_topk" in study else None
    for name, arm in study.get("arms", {}).items():
        needles, timings = arm["needles"], arm.get("timings", [])
        found = records("needle", NEEDLE_COLUMNS, needles, key=arm["key"], repeat=0, error=None)
        values = sorted({trial["value"] for trial in found}, key=int)
        lengths = sorted({trial["target_tokens"] for trial in found})
        series = Series(name, "index_topk", values, lengths, own, trials=found)
        series.timings = records("prefill", TIMING_COLUMNS, timings, phase="sweep", time=0)
        if "profiled" in arm:
            series.notes.append(
                say(
                    "The baseline, {value}, comes from an earlier run with a profiler "
                    "attached, which may have slowed it.",
                    value=arm["profiled"],
                )
            )
        results.append(series)
    return results


def published(lab: Lab, study: Json) -> Conclusion | None:
    if not (results := published_series(study)):
        return None
    lab.backend.store(*(dict(r) for series in results for r in (*series.trials, *series.timings)))
    show(lab, results)
    return conclude(results)
