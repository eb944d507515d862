"""One value of a sweep under one start of the server. This is what a Ray task runs too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dsv4lab.files import Json
from dsv4lab.lab import Lab, capture
from dsv4lab.probes import isolation, needle, prefill
from dsv4lab.probes.needle import Trial
from dsv4lab.serving.launch import ServerFailed

Observer = Callable[[Json, bool], None]


@dataclass(frozen=True)
class Visit:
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


# Makes the visits, and gives each back as it ends.
Executor = Callable[[list[tuple[Lab, Visit]], Observer], Iterator[tuple[Visit, Visited]]]


def visit(lab: Lab, plan: Visit, observe: Observer) -> Visited:
    """A server that fails to start, or keeps dying, is a result like any other."""
    labels = {"arm": plan.arm, "value": plan.value}
    target = lab.target(labels, fresh=plan.phase != "sweep", observe=observe)
    wording, settings = lab.profile.needle, lab.profile.topk_sweep
    timed = isolation.behind if settings.timing == "isolation" else prefill.cold
    done = Visited()
    try:
        for cell in plan.cells:
            for trial in cell:
                done.trials.append(needle.ask(target, wording, trial))
                if plan.stop_at_miss and done.trials[-1]["outcome"] != "pass":
                    break
        for length in plan.timing_lengths:
            with prefill.warmed(target, wording, length):
                for repeat in range(settings.timing_repeats):
                    question = {"target_tokens": length, "phase": plan.phase, "repeat": repeat}
                    done.timings.append(timed(target, wording, question))
    except ServerFailed as error:
        done.failure = capture(error)
    return done


def in_turn(work: list[tuple[Lab, Visit]], observe: Observer) -> Iterator[tuple[Visit, Visited]]:
    for lab, plan in work:
        yield plan, visit(lab, plan, observe)
