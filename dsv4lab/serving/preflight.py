"""What can be seen to be wrong with a profile before anything is started."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from dsv4lab.conclusion import lengths_label
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.prepare import download, tree
from dsv4lab.profile import Profile
from dsv4lab.serving import engines


@dataclass(frozen=True)
class Problem:
    level: Literal["error", "warning"]
    message: str


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def swept_path(profile: Profile, config: Json) -> str:
    """The dotted setting that topk_sweep.key names: a key of config.json, or else a flag."""
    key = profile.topk_sweep.key.strip()
    if key.startswith(("engine.env.", "model.overrides.")):
        return key
    name = key.removeprefix("engine.flags.").lstrip("-").replace("-", "_")
    if name in config and not key.startswith(("--", "engine.")):
        return f"model.overrides.{name}"
    if name == "index_topk":
        raise BadInput(tree.NO_INDEXER.format(model=download.title(profile.model)))
    if key == name and (near := get_close_matches(name, list(config), n=1, cutoff=0.85)):
        raise BadInput(f"topk_sweep.key: config.json has no '{key}'. Did you mean '{near[0]}'?")
    return f"engine.flags.{name.replace('_', '-').lower()}"


def settings_problems(profile: Profile) -> Iterator[Problem]:
    """Mistakes in the profile itself, which are the same on every machine."""
    engine = profile.engine
    if not profile.launches:
        if not engine.url:
            yield Problem("error", f"The profile {profile.name} needs a server: pass --url URL.")
        return
    keyed = engine.kind == "vllm" and os.environ.get("VLLM_API_KEY")
    if not (is_loopback(engine.host) or keyed or engine.allow_open_server):
        yield Problem(
            "error",
            f"On {engine.host} anyone who can reach this machine could use the server. "
            "Export VLLM_API_KEY, or set engine.allow_open_server=true.",
        )
    limit = engine.max_model_len
    asked = {
        "needle.lengths": profile.needle.lengths,
        "topk_sweep.lengths": profile.topk_sweep.lengths,
        "topk_sweep.timing_lengths": profile.topk_sweep.timing_lengths,
        "gates.warmup_tokens": [profile.gates.warmup_tokens],
    }
    for key, lengths in asked.items():
        if limit and (over := [length for length in lengths if length > limit]):
            message = f"{key} has {lengths_label(over)}, over the max-model-len of {limit:,}."
            yield Problem("error", message)
    try:
        if config := download.known_config(profile.model):
            tree.overridden(profile.model, config)
            if profile.topk_sweep.values and not profile.topk_sweep.arms:
                swept_path(profile, config)
    except BadInput as error:
        yield Problem("error", str(error))


def check(profile: Profile) -> list[Problem]:
    problems = list(settings_problems(profile))
    if profile.launches and not engines.find(profile.engine):
        problems.append(Problem("warning", engines.missing(profile.engine)))
    return problems
