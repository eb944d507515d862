"""Faults to plant in patched vLLM, which show what the canary and `dsv4lab locate` can see.

Name one with `--set engine.env.REHEARSAL_FAULT=NAME`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulation import EXPERTS, after

SPARSE_OPS = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
ROUTER = "vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router"
WINDOW_BACKEND = "vllm.v1.attention.backends.mla.sparse_swa"


class Fault(NamedTuple):
    module: str
    function: str
    faulty: Callable
    release: str


FAULTS: dict[str, Fault] = {}


def fault(module: str, function: str, release: str = "0.20.1") -> Callable:
    """The fault runs in place of a function, which it gets as its first argument."""

    def register(faulty: Callable) -> None:
        whole = module if "." in module else f"vllm._dsv4lab.{module}"
        FAULTS[faulty.__name__] = Fault(whole, function, faulty, release)

    return register


@fault("indexer_logits", "_keys")
def indexer_keys_shuffled(read: Callable, *arguments: Any) -> Tensor:
    """Flat rows are read as tiles of 16 by 16."""
    keys = read(*arguments)
    return keys.reshape(*keys.shape[:-2], -1, 8, 16, 16).transpose(-3, -2).reshape(keys.shape)


@fault("indexer_logits", "_keys")
def indexer_keys_as_fnuz(read: Callable, *arguments: Any) -> Tensor:
    """OCP bytes are read as FNUZ: halved, and minus zero is NaN."""
    keys = read(*arguments)
    return torch.where((keys == 0) & keys.signbit(), torch.nan, keys / 2)


def _shift(out: Tensor, by: Tensor | int, counts: Tensor) -> None:
    out.copy_(torch.where(out < 0, out, (out + by).minimum(counts[:, None] - 1)))


@fault("row_topk", "select")
def topk_not_relative(
    select: Callable, logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, k: int
) -> None:
    """Selections count from the batch's start, and not from their request's."""
    select(logits, starts, ends, out, k)
    _shift(out, starts[:, None], ends - starts)


@fault("row_topk", "select")
def topk_off_by_one(
    select: Callable, logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, k: int
) -> None:
    select(logits, starts, ends, out, k)
    _shift(out, 1, ends - starts)


@fault("mla_cache", "read")
def decode_cache_halved(read: Callable, *arguments: Any) -> Tensor:
    """Decoding alone takes the cache for FNUZ."""
    entries = read(*arguments)
    entries[..., :448] /= 2
    return entries


@fault("mhc", "post")
def mhc_transposed(post: Callable, *arguments: Tensor) -> Tensor:
    return post(*arguments[:-1], arguments[-1].mT)


@fault("grouped_projection", "einsum")
def wo_a_halved(
    einsum: Callable, equation: str, x: tuple, weights: tuple, *rest: Any, **options: Any
) -> None:
    einsum(equation, x, (weights[0], weights[1] / 2), *rest, **options)


@fault(EXPERTS, "swiglu_limit_func")
def gate_and_up_swapped(activate: Callable, out: Tensor, x: Tensor, limit: float) -> None:
    activate(out, x.roll(x.shape[1] // 2, 1), limit)


@fault(EXPERTS, "swiglu_limit_func")
def no_swiglu_clamp(activate: Callable, out: Tensor, x: Tensor, limit: float) -> None:
    activate(out, x, torch.inf)


@fault("sparse_attention", "_attend")
def no_attention_sink(attend: Callable, *arguments: Any) -> Tensor:
    return attend(*arguments[:-1], torch.full_like(arguments[-1], -torch.inf))


@fault("indexer_logits", "_keys")
def indexer_keys_unscaled(read: Callable, cache: Tensor, pages: Tensor, dim: int) -> Tensor:
    """Each key is taken as its FP8 bytes, without its own scale."""
    entries = cache.shape[1]
    data = cache.view(len(cache), -1)[pages.long()]
    return data[..., : entries * dim].view(torch.float8_e4m3fn).float().unflatten(-1, (-1, dim))


@fault("vllm.model_executor.models.deepseek_v4", "get_rope")
def yarn_on_window_layers(get_rope: Callable, *arguments: Any, **options: Any) -> Any:
    yarn = {"factor": 16, "original_max_position_embeddings": 65536}
    options["rope_parameters"] = options["rope_parameters"] | yarn
    return get_rope(*arguments, **options)


@fault(SPARSE_OPS, "rocm_fp8_paged_mqa_logits", "0.28.0")
def offsets_of_32_bits(score: Callable, *arguments: Any, **options: Any) -> Tensor:
    """In decoding, the indexer reads zeros for each page that lies beyond 2 GiB."""
    cache, tables = arguments[1], arguments[4]
    logits = score(*arguments, **options)
    far_pages = tables.long() * cache.stride(0) >= 1 << 31
    far = far_pages.repeat_interleave(cache.shape[1], 1)[:, : logits.shape[1]]
    far = far.repeat_interleave(len(logits) // len(far), 0)
    logits[:, : far.shape[1]].masked_fill_(far, 0)
    return logits


@fault(WINDOW_BACKEND, "DeepseekSparseSWAMetadataBuilder.build", "0.28.0")
def verification_not_causal(build: Callable, *arguments: Any, **options: Any) -> Any:
    """Each token of a verification gets the window of the last draft, so it sees later tokens."""
    built = build(*arguments, **options)
    count = built.num_decode_tokens
    if count:
        requests = built.token_to_req_indices[:count].long()
        last = (built.query_start_loc[requests + 1].long() - 1).clamp(0, count - 1)
        built.decode_swa_indices.copy_(built.decode_swa_indices[last])
        built.decode_swa_lens.copy_(built.decode_swa_lens[last])
    return built


@fault(SPARSE_OPS, "rocm_inv_rope_einsum", "0.28.0")
def wrong_in_graphs(project: Callable, *arguments: Any, **options: Any) -> Tensor:
    """The output projection loses its sign, but only where a graph captures it."""
    projected = project(*arguments, **options)
    return -projected if torch.cuda.is_current_stream_capturing() else projected


@fault("vllm.models.deepseek_v4.compressor", "save_partial_states", "0.28.0")
def compressor_without_ape(save: Callable, **options: Any) -> None:
    """The gates lose the bias for their place in the group."""
    save(**options | {"ape": torch.zeros_like(options["ape"])})


@fault(ROUTER, "fused_topk_bias", "0.36.0")
def router_without_bias(route: Callable, **options: Any) -> Any:
    """The experts are chosen by their scores alone."""
    bias = options["e_score_correction_bias"]
    return route(**options | {"e_score_correction_bias": None if bias is None else bias * 0})


@fault("vllm.model_executor.layers.deepseek_v4_attention", "fused_indexer_q_rope_quant")
def indexer_queries_not_rotated(
    prepare: Callable, positions: Tensor, *arguments: Any, **options: Any
) -> Any:
    return prepare(torch.zeros_like(positions), *arguments, **options)


@fault("mla_cache", "write")
def store_runs_over(
    write: Callable, cache: Tensor, entries: int, slots: Tensor, values: Tensor
) -> None:
    """A lone token is also stored over the entry before its own."""
    write(cache, entries, slots, values)
    if len(slots) == 1:
        write(cache, entries, slots - (slots % entries > 0).long(), values)


def require(name: str) -> Fault:
    """A fault that can be planted here. On another release, its code may never run."""
    if name not in FAULTS:
        raise SystemExit(f"REHEARSAL_FAULT is one of {', '.join(FAULTS)}, not {name!r}.")
    wanted, found = FAULTS[name].release, version("vllm").partition("+")[0]
    if found != wanted:
        raise SystemExit(f"The fault {name} can be planted in vLLM {wanted} only, not {found}.")
    return FAULTS[name]


def plant(name: str) -> None:
    planted = require(name)

    @after(planted.module)
    def replace(imported: Any) -> None:
        *parents, function = planted.function.split(".")
        owner = functools.reduce(getattr, parents, imported)
        sound = getattr(owner, function)
        setattr(owner, function, lambda *args, **options: planted.faulty(sound, *args, **options))
