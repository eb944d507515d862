"""Checks of the profile itself, which give the same on every machine."""

import ipaddress
import os
from collections.abc import Callable
from operator import attrgetter

from dsv4lab import experiments
from dsv4lab.base.typed import values
from dsv4lab.conclusion import lengths_label
from dsv4lab.patches import catalogue, fast
from dsv4lab.profile import Profile, schema
from dsv4lab.profile.sections import Mark
from dsv4lab.server import engines, weights
from dsv4lab.server.preflight.problems import Check, Problem, Problems, config_of, error, warning


def _url(profile: Profile) -> Problems:
    if not profile.engine.url:
        yield error("no_url", f"The profile {profile.name} needs a server: pass --url URL.")


def address(profile: Profile) -> Problems:
    """Refuse a server that would listen beyond loopback with no key."""
    engine = profile.engine
    try:
        loopback = ipaddress.ip_address(engine.host).is_loopback
    except ValueError:
        loopback = engine.host == "localhost"
    keyed = engines.is_vllm(profile) and os.environ.get("VLLM_API_KEY", "").strip()
    if not (loopback or keyed or engine.allow_open_server):
        cure = "Export VLLM_API_KEY, or set engine.allow_open_server=true."
        message = f"On {engine.host} anyone who can reach this machine could use the server. {cure}"
        yield error("open_server", message)


def _prompt_lengths(profile: Profile) -> Problems:
    limit = profile.engine.max_model_len or config_of(profile).get("max_position_embeddings")
    return too_long(profile, limit, error) if isinstance(limit, int) else []


def too_long(profile: Profile, limit: int, problem: Callable[[str, str], Problem]) -> Problems:
    for key in schema.keys(Mark.PROMPTS):
        asked = values.many(attrgetter(key)(profile) or [])
        if over := [length for length in asked if length > limit]:
            message = f"{key} has {lengths_label(over)}, over the max-model-len of {limit:,}."
            yield problem("prompt_too_long", message)


def _config_keys(profile: Profile) -> Problems:
    try_overrides(profile)
    return []


def try_overrides(profile: Profile) -> None:
    """Raise if the profile overrides a key that its model's config.json lacks."""
    if config := weights.known_config(profile.model):
        weights.overridden(profile.model, config)


def _patch_names(profile: Profile) -> Problems:
    catalogue.require([*profile.patches.enable, *catalogue.skipped(profile.patches.skip)])
    for id in profile.patches.enable:
        if not catalogue.patches()[id].edit:
            message = f"patches.enable names {id}, which has no edit here, so that does nothing."
            source = "`dsv4lab fast-kernels`" if id == fast.ID else "an overlay pack (patches.pack)"
            yield warning("patch", f"{message} Only {source} can supply it.")


def of_the_experiments(name: str) -> list[Check]:
    """The checks that the experiments list under this name, each in its preflight.py."""
    return [check for part in experiments.parts("preflight") for check in getattr(part, name, ())]


OF_AN_EXTERNAL_SERVER = (_url,)
CHECKS = (address, _prompt_lengths, _config_keys, _patch_names)
