"""One value of a sweep by itself, for scripts/bench_frontier.py."""

from typing import NamedTuple

from dsv4lab.experiments.needle import Trial
from dsv4lab.experiments.sweep.questions import Questions
from dsv4lab.lab import Lab, Observer


class Point(NamedTuple):
    arm: str
    value: str
    cells: list[list[Trial]]


def measure(lab: Lab, point: Point, observe: Observer) -> None:
    labels = {"arm": point.arm, "value": point.value}
    list(Questions(point.cells).ask(lab.target(labels, observe=observe)))
