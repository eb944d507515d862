"""The stages of a study, in order, and when each cannot apply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dsv4lab.errors import BadInput, suggest
from dsv4lab.profile import Profile


@dataclass(frozen=True)
class Stage:
    number: str
    name: str
    title: str
    skip_reason: Callable[[Profile], str | None] = lambda profile: None
    blocks: Callable[[Profile], bool] = lambda profile: False  # its failure ends the run
    prepares: bool = False  # what it makes may be wiped, so a resume makes it again

    @property
    def notebook(self) -> str:
        return f"{self.number}_{self.name}.ipynb"


def _always(profile: Profile) -> bool:
    return True


def _external(profile: Profile) -> str | None:
    return None if profile.launches else "The server was started by someone else."


def _not_vllm(profile: Profile) -> str | None:
    if profile.engine.launcher == "compose":
        return "The launch mounts the patches into the container."
    vllm = profile.engine.kind == "vllm"
    return _external(profile) or (
        None if vllm else "The patches are for vLLM, and this engine is not."
    )


def _no_canary(profile: Profile) -> str | None:
    if not profile.canary.enabled:
        return "The profile does not set canary.enabled."
    on_a_gpu = profile.engine.kind == "vllm" and (
        profile.engine.python or not profile.engine.install
    )
    return _external(profile) or (None if on_a_gpu else "The canary needs a vLLM for a GPU.")


def _no_needles(profile: Profile) -> str | None:
    return None if profile.needle.lengths else "The profile sets no needle.lengths."


def _no_tools(profile: Profile) -> str | None:
    settings = profile.tool_calls
    wanted = settings.suites or settings.bfcl_cases or settings.speculation_toggle
    return None if wanted else "The profile sets no tool_calls.suites."


def _no_load(profile: Profile) -> str | None:
    settings = profile.load
    wanted = settings.streams or settings.prefill_tokens or settings.isolation_tokens
    return None if wanted else "The profile sets no load.streams."


def _no_sweep(profile: Profile) -> str | None:
    if not profile.launches:
        return "A sweep restarts the server, and this one was started by someone else."
    return None if profile.topk_sweep.values else "The profile sets no topk_sweep.values."


def _no_cases(profile: Profile) -> str | None:
    return None if profile.negative_cases else "The profile declares no negative_cases."


STAGES = {
    stage.name: stage
    for stage in (
        Stage("01", "environment", "Environment"),
        Stage("01b", "canary", "Canary", _no_canary, lambda profile: profile.canary.required),
        Stage("02", "download", "Download", _external, blocks=_always, prepares=True),
        Stage("03", "runtime_tree", "Runtime tree", _external, blocks=_always, prepares=True),
        Stage("04", "patches", "Patches", _not_vllm, blocks=_always, prepares=True),
        Stage("05", "launch", "Launch and gates", blocks=_always),
        Stage("06", "needle", "Needles", _no_needles),
        Stage("07", "tool_calls", "Tool calls", _no_tools),
        Stage("08", "load", "Load", _no_load),
        Stage("09", "topk_sweep", "Sweep", _no_sweep),
        Stage("10", "negative_cases", "Negative cases", _no_cases),
        Stage("11", "report", "Report"),
    )
}


def find(name: str) -> Stage:
    """The stage with this name, number or notebook."""
    word = Path(name.strip()).name.removesuffix(".ipynb").replace("-", "_").lower()
    number = word.lstrip("0")
    for stage in STAGES.values():
        if word in (stage.name, Path(stage.notebook).stem) or number == stage.number.lstrip("0"):
            return stage
    raise BadInput(f"No stage '{name}'.{suggest(word, STAGES)} Stages: {', '.join(STAGES)}.")
