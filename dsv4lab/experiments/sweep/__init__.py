"""A sweep of one setting: for each value a tree, a restart, needles and cold timings."""

import contextlib
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say, seconds_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments import Beside, Experiment, needle, prefill, register, stats
from dsv4lab.experiments.sweep import analysis, points
from dsv4lab.experiments.sweep.analysis import Series, conclude
from dsv4lab.experiments.sweep.design import Arm, FrontierSearch, arms, whole_cell
from dsv4lab.experiments.sweep.exhibits import show, trials
from dsv4lab.experiments.sweep.points import Executor, Point, PointResult
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.records import Records, SizedRequest
from dsv4lab.server.diagnosis import Diagnosis

__all__ = ["arms", "conclude", "measure", "run", "show", "trials"]
REPORT_EVERY_S = 30
# Of a published study's rows
NEEDLE_COLUMNS = ("value", "target_tokens", "depth", "outcome", "seconds", "answer")
TIMING_COLUMNS = ("value", "target_tokens", "prompt_tokens", "ttft_s")


def measure(lab: Lab) -> list[Series]:
    """Run the profile's sweep. Each arm's results include the needles of its earlier sweeps."""
    design = arms(lab)
    return [_with_earlier(arm, found) for arm, found in zip(design, run(lab, design), strict=True)]


def run(lab: Lab, design: list[Arm]) -> list[Series]:
    progress, local = Progress(lab.run.records), contextlib.nullcontext(points.in_turn)
    with points.on_ray(lab) if lab.profile.ray.address else local as execute:
        return [
            _ArmRun(arm, design[index + 1 :], arm.series(), progress, execute).run()
            for index, arm in enumerate(design)
        ]


def _with_earlier(arm: Arm, series: Series) -> Series:
    base, found = arm.labs[arm.baseline], {trial["id"]: trial for trial in series.trials}
    records = base.run.records.last_attempts("needle", base.stage)
    for value in dict.fromkeys(r["value"] for r in records if r.get("arm") == arm.name):
        with contextlib.suppress(BadInput):  # a value of another key
            lab = arm.labs.get(value) or base.at({arm.path: value})
            earlier = needle.answered(lab.target({"arm": arm.name, "value": value}))
            found |= {trial["id"]: trial for trial in earlier}
    values = list(dict.fromkeys([*series.values, *(trial["value"] for trial in found.values())]))
    with contextlib.suppress(ValueError):
        values = sorted(values, key=float)
    lengths = sorted({*series.lengths, *(trial["target_tokens"] for trial in found.values())})
    return replace(series, values=values, lengths=lengths, trials=list(found.values()))


