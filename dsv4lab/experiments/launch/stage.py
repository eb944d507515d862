"""The settings of the gates, and its place in a run."""

from typing import Annotated

from pydantic import Field

from dsv4lab.experiments import Experiment
from dsv4lab.profile.fields import Positive, Text, Tokens
from dsv4lab.profile.sections import ExperimentSettings, Prompts, Section


class Question(Section):
    ask: Text
    expect: Text


class GateSettings(ExperimentSettings):
    section = "gates"

    questions: list[Question] = [Question(ask="What is the capital of France?", expect="Paris")]
    repeats: Annotated[Positive, Field(le=100)] = 3
    max_tokens: Positive = 64
    warmup_tokens: Prompts[Tokens] = 512


Experiment(
    "05",
    "launch",
    "Launch and gates",
    settings=(GateSettings,),
    helper_kinds=("warmup",),
    blocks=lambda _: True,
).register()
