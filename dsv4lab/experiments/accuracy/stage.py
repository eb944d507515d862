"""The settings of the accuracy test, and its place in a run."""

from typing import Annotated, Literal

from pydantic import Field

from dsv4lab.experiments import Experiment, deferred
from dsv4lab.profile.fields import (
    MAX_PROMPT_TOKENS,
    Count,
    Folder,
    Listed,
    Positive,
    Share,
    Sorted,
    Streams,
    Text,
)
from dsv4lab.profile.sections import Bundled, ExperimentSettings, Local, Mark, Neutral


class AccuracySettings(ExperimentSettings):
    section = "accuracy"

    enabled: bool = False
    lengths: Annotated[
        list[Annotated[Count, Field(ge=512, le=MAX_PROMPT_TOKENS)]],
        Listed,
        Sorted,
        Field(max_length=8),
        Mark.RECALLED,
    ] = [4096]
    against: Neutral[Local[Text | None]] = None
    task: Text | None = None
    source: Literal["huggingface", "modelscope"] = "huggingface"
    dataset: Text | None = None
    data_dir: Neutral[Bundled[Folder | None]] = None  # its content counts, and not its place
    fewshot: Annotated[Count, Field(le=100)] | None = None
    cases: Positive | None = None
    streams: Streams = 32
    max_tokens: Positive = 256
    tokenizer: Text | None = None
    pass_mark: Share | None = None


Experiment(
    "06c",
    "accuracy",
    "Accuracy",
    settings=(AccuracySettings,),
    switch="accuracy.enabled",
    asks=("fingerprint", "lm_eval"),
    helper_kinds=("lm_eval",),
    paired=deferred("dsv4lab.experiments.accuracy:paired"),
).register()
