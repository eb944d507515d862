"""The settings of the negative cases, and its place in a run."""

from typing import Any, Literal, Self

from pydantic import model_validator

from dsv4lab.base.files import Json
from dsv4lab.experiments import Experiment
from dsv4lab.profile import Profile
from dsv4lab.profile.fields import Changes, Depth, Text, Tokens
from dsv4lab.profile.sections import ExperimentSettings, NullRemoves


class NegativeCase(ExperimentSettings):
    section = "negative_cases"

    about: Text = ""
    provoke: Literal[
        "launch", "long_prompt", "needle", "truncated_shard", "frozen_engine", "long_decode"
    ]
    expect: Text
    set: Changes = {}
    tokens: Tokens | None = None
    depth: Depth = 0.0

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.provoke == "needle" and self.tokens is None:
            raise ValueError("a needle case needs tokens")
        return self

    @classmethod
    def every(cls, profile: Profile) -> dict[str, Self]:
        """The profile's cases, by name."""
        return dict(getattr(profile, cls.section))

    @classmethod
    def as_field(cls) -> tuple[Any, Any]:
        return NullRemoves[dict[str, NegativeCase]], {}

    @classmethod
    def for_the_canary(cls, profile: Profile, longest: int) -> Json:
        needles = {
            name: {"tokens": min(case.tokens or 0, longest)}
            for name, case in cls.every(profile).items()
            if case.provoke == "needle"
        }
        return {cls.section: needles} if needles else {}


def _obstacle(profile: Profile) -> str | None:
    return None if NegativeCase.every(profile) else "The profile declares no negative_cases."


Experiment(
    "10",
    "negative_cases",
    "Negative cases",
    _obstacle,
    settings=(NegativeCase,),
    outlives_its_server=True,
    asks=("needle",),
).register()
