"""Checks of the model's files, and of the flags against its config."""

import math

from dsv4lab.model import is_v4
from dsv4lab.profile import Profile
from dsv4lab.profile.flags import speculation
from dsv4lab.server import engines, kv_budget, patching, weights
from dsv4lab.server.preflight.problems import Problems, config_of, error, error_if, warning
from dsv4lab.server.preflight.settings import too_long
from dsv4lab.server.weights import canary, shards
from dsv4lab.tools import kv_plan
from dsv4lab.tools.kv_plan import GIB, NoRule

PARALLEL_DRAFTERS = ("dspark", "dflash")
DEFAULT_SEQUENCES, DEFAULT_BATCHED_TOKENS = 1024, 8192  # vLLM's, on a GPU of 70 GiB or more


def _weights(profile: Profile) -> Problems:
    model, folder = profile.model, weights.location(profile.model)
    if not any(folder.glob("[!.]*")):
        if not model.is_ours:
            local = model.source == "local"
            named = "MODEL_DIR" if model.from_variables else "model.dir"
            cure = f"Set {named}." if local else "Notebook 02 downloads it."
            yield error_if(local, "weights_missing", f"There is no model in {folder} yet. {cure}")
        return
    weights.refuse_another_model(model, folder)
    problems = shards.verify(folder)
    for problem in problems[:10]:
        kind = "weights_missing" if problem.missing else "weights_corrupt"
        yield error(kind, f"In {folder}, {problem}.")
    if len(problems) > 10:
        yield error("weights_missing", f"`dsv4lab verify` lists {len(problems) - 10} more.")
    if dangling := sorted(p.name for p in weights.tree_location(model).glob("*") if not p.exists()):
        message = f"The runtime tree has dangling links, such as {dangling[0]}."
        yield warning("weights_missing", f"{message} A launch rebuilds it.")


def _model_length(profile: Profile) -> Problems:
    config, flags = config_of(profile), profile.engine.flags
    limit, asked = kv_plan.length_limit(config), profile.engine.max_model_len
    if limit and asked and asked > limit:
        allowed = (
            kv_plan.allows_longer(engines.variables(profile.engine)) or "hf-overrides" in flags
        )
        message = f"max-model-len is {asked:,}, over the model's limit of {limit:,}."
        yield error_if(not allowed, "max_model_len", message)


def _cache_dtype(profile: Profile) -> Problems:
    v4 = is_v4(config_of(profile)) and engines.is_vllm(profile)
    if v4 and not str(profile.engine.flags.get("kv-cache-dtype")).startswith("fp8"):
        version = kv_budget.version_of(profile)
        certain = version and version.release[:2] == (0, 20)
        yield error_if(certain, "kv_cache_dtype", "DeepSeek-V4 needs kv-cache-dtype fp8.")


def _canary_size(profile: Profile) -> Problems:
    model, python = profile.model, engines.find(profile.engine)
    is_tiny = model.source == "canary" and canary.split(str(model.id))[0] == "canary-tiny"
    if is_tiny and patching.amd_gpu(python, profile.engine):
        why = "canary-tiny is for a CPU: it has 4 heads, which the kernels for an AMD GPU refuse."
        yield error("settings", f"{why} Set canary.size=small.")


def _speculation(profile: Profile) -> Problems:
    flags, config = profile.engine.flags, config_of(profile)
    drafting, version = speculation(flags), kv_budget.version_of(profile)
    method, tokens = str(drafting.get("method")), drafting.get("num_speculative_tokens")
    block = config.get("dspark_block_size")
    kind = "speculative_config"
    if method.endswith("mtp") and block:
        message = "This is a DSpark checkpoint, which mtp cannot load. Use the method dspark."
        yield error(kind, message)
    if method == "dspark" and config.get("model_type") and not block and "model" not in drafting:
        yield error(kind, "This checkpoint has no DSpark drafter. The -0731 one has.")
    if not isinstance(tokens, int):
        return
    strict = version is None or version.release[:2] <= (0, 26)
    if method == "dspark" and block and tokens < block:
        message = f"DSpark needs at least {block} speculative tokens, not {tokens}."
        yield error_if(strict, kind, message)
    parallel = method in PARALLEL_DRAFTERS or bool(drafting.get("parallel_drafting"))
    slots = (tokens - 1 if parallel else 0) + (1 if method == "draft_model" else 0)
    sequences = flags.get("max-num-seqs", DEFAULT_SEQUENCES)
    batched = flags.get("max-num-batched-tokens", DEFAULT_BATCHED_TOKENS)
    if slots * sequences >= batched:
        stated = {"max-num-seqs", "max-num-batched-tokens"} <= flags.keys()
        used = f"{slots} draft slots x {sequences} sequences"
        message = f"{used} leave nothing of max-num-batched-tokens {batched:,}."
        yield error_if(strict and stated, kind, f"{message} Raise that, or lower max-num-seqs.")


def _token_budget(profile: Profile) -> Problems:
    flags = profile.engine.flags
    batched, sequences = flags.get("max-num-batched-tokens"), flags.get("max-num-seqs")
    if batched and sequences and batched < sequences and engines.is_vllm(profile):
        message = f"max-num-batched-tokens {batched:,} is less than max-num-seqs {sequences:,}."
        yield error("bad_argument", message)


def _kv_budget(profile: Profile) -> Problems:
    if not (kv_budget.version_of(profile) and weights.known_config(profile.model)):
        return
    try:
        found = kv_budget.budget_of(profile)
    except NoRule as why:
        yield warning("none", f"The KV budget was not checked. {why}")
        return
    plan, said = found.plan, " ".join(found.plan.sentences())
    if plan.kv_bytes is not None and (plan.doubts or not plan.has_room):
        certain = not (plan.doubts or plan.at_most)
        yield error_if(certain, "kv_budget", f"{said} The memory is that of {found.origin}.")
        return
    if plan.auto and plan.fits:
        yield from too_long(profile, plan.length, warning)
    cards = engines.its_gpus(profile.engine, engines.gpus(engines.find(profile.engine)))
    flags = profile.engine.flags
    if cards and cards[0].total_bytes:
        pool = flags.get("kv-cache-memory-bytes")
        share = 1 if pool else flags.get("gpu-memory-utilization", kv_plan.DEFAULT_GPU_SHARE)
        split = math.prod(flags.get(f"{way}-parallel-size", 1) for way in ("tensor", "data"))
        left = cards[0].total_bytes * share - weights.weight_bytes(profile.model) / split
        # Only a warning, since a loader may drop or shrink some of the stored weights.
        if left < (pool or plan.needed_bytes(1 if plan.auto else None)):
            message = f"After the weights, about {max(left, 0) / GIB:.1f} GiB of the GPU is left."
            yield warning("kv_budget", f"{message} {said}")


OF_THE_FLAGS = (_model_length, _cache_dtype, _speculation, _token_budget, _kv_budget)
CHECKS = (_weights, _canary_size, *OF_THE_FLAGS)
