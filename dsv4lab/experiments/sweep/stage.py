"""The settings of the sweep, and its place in a run."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.experiments import Experiment, deferred
from dsv4lab.model import TOPK
from dsv4lab.profile import Profile
from dsv4lab.profile.fields import Changes, Count, Lengths, Listed, Loose, Positive, Text, distinct
from dsv4lab.profile.grid import MAX_GRID_TRIALS, Grid
from dsv4lab.profile.sections import ExperimentSettings, Local, Mark, Neutral, NullRemoves, Prompts
from dsv4lab.server import launcher


class SweepSettings(Grid):
    section = "topk_sweep"

    key: Text = TOPK
    values: Annotated[list[Loose], Listed, AfterValidator(distinct), Field(max_length=64)] = []
    search: Literal["grid", "frontier"] = "grid"
    timing: Literal["prefill", "isolation"] = "prefill"
    timing_lengths: Prompts[Lengths] = []
    timing_repeats: Annotated[Positive, Field(le=100)] = 4
    confirm_restarts: Annotated[Count, Field(le=10)] = 3
    arms: Annotated[NullRemoves[dict[str, Changes]], Mark.ARMS] = {}

    @model_validator(mode="after")
    def _whole_sweep_bounded(self) -> Self:
        total = self.trials * len(self.values) * max(len(self.arms), 1)
        if total > MAX_GRID_TRIALS:
            raise ValueError(f"{total:,} trials is over the limit of {MAX_GRID_TRIALS:,}")
        if self.confirm_restarts == 1:
            raise ValueError("confirm_restarts is 0, or at least 2: one restart shows no spread")
        return self

    @classmethod
    def variables(cls, data: Json) -> dict[str, str]:
        swept = files.section(data, "topk_sweep").get("key", TOPK)
        return {"TOPKS": "topk_sweep.values"} if swept == TOPK else {}


class RaySettings(ExperimentSettings):
    section = "ray"

    address: Local[Text | None] = None
    gpus_per_point: Count | None = None
    cpus_per_point: Positive = 1

    @classmethod
    def as_field(cls) -> tuple[Any, Any]:
        return Neutral[RaySettings], Field(default_factory=cls)

    @classmethod
    def check(cls, profile: Profile) -> None:
        if profile.engine.launcher == "compose" and cls.of(profile).address:
            raise ValueError("Ray starts engines natively, so run its nodes inside the image")


def _obstacle(profile: Profile) -> str | None:
    if launcher.of(profile).starts_server:
        return None
    return "A sweep restarts the server, and this one was started by someone else."


Experiment(
    "09",
    "topk_sweep",
    "Sweep",
    _obstacle,
    settings=(SweepSettings, RaySettings),
    needs=("topk_sweep.values",),
    default_profile="mini",
    outlives_its_server=True,
    asks=("needle",),
    verdicts=deferred("dsv4lab.experiments.needle:verdicts"),
    durations=deferred("dsv4lab.experiments.prefill:durations"),
).register()
