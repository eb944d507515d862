"""The settings of the GEMM tuner, and its place in a run."""

from typing import Annotated

from pydantic import Field

from dsv4lab.experiments import Experiment, not_ours
from dsv4lab.profile import Profile
from dsv4lab.profile.fields import Files, Positive, Seconds, Share, Streams
from dsv4lab.profile.sections import ExperimentSettings, Local, Neutral
from dsv4lab.server import launcher


class GemmSettings(ExperimentSettings):
    section = "gemms"

    enabled: bool = False
    shapes: Annotated[Positive, Field(le=1000)] = 32
    budget_s: Neutral[Seconds] = 3600
    build_timeout_s: Neutral[Seconds] = 7200
    err_ratio: Share = 0.05
    streams: Streams = 1
    logs: Neutral[Local[Files]] = []
    traces: Neutral[Local[Files]] = []


def _obstacle(profile: Profile) -> str | None:
    from dsv4lab.server import engines

    if reason := not_ours(profile):
        return reason
    if not launcher.of(profile).is_on_this_machine:
        return "The tuner runs in the engine's interpreter. Run the workbench inside the image."
    if not engines.is_vllm_for_a_gpu(profile):
        return "The tuner is AITER's, and needs a vLLM for an AMD GPU."
    return None


Experiment(
    "09d",
    "gemms",
    "GEMM tables",
    _obstacle,
    settings=(GemmSettings,),
    switch="gemms.enabled",
    builds_on=("audit",),
    default_profile="dsw",
    helper_kinds=("visit",),
).register()
