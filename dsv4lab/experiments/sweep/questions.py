"""What a sweep asks at one value, under one start of the server."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsv4lab.experiments import needle, prefill, stats
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.lab import Lab


@dataclass(frozen=True)
class Questions:
    """Needles by cell, and then cold timings."""

    cells: list[list[needle.Trial]] = field(default_factory=list)
    timing_lengths: list[int] = field(default_factory=list)
    phase: str = stats.SWEEP
    stop_at_miss: bool = False  # a cell ends at its first trial that does not pass

    def ask(self, lab: Lab) -> Iterator[Any]:
        """Yield the record of each needle and timing."""
        for cell in self.cells:
            for trial in cell:
                record = needle.ask(lab, trial)
                yield record
                if self.stop_at_miss and record["outcome"] != "pass":
                    break
        settings = SweepSettings.of(lab.profile)
        take_timing = prefill.behind if settings.timing == "isolation" else prefill.cold
        for length in self.timing_lengths:
            warm_up = functools.partial(prefill.warm_up, lab, length)
            for repeat in range(settings.timing_repeats):
                question = {"target_tokens": length, "phase": self.phase, "repeat": repeat}
                yield take_timing(lab, question, warm_up)
