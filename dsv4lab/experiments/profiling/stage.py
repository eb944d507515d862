"""The settings of the profiling, and its place in a run."""

from typing import Annotated

from pydantic import Field

from dsv4lab.experiments import Experiment, not_ours
from dsv4lab.profile import Profile
from dsv4lab.profile.fields import Folder, Positive, Tokens
from dsv4lab.profile.sections import Bundled, ExperimentSettings, Local, Neutral


class ProfilingSettings(ExperimentSettings):
    section = "profiling"

    enabled: bool = False
    tokens: Tokens = 8192
    decode_steps: Annotated[Positive, Field(ge=2, le=256)] = 8
    streams: Annotated[Positive, Field(le=256)] = 1
    kernels: Neutral[bool] = True
    rules: Neutral[Bundled[Folder | None]] = None
    against: Neutral[Local[Folder | None]] = None


def _obstacle(profile: Profile) -> str | None:
    from dsv4lab.server import engines

    if engines.is_vllm(profile):
        return None
    return not_ours(profile) or "The profiler is vLLM's, and this engine is not."


Experiment(
    "09b",
    "profiling",
    "Profiling",
    _obstacle,
    settings=(ProfilingSettings,),
    switch="profiling.enabled",
    helper_kinds=("profiled",),
).register()
