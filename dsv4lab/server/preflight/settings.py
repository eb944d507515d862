"""Checks of the profile itself, which give the same on every machine."""

import ipaddress
import os
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from dsv4lab.client import tool_files
from dsv4lab.conclusion import lengths_label
from dsv4lab.errors import BadInput, suggest
from dsv4lab.files import Json
from dsv4lab.patches import catalogue, fast
from dsv4lab.profile import Profile, change, values
from dsv4lab.profile.flags import spelt
from dsv4lab.profile.values import KEYS
from dsv4lab.server import engines, weights
from dsv4lab.server.diagnosis import KINDS
from dsv4lab.server.preflight.problems import Problem, Problems, config_of, error, warning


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
    for key in KEYS["prompt_lengths"]:
        asked = values.many(attrgetter(key)(profile) or [])
        if over := [length for length in asked if length > limit]:
            message = f"{key} has {lengths_label(over)}, over the max-model-len of {limit:,}."
            yield problem("prompt_too_long", message)


def _config_keys(profile: Profile) -> Problems:
    """Try the overrides of the profile, its sweep and its negative cases. A mistake raises."""
    arms = [change(profile, arm) for arm in profile.topk_sweep.arms.values()] or [profile]
    cases = [change(profile, case.set) for case in profile.negative_cases.values()]
    for variant in (profile, *arms, *cases):
        for value in variant.topk_sweep.values if variant.topk_sweep.key == "index_topk" else ():
            change(variant, {"model.overrides.index_topk": value})
        if config := weights.known_config(variant.model):
            weights.overridden(variant.model, config)
            if variant.topk_sweep.values and variant in arms:
                path = swept_path(variant, config)
                for value in variant.topk_sweep.values:
                    change(variant, {path: value})
    return []


def _patch_names(profile: Profile) -> Problems:
    catalogue.require([*profile.patches.enable, *catalogue.skipped(profile.patches.skip)])
    for id in profile.patches.enable:
        if not catalogue.patches()[id].edit:
            message = f"patches.enable names {id}, which has no edit here, so that does nothing."
            source = "`dsv4lab fast-kernels`" if id == fast.ID else "an overlay pack (patches.pack)"
            yield warning("patch", f"{message} Only {source} can supply it.")


def expected_kinds(profile: Profile) -> list[Problem]:
    """An error for each negative case whose `expect` is not a kind of failure."""
    problems = []
    for name, case in profile.negative_cases.items():
        if case.expect not in KINDS:
            message = f"negative_cases.{name}.expect: no failure is called '{case.expect}'."
            hint = suggest(case.expect, KINDS) or f" The kinds are: {', '.join(KINDS)}."
            problems.append(error("settings", message + hint))
    return problems


def _own_files(profile: Profile) -> Problems:
    """Read the user's tool cases and rules for traces. A mistake raises."""
    for path in profile.tool_calls.files:
        tool_files.read(Path(path))
    if profile.profiling.rules:
        from dsv4lab.traces.rules import Rules

        Rules(Path(profile.profiling.rules))
    return []


def _tuned_keys(profile: Profile) -> Problems:
    """Try each value that the tuning names. A mistake raises."""
    for path, listed in tuned_paths(profile).items():
        for value in listed:
            change(profile, {path: value})
    return []


def tuned_paths(profile: Profile) -> dict[str, list[object]]:
    """The values of tuning.keys, by the dotted setting that each key names."""
    keys, config = profile.tuning.keys, weights.known_config(profile.model) or {"index_topk": None}
    paths = {swept_path(profile, config, key): listed for key, listed in keys.items()}
    if len(paths) < len(keys):
        raise BadInput("tuning.keys names one setting twice, in two spellings.")
    return paths


def swept_path(profile: Profile, config: Json, key: str | None = None) -> str:
    """The dotted setting that a swept key names: a key of config.json, or else a flag."""
    origin = "tuning.keys" if key else "topk_sweep.key"
    key = (key or profile.topk_sweep.key).strip()
    if key.startswith(("engine.env.", "model.overrides.", "patches.")):
        return key
    name = key.removeprefix("engine.flags.").lstrip("-").replace("-", "_")
    if name in config and not key.startswith(("--", "engine.")):
        return f"model.overrides.{name}"
    if name == "index_topk":
        raise BadInput(weights.NO_INDEXER.format(model=weights.title(profile.model)))
    if key == name and (hint := suggest(name, config, cutoff=0.85)):
        raise BadInput(f"{origin}: config.json has no '{key}'.{hint}")
    return f"engine.flags.{spelt(key.removeprefix('engine.flags.'))}"


OF_AN_EXTERNAL_SERVER = (_url, expected_kinds, _own_files)
CHECKS = (
    address,
    _prompt_lengths,
    _config_keys,
    _patch_names,
    expected_kinds,
    _own_files,
    _tuned_keys,
)
