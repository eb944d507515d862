"""Checks of the weights, and of the flags against the model's config."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dsv4lab.files import Json
from dsv4lab.prepare import download, tree, verify
from dsv4lab.profile import Profile
from dsv4lab.serving import engines
from dsv4lab.serving.kv import budget, plan
from dsv4lab.serving.kv.layout import NoRule
from dsv4lab.serving.preflight.problem import Problem, error_if

PARALLEL_DRAFTERS = ("dspark", "dflash")
DEFAULT_SEQUENCES = 1024  # vLLM's, on a GPU of 70 GiB or more


def config_of(profile: Profile) -> Json:
    return (download.known_config(profile.model) or {}) | profile.model.overrides


def weights(profile: Profile) -> Iterator[Problem]:
    model, folder = profile.model, download.location(profile.model)
    if not any(folder.glob("[!.]*")):
        if not model.is_ours:
            cure = "Set MODEL_DIR." if model.source == "local" else "Notebook 02 downloads it."
            yield error_if(
                model.source == "local",
                "weights_missing",
                f"There is no model in {folder} yet. {cure}",
            )
        return
    download.refuse_another_model(model, folder)
    problems = verify.verify(folder)
    for problem in problems[:10]:
        absent = problem.message.startswith(("is missing", "is a dangling", "there are no"))
        yield Problem(
            "error", "weights_missing" if absent else "weights_corrupt", f"In {folder}, {problem}."
        )
    if len(problems) > 10:
        yield Problem(
            "error", "weights_missing", f"`dsv4lab verify` lists {len(problems) - 10} more."
        )
    if dangling := sorted(p.name for p in tree.location(model).glob("*") if not p.exists()):
        message = (
            f"The runtime tree has dangling links, such as {dangling[0]}. A launch rebuilds it."
        )
        yield Problem("warning", "weights_missing", message)


def length(profile: Profile) -> Iterator[Problem]:
    config, flags = config_of(profile), profile.engine.flags
    limit, asked = config.get("max_position_embeddings"), profile.engine.max_model_len
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if isinstance(limit, int) and isinstance(rope.get("factor"), int | float):
        scaled = rope.get("original_max_position_embeddings", limit) * rope["factor"]
        limit = max(limit, int(scaled))
    if isinstance(limit, int) and asked and asked > limit:
        allowed = profile.engine.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") or "hf-overrides" in flags
        yield error_if(
            not allowed,
            "max_model_len",
            f"max-model-len is {asked:,}, over the model's limit of {limit:,}.",
        )


def cache_dtype(profile: Profile) -> Iterator[Problem]:
    v4 = config_of(profile).get("model_type") == "deepseek_v4" and profile.engine.kind == "vllm"
    if v4 and not str(profile.engine.flags.get("kv-cache-dtype")).startswith("fp8"):
        version = budget.version_of(profile)
        certain = version and version.release[:2] == (0, 20)
        yield error_if(certain, "kv_cache_dtype", "DeepSeek-V4 needs kv-cache-dtype fp8.")


def speculation(profile: Profile) -> Iterator[Problem]:
    flags, config = profile.engine.flags, config_of(profile)
    drafting, version = plan.speculation(flags), budget.version_of(profile)
    method, tokens = str(drafting.get("method")), drafting.get("num_speculative_tokens")
    block = config.get("dspark_block_size")
    kind = "speculative_config"
    if method.endswith("mtp") and block:
        yield Problem(
            "error",
            kind,
            "This is a DSpark checkpoint, which mtp cannot load. Use the method dspark.",
        )
    if method == "dspark" and config.get("model_type") and not block and "model" not in drafting:
        yield Problem("error", kind, "This checkpoint has no DSpark drafter. The -0731 one has.")
    if not isinstance(tokens, int):
        return
    strict = version is None or version.release[:2] <= (0, 26)
    if method == "dspark" and block and tokens < block:
        yield error_if(
            strict, kind, f"DSpark needs at least {block} speculative tokens, not {tokens}."
        )
    parallel = method in PARALLEL_DRAFTERS or bool(drafting.get("parallel_drafting"))
    slots = (tokens - 1) * parallel + (method == "draft_model")
    sequences = flags.get("max-num-seqs", DEFAULT_SEQUENCES)
    batched = flags.get("max-num-batched-tokens", plan.DEFAULT_BATCHED_TOKENS)
    if slots * sequences >= batched:
        yield error_if(
            strict and {"max-num-seqs", "max-num-batched-tokens"} <= flags.keys(),
            kind,
            f"{slots} draft slots x {sequences} sequences leave nothing of max-num-batched-tokens "
            f"{batched:,}. Raise that, or lower max-num-seqs.",
        )


def kv_budget(profile: Profile) -> Iterator[Problem]:
    if not (budget.version_of(profile) and download.known_config(profile.model)):
        return
    try:
        found = budget.of(profile)
    except NoRule as error:
        yield Problem("warning", "none", f"The KV budget was not checked. {error}")
        return
    said = " ".join(found.plan.sentences())
    if found.plan.fits is False:
        yield error_if(found.certain, "kv_budget", f"{said} The memory is that of {found.origin}.")
        return
    cards = engines.its_gpus(profile.engine, engines.gpus(engines.find(profile.engine)))
    flags = profile.engine.flags
    if cards and cards[0].total_bytes:
        pool = flags.get("kv-cache-memory-bytes")
        share = 1 if pool else flags.get("gpu-memory-utilization", 0.92)
        split = math.prod(flags.get(f"{way}-parallel-size", 1) for way in ("tensor", "data"))
        left = cards[0].total_bytes * share - download.weight_bytes(profile.model) / split
        if left < (pool or found.plan.needed_bytes()):
            yield Problem(
                "warning",  # a loader may drop or shrink some of the stored weights
                "kv_budget",
                f"After the weights, about {max(left, 0) / plan.GIB:.1f} GiB of the GPU is left. "
                f"{said}",
            )
