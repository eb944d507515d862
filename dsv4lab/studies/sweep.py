"""Running a sweep: for each value a tree, a restart, needles and cold timings."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import dataclass

from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.serving.diagnosis import Diagnosis
from dsv4lab.studies import advice, cluster, frontier, recall, timing, visits
from dsv4lab.studies.design import Arm
from dsv4lab.studies.progress import Progress
from dsv4lab.studies.series import Series
from dsv4lab.studies.visits import Executor, Observer, Visit, Visited


def run(lab: Lab, design: list[Arm]) -> list[Series]:
    progress = Progress(lab.run.records)

    def observe(record: Json, reused: bool) -> None:
        progress.observe(record, reused)
        if reused:
            lab.observe(record, reused)

    local = contextlib.nullcontext(visits.in_turn)
    with cluster.connected(lab) if lab.profile.ray.address else local as execute:
        return [
            _ArmRun(arm, design[index + 1 :], arm.series(), progress, observe, execute).run()
            for index, arm in enumerate(design)
        ]


@dataclass
class _ArmRun:
    arm: Arm
    later: list[Arm]
    series: Series
    progress: Progress
    observe: Observer
    execute: Executor

    def run(self) -> Series:
        settings, name = self.arm.settings, self.arm.name
        if settings.search == "frontier":
            self._search()
        else:
            grid = [frontier.whole_cell(settings, length) for length in settings.lengths]
            self._expect(len(self.arm.order))
            self._visit(
                *(
                    Visit(name, v, "sweep", grid, False, settings.timing_lengths)
                    for v in self.arm.order
                )
            )
        timed = timing.usable(self.series.timings)
        if self.arm.times_again and timed:
            self._expect(0)
            self._retime(timed[0]["value"], "again", settings.timing_lengths)
            self._confirm()
        return self.series

    def _search(self) -> None:
        """Each step depends on the one before, so a search takes one value at a time."""
        search, timed = frontier.Search(self.arm.settings), self.arm.settings.timing_lengths
        for index, value in enumerate(self.arm.order):
            if (cells := search.cells(value == self.arm.own)) or timed:
                self._expect(len(self.arm.order) - index, search)
                (done,) = self._visit(Visit(self.arm.name, value, "sweep", cells, True, timed))
                search.learn(done.trials)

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

    def _expect(self, points: int, search: frontier.Search | None = None) -> None:
        restarts, requests = self.arm.work(points)
        if search:  # a search asks one whole cell at each open length, and little else
            requests -= Counter(dict.fromkeys(self.arm.settings.lengths, points * self.arm.planned))
            requests += Counter(dict.fromkeys(search.open_lengths, self.arm.planned + points))
        for arm in self.later:
            more_restarts, more_requests = arm.work(len(arm.labs))
            restarts, requests = restarts + more_restarts, requests + more_requests
        self.progress.expect(restarts, requests)

    def _visit(self, *plans: Visit) -> list[Visited]:
        ended = {}
        for plan, done in self.execute(
            [(self.arm.labs[plan.value], plan) for plan in plans], self.observe
        ):
            ended[plan.value] = done
            self._tell(plan, done)
        for plan in plans:  # in the plan's order, whichever ended first
            done = ended[plan.value]
            self.series.trials += done.trials
            self.series.timings += done.timings
            if done.failure:
                self.series.failures[plan.value] = done.failure
        return [ended[plan.value] for plan in plans]

    def _tell(self, plan: Visit, done: Visited) -> None:
        parts = [f"needles {recall.Cell(done.trials).label}".replace("\n", ", ")] * bool(
            done.trials
        )
        for length in plan.timing_lengths:
            timed = timing.blocks(r for r in done.timings if r["target_tokens"] == length)
            parts += [f"TTFT {block.typical_s:.2f} s" for block in timed.values()]
        if done.failure:
            parts.append(f"{done.failure['what']}\n{Diagnosis(**done.failure['diagnosis'])}")
        name = f"{plan.arm} {self.arm.key} {plan.value}".strip()
        phase = f" ({plan.phase})" * (plan.phase != "sweep")
        self.progress.restarts = max(self.progress.restarts - 1, 0)
        self.progress.show(f"{name}{phase}: {', '.join(parts)}")
