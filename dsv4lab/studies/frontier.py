"""The search for the smallest value that passes every trial at each length.

It climbs through the values, one restart each for all lengths together. A cell ends at its first
miss, so a value that is too small costs about one request a length. Every value below the frontier
has shown a miss or is reported as undecided, which makes the result the full grid's even where
recall is not monotonic.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from dsv4lab.files import Json
from dsv4lab.probes.needle import Trial
from dsv4lab.profile.schema import Sweep
from dsv4lab.studies import recall


def whole_cell(settings: Sweep, length: int) -> list[Trial]:
    places = itertools.product(settings.depths, range(settings.repeats))
    return [Trial(length, depth, repeat) for depth, repeat in places]


@dataclass
class Search:
    settings: Sweep
    misses: list[Trial] = field(default_factory=list)
    settled: set[int] = field(default_factory=set)
    to_check: set[int] = field(default_factory=set)  # settled at the value before this one

    @property
    def open_lengths(self) -> list[int]:
        """A timed length stays open, since a faster value there has to pass as well."""
        timed = self.settings.timing_lengths
        return [n for n in self.settings.lengths if n not in self.settled or n in timed]

    def cells(self, is_own: bool) -> list[list[Trial]]:
        """What to ask at the next value. Nothing, when that value is not worth a restart."""
        whole = [self._hardest_first(length) for length in self.open_lengths]
        if not whole and not is_own:
            return []
        # One hard trial just above a boundary shows whether it holds there.
        checked = (self.settled if is_own else self.to_check) - set(self.open_lengths)
        return [self._hardest_first(length)[:1] for length in sorted(checked)] + whole

    def learn(self, trials: list[Json]) -> None:
        self.misses += [
            Trial(trial["target_tokens"], trial["depth"], trial["repeat"])
            for trial in trials
            if trial["outcome"] == "wrong"
        ]
        planned = len(self.settings.depths) * self.settings.repeats
        cells = recall.cells(trials, "target_tokens")
        self.to_check = {n for (n,), cell in cells.items() if cell.clean(planned)} - self.settled
        self.settled |= self.to_check

    def _hardest_first(self, length: int) -> list[Trial]:
        """First what missed last at this length, then at others, then the depths that did."""

        def hardness(trial: Trial) -> tuple[int, int, int]:
            same = alike = deep = 0
            for recency, miss in enumerate(self.misses, 1):
                same = recency if miss == trial else same
                alike = (
                    recency if (miss.depth, miss.repeat) == (trial.depth, trial.repeat) else alike
                )
                deep += miss.depth == trial.depth
            return same, alike, deep

        return sorted(whole_cell(self.settings, length), key=hardness, reverse=True)
