"""The search for the smallest value that passes every trial at each length."""

from collections import Counter
from dataclasses import dataclass, field

from dsv4lab.experiments import stats
from dsv4lab.experiments.needle import Trial
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.sweep.design import cell_size, whole_cell
from dsv4lab.experiments.sweep.stage import SweepSettings


@dataclass
class FrontierSearch:
    """The search climbs through the values, with one restart each for all lengths together.

    A cell ends at its first miss, so a value that is too small costs about one request a length.
    Every value below the frontier has shown a miss or is reported as undecided. So the result is
    the full grid's, even where recall is not monotonic.
    """

    settings: SweepSettings
    misses: list[Trial] = field(default_factory=list)
    settled: set[int] = field(default_factory=set)  # the lengths at which some value has passed
    just_settled: set[int] = field(default_factory=set)  # at the value before this one

    @property
    def open_lengths(self) -> list[int]:
        """The lengths still to ask. A timed one stays, since a faster value must pass too."""
        return [
            length
            for length in self.settings.lengths
            if length not in self.settled or length in self.settings.timing_lengths
        ]

    def cells(self, is_default: bool) -> list[list[Trial]]:
        """The cells to ask at the next value. There are none when it is not worth a restart."""
        # The model's own value is the one to use wherever it passes, so it gets every length.
        lengths = self.settings.lengths if is_default else self.open_lengths
        if not lengths:
            return []
        # One hard trial just above a boundary shows whether it holds there.
        to_check = sorted(self.just_settled - set(lengths))
        single_trials = [self._hardest_first(length)[:1] for length in to_check]
        return single_trials + [self._hardest_first(length) for length in lengths]

    def learn(self, trials: list[NeedleRecord]) -> None:
        """Take in the answers at one value."""
        for trial in trials:
            if trial["outcome"] == "wrong":
                self.misses.append(Trial(trial["target_tokens"], trial["depth"], trial["repeat"]))
        cells = stats.cells(trials, "target_tokens")
        planned = cell_size(self.settings)
        passed = {length for (length,), cell in cells.items() if cell.clean(planned)}
        self.just_settled = passed - self.settled
        self.settled |= passed

    def _hardest_first(self, length: int) -> list[Trial]:
        """Sort a cell's trials, so that those most like the latest misses come first."""
        last_miss = {}
        last_miss_at_any_length = {}
        for number, miss in enumerate(self.misses, 1):
            last_miss[miss] = number
            last_miss_at_any_length[miss.depth, miss.repeat] = number
        misses_by_depth = Counter(miss.depth for miss in self.misses)

        def hardness(trial: Trial) -> tuple[int, int, int]:
            return (
                last_miss.get(trial, 0),
                last_miss_at_any_length.get((trial.depth, trial.repeat), 0),
                misses_by_depth[trial.depth],
            )

        return sorted(whole_cell(self.settings, length), key=hardness, reverse=True)
