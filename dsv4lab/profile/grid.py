"""The settings of an experiment that asks at each length and depth."""

from typing import Self

from pydantic import model_validator

from dsv4lab.profile.fields import Depths, Lengths, Positive
from dsv4lab.profile.sections import ExperimentSettings, Prompts, Recalled

MAX_GRID_TRIALS = 100_000


class Grid(ExperimentSettings):
    """Lengths by depths, with `repeats` trials in each cell."""

    lengths: Recalled[Prompts[Lengths]] = []
    depths: Depths = [0.0, 0.5, 1.0]
    repeats: Positive = 1

    @property
    def trials(self) -> int:
        return len(self.lengths) * len(self.depths) * self.repeats

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.trials > MAX_GRID_TRIALS:
            raise ValueError(f"{self.trials:,} trials is over the limit of {MAX_GRID_TRIALS:,}")
        return self
