"""Checks of a profile against itself."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Iterator
from difflib import get_close_matches

from dsv4lab.conclusion import lengths_label
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.patches import catalogue
from dsv4lab.prepare import download, tree
from dsv4lab.profile import Profile, change
from dsv4lab.serving.preflight.problem import Problem


def url(profile: Profile) -> Iterator[Problem]:
    if not profile.engine.url:
        yield Problem(
            "error", "no_url", f"The profile {profile.name} needs a server: pass --url URL."
        )


def address(profile: Profile) -> Iterator[Problem]:
    engine = profile.engine
    try:
        loopback = ipaddress.ip_address(engine.host).is_loopback
    except ValueError:
        loopback = engine.host == "localhost"
    keyed = engine.kind == "vllm" and os.environ.get("VLLM_API_KEY", "").strip()
    if not (loopback or keyed or engine.allow_open_server):
        yield Problem(
            "error",
            "open_server",
            f"On {engine.host} anyone who can reach this machine could use the server. "
            "Export VLLM_API_KEY, or set engine.allow_open_server=true.",
        )


def lengths(profile: Profile) -> Iterator[Problem]:
    config = download.known_config(profile.model) or {}
    limit = profile.engine.max_model_len or config.get("max_position_embeddings")
    for key, asked in profile.prompt_lengths().items():
        if isinstance(limit, int) and (over := [length for length in asked if length > limit]):
            message = f"{key} has {lengths_label(over)}, over the max-model-len of {limit:,}."
            yield Problem("error", "prompt_too_long", message)


def config_keys(profile: Profile) -> list[Problem]:
    """Of the profile, its sweep and its negative cases. A mistake raises."""
    arms = [change(profile, arm) for arm in profile.topk_sweep.arms.values()] or [profile]
    cases = [change(profile, case.set) for case in profile.negative_cases.values()]
    for variant in (profile, *arms, *cases):
        for value in variant.topk_sweep.values if variant.topk_sweep.key == "index_topk" else ():
            change(variant, {"model.overrides.index_topk": value})
        if config := download.known_config(variant.model):
            tree.overridden(variant.model, config)
            if variant.topk_sweep.values and variant in arms:
                path = swept_path(variant, config)
                for value in variant.topk_sweep.values:
                    change(variant, {path: value})
    return []


def patch_names(profile: Profile) -> list[Problem]:
    catalogue.require([*profile.patches.enable, *profile.patches.skip])
    return []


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
