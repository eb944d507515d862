"""Two runs of one task, case by case.

Of 1,006 cases, say that 6 turn from right to wrong, and none the other way. The scores differ by
only 0.6 points. But chance would turn all six the same way only 1 time in 64, so it is a
regression. That is McNemar's exact test: only the cases that turned count.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from dsv4lab.base.files import Json
from dsv4lab.experiments import row_of, stats
from dsv4lab.experiments.accuracy.records import EvalCase, Evaluation

CHANCE = 0.025  # in each direction
WIDEST_CHANGE = 0.05  # "no difference" needs an interval that rules a larger one out
Outcomes = dict[tuple[str, str], bool]  # whether each case was right, by its task and prompt


def cases_of(records: list[Any], evaluation: Evaluation) -> list[EvalCase]:
    return [r for r in records if r["kind"] == "eval_case" and r["batch"] == evaluation["batch"]]


def outcomes(cases: Iterable[EvalCase]) -> Outcomes:
    judged = (case for case in cases if case["outcome"] != "done")
    return {(case["task"], case["prompt"]): case["outcome"] == "pass" for case in judged}


def latest_outcomes(records: list[Any]) -> Outcomes:
    """The outcomes of each task's last evaluation under the run's own settings."""
    by_task: dict[str, list[EvalCase]] = {}
    for record in records:
        is_evaluation = record["kind"] == "lm_eval" and record["outcome"] == "done"
        if is_evaluation and not record.get("settings"):
            for (task,), cases in stats.grouped(cases_of(records, record), "task").items():
                by_task[task] = cases
    return outcomes(case for cases in by_task.values() for case in cases)


class Turns(NamedTuple):
    """What became of the cases that two runs share."""

    tasks: list[str]
    shared: int
    right_before: int
    lost: int
    won: int

    @property
    def change(self) -> float:
        return (self.won - self.lost) / self.shared

    @property
    def margin(self) -> float:
        # One more turned case is assumed, so that a few identical cases prove nothing.
        return stats.Z95 * math.sqrt(self.lost + self.won + 1) / self.shared

    @property
    def verdict(self) -> str:
        if stats.chance(max(self.lost, self.won), self.lost + self.won, 0.5) <= CHANCE:
            return stats.WORSE if self.lost > self.won else stats.BETTER
        return stats.SAME if abs(self.change) + self.margin <= WIDEST_CHANGE else stats.TOO_FEW

    def row(self) -> Json:
        """A row of `compare`."""
        name = self.tasks[0] if len(self.tasks) == 1 else f"{len(self.tasks)} tasks"
        right_now = self.right_before - self.lost + self.won
        scores = [f"{self.right_before}/{self.shared}", f"{right_now}/{self.shared}"]
        what = f"{name}, case by case ({self.lost} lost, {self.won} won)"
        low = max(self.change - self.margin, -1)
        high = min(self.change + self.margin, 1)
        row = row_of(what, scores, self.verdict)
        row["size"] = f"{100 * self.change:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
        if self.verdict == stats.TOO_FEW:
            row["needs"] = "more cases in both runs"
        row.update(lost=self.lost, won=self.won, change=self.change, interval=[low, high])
        return row


def turns(old: Outcomes, new: Outcomes) -> Turns | None:
    """None if the two have no case in common."""
    shared = [case for case in old if case in new]
    if not shared:
        return None
    return Turns(
        tasks=sorted({task for task, _ in shared}),
        shared=len(shared),
        right_before=sum(old[case] for case in shared),
        lost=sum(old[case] and not new[case] for case in shared),
        won=sum(new[case] and not old[case] for case in shared),
    )
