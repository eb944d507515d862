"""The settings of the needle test, and its place in a run."""

from typing import Literal

from dsv4lab.experiments import Experiment, deferred
from dsv4lab.profile.fields import Count, Folder, Positive, Share
from dsv4lab.profile.grid import Grid
from dsv4lab.profile.sections import Bundled


class NeedleSettings(Grid):
    section = "needle"

    task: Literal["single", "multi_key", "multi_value"] = "single"
    style: Literal["chat", "completion"] = "chat"
    language: Literal["en", "zh"] = "en"
    text: Bundled[Folder | None] = None
    seed: Count | None = None
    max_tokens: Positive = 64
    compare_cached: bool = False
    pass_mark: Share = 1.0


Experiment(
    "06",
    "needle",
    "Needles",
    settings=(NeedleSettings,),
    needs=("needle.lengths",),
    is_the_default=True,
    asks=("needle",),
    verdicts=deferred("dsv4lab.experiments.needle:verdicts"),
).register()