class Progress:
    """A running estimate of the time that a sweep has left."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.restarts = 0
        self.requests: Counter[int] = Counter()
        self.seconds: dict[int, list[float]] = defaultdict(list)
        self.shown = time.monotonic()

    def observe(self, record: SizedRequest, reused: bool) -> None:
        length = record["target_tokens"]
        self.seconds[length].append(record["seconds"])
        self.requests[length] = max(self.requests[length] - 1, 0)
        if not reused and time.monotonic() - self.shown > REPORT_EVERY_S:
            self.show(f"  {record['kind']} at {length:,} tokens: {record['outcome']}")

    def left_s(self) -> float | None:
        """The seconds left. A length not yet seen is scaled from the nearest one that was."""
        if not self.seconds:
            return None
        starts = [launch["seconds"] for launch in self.records.of("launch")]
        left = self.restarts * fmean(starts or [0])
        for length, count in self.requests.items():
            seen = min(self.seconds, key=lambda known: abs(known - length))
            left += count * fmean(self.seconds[seen]) * length / seen
        return left

    def show(self, line: str) -> None:
        left_s = self.left_s()
        print(f"{line} (about {seconds_label(left_s)} left)" if left_s else line)
        self.shown = time.monotonic()


@dataclass
class _ArmRun:
    arm: Arm
    later: list[Arm]
    series: Series
    progress: Progress
    execute: Executor

    def run(self) -> Series:
        settings, name = self.arm.settings, self.arm.name
        if settings.search == "frontier":
            self._search()
        else:
            grid = [whole_cell(settings, length) for length in settings.lengths]
            self._expect(len(self.arm.order))
            lengths = settings.timing_lengths
            self._measure(*(Point(name, v, "sweep", grid, False, lengths) for v in self.arm.order))
        timed = stats.usable(self.series.timings)
        if self.arm.times_again and timed:
            self._expect(0)
            self._retime(timed[0]["value"], "again", settings.timing_lengths)
            self._confirm()
        return self.series

    def _search(self) -> None:
        """Take one value at a time, since each step depends on the one before."""
        search, timed = FrontierSearch(self.arm.settings), self.arm.settings.timing_lengths
        for index, value in enumerate(self.arm.order):
            if (cells := search.cells(value == self.arm.own)) or timed:
                self._expect(len(self.arm.order) - index, search)
                (done,) = self._measure(Point(self.arm.name, value, "sweep", cells, True, timed))
                search.learn(done.trials)

    def _confirm(self) -> None:
        """Winners and their rivals take turns, in an order that cancels a steady drift."""
        contests = analysis.contests(self.series)
        for turn in range(self.arm.settings.confirm_restarts):
            values = sorted({value for _, *pair in contests for value in pair})
            lengths = sorted({length for length, *_ in contests})
            for value in values[:: -1 if turn % 2 else 1]:
                self._retime(value, f"confirm {turn + 1}", lengths)
            contests = {c for c in contests if not stats.lost_a_turn(*self.series.turns(*c))}

    def _retime(self, value: str, phase: str, lengths: list[int]) -> None:
        self._measure(Point(self.arm.name, value, phase, timing_lengths=lengths))

    def _expect(self, values: int, search: FrontierSearch | None = None) -> None:
        restarts, requests = self.arm.work(values)
        if search:  # a search asks one whole cell at each open length, and little else
            requests -= Counter(dict.fromkeys(self.arm.settings.lengths, values * self.arm.planned))
            requests += Counter(dict.fromkeys(search.open_lengths, self.arm.planned + values))
        for arm in self.later:
            more_restarts, more_requests = arm.work(len(arm.labs))
            restarts, requests = restarts + more_restarts, requests + more_requests
        self.progress.restarts, self.progress.requests = restarts, requests

    def _measure(self, *plans: Point) -> list[PointResult]:
        ended, work = {}, [(self.arm.labs[plan.value], plan) for plan in plans]
        for plan, done in self.execute(work, self.progress.observe):
            ended[plan.value] = done
            self._tell(plan, done)
        for plan in plans:  # in the plan's order, whichever ended first
            done = ended[plan.value]
            self.series.trials += done.trials
            self.series.timings += done.timings
            if done.failure:
                self.series.failures[plan.value] = done.failure
        return [ended[plan.value] for plan in plans]

    def _tell(self, plan: Point, done: PointResult) -> None:
        score = stats.Cell(done.trials).label.replace("\n", ", ")
        parts = [f"needles {score}"] if done.trials else []
        for length in plan.timing_lengths:
            timed = stats.blocks(r for r in done.timings if r["target_tokens"] == length)
            parts += [f"TTFT {block.typical_s:.2f} s" for block in timed.values()]
        if done.failure:
            parts.append(f"{done.failure['what']}\n{Diagnosis(**done.failure['diagnosis'])}")
        name = f"{plan.arm} {self.arm.key} {plan.value}".strip()
        phase = "" if plan.phase == "sweep" else f" ({plan.phase})"
        self.progress.restarts = max(self.progress.restarts - 1, 0)
        self.progress.show(f"{name}{phase}: {', '.join(parts)}")


def published_series(study: Json) -> list[Series]:
    """A published study's arms, in the shape of measured ones."""

    def records(kind: str, names: tuple[str, ...], rows: list[Any], **same: Any) -> list[Any]:
        shared = {"kind": kind, "arm": name, **same}
        return [
            dict(zip(names, row, strict=True)) | shared | {"value": str(row[0])} for row in rows
        ]

    results = []
    for name, arm in study.get("arms", {}).items():
        found = records(
            "needle", NEEDLE_COLUMNS, arm["needles"], key=arm["key"], repeat=0, error=None
        )
        values = sorted({trial["value"] for trial in found}, key=int)
        lengths = sorted({trial["target_tokens"] for trial in found})
        series = Series(name, "index_topk", values, lengths, str(study["own_topk"]), trials=found)
        series.timings = records(
            "prefill", TIMING_COLUMNS, arm.get("timings", []), phase="sweep", time=0
        )
        if "profiled" in arm:
            text = (
                "The baseline, {value}, comes from an earlier run with a profiler attached, "
                "which may have slowed it."
            )
            series.notes.append(say(text, value=arm["profiled"]))
        results.append(series)
    return results


def _published(lab: Lab, study: Json) -> Conclusion | None:
    if not (results := published_series(study)):
        return None
    lab.backend.store(*(dict(r) for series in results for r in (*series.trials, *series.timings)))
    show(lab, results)
    return conclude(results)


def _workload(profile: Profile) -> Sentence:
    sweep, text = profile.topk_sweep, "needles at {lengths} tokens, {count} a cell"
    return say(text, lengths=lengths_label(sweep.lengths), count=len(sweep.depths) * sweep.repeats)


def _no_sweep(profile: Profile) -> str | None:
    if not profile.launches:
        return "A sweep restarts the server, and this one was started by someone else."
    return None if profile.topk_sweep.values else "The profile sets no topk_sweep.values."


register(
    Experiment(
        "09",
        "topk_sweep",
        "Sweep",
        _no_sweep,
        default_profile="mini",
        outlives_its_server=True,
        place=10,
        published=_published,
        beside=Beside("dsw", "coverage", _workload),
        asks=("needle",),
        verdicts=needle.verdicts,
        durations=prefill.durations,
    )
)
