"""Running a sweep: for each value a tree, a restart, needles and cold timings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from dsv4lab.files import Json
from dsv4lab.lab import Lab, capture
from dsv4lab.probes import isolation, needle, prefill
from dsv4lab.probes.needle import Trial
from dsv4lab.probes.target import Target
from dsv4lab.serving.launch import ServerFailed
from dsv4lab.studies import advice, frontier, recall, timing
from dsv4lab.studies.design import Arm
from dsv4lab.studies.progress import Progress
from dsv4lab.studies.series import Series


@dataclass(frozen=True)
class Visit:
    """What is asked of one value under one start of the server."""

    arm: str
    value: str
    phase: str = "sweep"
    cells: list[list[Trial]] = field(default_factory=list)
    stop_at_miss: bool = False
    timing_lengths: list[int] = field(default_factory=list)


@dataclass
class Visited:
    trials: list[Json] = field(default_factory=list)
    timings: list[Json] = field(default_factory=list)
    failure: Json | None = None


def visit(lab: Lab, plan: Visit, observe: Callable[[Json, bool], None]) -> Visited:
    """A server that fails to start, or keeps dying, is a result like any other."""
    labels = {"arm": plan.arm, "value": plan.value}
    target = lab.target(labels, fresh=plan.phase != "sweep", observe=observe)
    done = Visited()
    try:
        for cell in plan.cells:
            for trial in cell:
                done.trials.append(needle.ask(target, lab.profile.needle, trial))
                if plan.stop_at_miss and done.trials[-1]["outcome"] != "pass":
                    break
        for length in plan.timing_lengths:
            for repeat in range(lab.profile.topk_sweep.timing_repeats):
                question = {"target_tokens": length, "phase": plan.phase, "repeat": repeat}
                done.timings.append(_time(lab, target, question))
    except ServerFailed as error:
        done.failure = capture(error)
    return done


def _time(lab: Lab, target: Target, question: Json) -> Json:
    wording, kind = lab.profile.needle, lab.profile.topk_sweep.timing
    if not target.stored(kind, question):
        prefill.warm_up(target, wording, question["target_tokens"])
    return (isolation.behind if kind == "isolation" else prefill.cold)(target, wording, question)


def run(lab: Lab, design: list[Arm]) -> list[Series]:
    progress = Progress(lab.run.records)

    def observe(record: Json, reused: bool) -> None:
        progress.observe(record, reused)
        if reused:
            lab.observe(record, reused)

    return [
        _ArmRun(arm, design[index + 1 :], arm.series(), progress, observe).run()
        for index, arm in enumerate(design)
    ]


@dataclass
class _ArmRun:
    arm: Arm
    later: list[Arm]
    series: Series
    progress: Progress
    observe: Callable[[Json, bool], None]

    def run(self) -> Series:
        settings = self.arm.settings
        search = frontier.Search(settings) if settings.search == "frontier" else None
        grid = [frontier.whole_cell(settings, length) for length in settings.lengths]
        for index, value in enumerate(self.arm.order):
            cells = search.cells(value == self.arm.own) if search else grid
            if cells or settings.timing_lengths:
                self._expect(len(self.arm.order) - index, search)
                plan = Visit(
                    self.arm.name, value, "sweep", cells, bool(search), settings.timing_lengths
                )
                trials = self._visit(plan).trials
                if search:
                    search.learn(trials)
        timed = timing.usable(self.series.timings)
        if self.arm.times_again and timed:
            self._expect(0, None)
            self._retime(timed[0]["value"], "again", settings.timing_lengths)
            self._confirm()
        return self.series

    def _confirm(self) -> None:
        """Winners and their rivals take turns, in an order that cancels a steady drift."""
        contests = advice.contests(self.series)
        for turn in range(self.arm.settings.confirm_restarts):
            values = sorted({value for _, *pair in contests for value in pair})
            lengths = sorted({length for length, *_ in contests})
            for value in values[:: -1 if turn % 2 else 1]:
                self._retime(value, f"confirm {turn + 1}", lengths)
            contests = {c for c in contests if not timing.lost_a_turn(*self.series.turns(*c))}

    def _retime(self, value: str, phase: str, lengths: list[int]) -> None:
        self._visit(Visit(self.arm.name, value, phase, timing_lengths=lengths))

    def _expect(self, points: int, search: frontier.Search | None) -> None:
        restarts, requests = self.arm.work(points)
        if search:  # a search asks one whole cell at each open length, and little else
            requests -= Counter(dict.fromkeys(self.arm.settings.lengths, points * self.arm.planned))
            requests += Counter(dict.fromkeys(search.open_lengths, self.arm.planned + points))
        for arm in self.later:
            more_restarts, more_requests = arm.work(len(arm.labs))
            restarts, requests = restarts + more_restarts, requests + more_requests
        self.progress.expect(restarts - 1, requests)

    def _visit(self, plan: Visit) -> Visited:
        done = visit(self.arm.labs[plan.value], plan, self.observe)
        self.series.trials += done.trials
        self.series.timings += done.timings
        parts = [f"needles {recall.Cell(done.trials).label}".replace("\n", ", ")] * bool(
            done.trials
        )
        parts += [
            f"TTFT {block.typical_s:.2f} s"
            for n in plan.timing_lengths
            for block in timing.blocks(r for r in done.timings if r["target_tokens"] == n).values()
        ]
        if done.failure:
            self.series.failures[plan.value] = done.failure
            parts.append(f"{done.failure['what']} Cause: {done.failure['diagnosis']['kind']}")
        name = f"{plan.arm} {self.arm.key} {plan.value}".strip()
        phase = f" ({plan.phase})" * (plan.phase != "sweep")
        self.progress.show(f"{name}{phase}: {', '.join(parts)}")
        return done
