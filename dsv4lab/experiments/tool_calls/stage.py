"""The settings of the tool calls, and its place in a run."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dsv4lab.base.files import Json
from dsv4lab.experiments import Experiment, deferred
from dsv4lab.profile import Profile
from dsv4lab.profile.fields import (
    Changes,
    Count,
    Files,
    Lengths,
    Listed,
    Positive,
    Share,
    Tokens,
    distinct,
)
from dsv4lab.profile.sections import Bundled, ExperimentSettings, Prompts


class ToolCallSettings(ExperimentSettings):
    section = "tool_calls"

    suites: Annotated[list[Literal["two_turn", "agent"]], Listed, AfterValidator(distinct)] = []
    files: Bundled[Files] = []
    long_prompt_tokens: Prompts[Tokens | None] = None
    load_streams: Annotated[Count, Field(le=4096)] = 0
    tools_in_prompt: bool = False
    max_tokens: Positive = 512
    pass_mark: Share | None = None
    bfcl_cases: Annotated[Count, Field(le=600)] = 0
    bfcl_pass_mark: Share | None = None
    speculation_toggle: Changes = {}
    speculation_lengths: Prompts[Lengths] = []

    @classmethod
    def for_the_canary(cls, profile: Profile, longest: int) -> Json:
        return {"tool_calls": {"pass_mark": 0, "bfcl_pass_mark": 0, "speculation_toggle": {}}}


Experiment(
    "07",
    "tool_calls",
    "Tool calls",
    settings=(ToolCallSettings,),
    needs=(
        "tool_calls.suites",
        "tool_calls.files",
        "tool_calls.bfcl_cases",
        "tool_calls.speculation_toggle",
    ),
    asks=("needle", "tool_call"),
    helper_kinds=("tools_seen",),
    verdicts=deferred("dsv4lab.experiments.tool_calls:verdicts"),
).register()
