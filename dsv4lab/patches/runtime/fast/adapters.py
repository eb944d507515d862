"""The launchers under the arguments of vLLM's own functions, which it passes by these names."""

import functools
import inspect
import operator
from typing import Any

import torch
from torch import Tensor

from . import Function, Tile, attention, experts, indexer, mhc, qnorm_rope
from .attention import Entries


@functools.cache
def window_is_fnuz() -> bool:
    """From vLLM 0.24 the window's cache is in the GPU's own FP8. The compressed one stays OCP."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as reader

    return current_platform.is_fp8_fnuz() and "IS_FNUZ_EXTRA" in inspect.getsource(reader)


def sparse_prefill(
    tile: Tile,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    topk_length: Tensor | None,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    attn_sink: Tensor | None,
    output: Tensor,
    ragged_indices: Tensor | None = None,
    ragged_indptr: Tensor | None = None,
    kv_cache_dtype: str = "auto",
) -> Any:
    if (
        ragged_indices is not None
        or topk_length is None
        or attn_sink is None
        or "fp4" in kv_cache_dtype
    ):
        return NotImplemented
    lists = {"indices": indices, "topk_length": topk_length}
    return attention.prefill(
        tile, q=q, kv=kv, **lists, sm_scale=scale, attn_sink=attn_sink, out=output
    )


def sparse_decode(
    tile: Tile,
    q: Tensor,
    kv_cache: Tensor,
    swa_k_cache: Tensor,
    swa_only: bool,
    topk_indices: Tensor | None,
    topk_lens: Tensor | None,
    swa_indices: Tensor,
    swa_lens: Tensor,
    swa_ragged_indices: Tensor | None,
    swa_ragged_indptr: Tensor | None,
    topk_ragged_indices: Tensor | None,
    topk_ragged_indptr: Tensor | None,
    attn_sink: Tensor | None,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    output: Tensor,
    extra_cache_nan_free: bool = False,
    adaptive_splits: bool = False,
    inv_rope_positions: Tensor | None = None,
    inv_rope_cos_sin_cache: Tensor | None = None,
    output_mxfp8: object = None,
) -> Any:
    """Later releases ask how many rows it has rotated back, and rotate the others themselves."""
    lists = [Entries(swa_k_cache, swa_ragged_indices, swa_ragged_indptr, window_is_fnuz())]
    if not swa_only:
        lists.append(Entries(kv_cache, topk_ragged_indices, topk_ragged_indptr))
    if attn_sink is None or output_mxfp8 is not None or any(each.slots is None for each in lists):
        return NotImplemented
    result = attention.attend(tile, q, lists, scale, attn_sink, output)
    return result if result is NotImplemented else 0


def mhc_pre(
    tile: Tile,
    self: object,
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 1,
    norm_weight: Tensor | None = None,
    norm_eps: float = 0.0,
) -> Any:
    if norm_weight is not None:
        return NotImplemented
    settings = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    return mhc.pre(tile, residual, fn, hc_scale, hc_base, *settings)


def mhc_post(
    tile: Tile,
    self: object,
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
) -> Any:
    return mhc.post(tile, x, residual, post_layer_mix, comb_res_mix)


def insert(
    tile: Tile,
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    heads: int,
    eps: float,
    page_entries: int,
) -> Any:
    """The compiled operator, which returns the queries with zeros for padding heads."""
    out = q.new_empty(len(q), heads, q.shape[2])
    return qnorm_rope.insert(
        tile, q, kv, cache, slots, positions, cos_sin, eps, page_entries, out, window_is_fnuz()
    )


def indexer_prefill(
    tile: Tile,
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
) -> Any:
    keys, scales = kv[0].to(torch.float16), kv[1].contiguous()
    return indexer.scores(tile, q, keys, scales, weights, cu_seqlen_ks, cu_seqlen_ke)


def indexer_decode(
    tile: Tile,
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: object,
    max_model_len: int,
) -> Any:
    """With these arguments, vLLM keeps a page of more than one key shuffled."""
    paged = kv_cache_fp8, weights, block_tables, max_model_len, context_lens
    return indexer.decode(tile, q_fp8, *paged, shuffled=kv_cache_fp8.shape[1] > 1)


@functools.cache
def _scale_reader() -> Function:
    """`triton_kernels` 3.8 renamed the scales' field. A vLLM that supports it has a helper."""
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    return getattr(mxfp4_utils, "weight_mx_scale", operator.attrgetter("weight_scale"))


def _rows(weights: Any, precision: Any) -> tuple[Tensor, Tensor] | None:
    """The codes and exponents, one row for each output. None if vLLM has rearranged them."""
    stored = weights.storage, _scale_reader()(precision).storage
    if any(type(each.layout).__name__ != "StridedLayout" for each in stored):
        return None
    codes, exponents = (each.data.mT for each in stored)
    # With triton_kernels 3.8, vLLM stores the exponents column by column.
    dense = exponents.is_contiguous() or exponents.mT.is_contiguous()
    return (codes, exponents) if codes.is_contiguous() and dense else None


def unfused_experts(
    tile: Tile,
    self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Any,
    w2: Any,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    global_num_experts: int,
    expert_map: Tensor | None,
    a1q_scale: object,
    a2_scale: object,
    workspace13: Tensor,
    workspace2: Tensor,
    expert_tokens_meta: object,
    apply_router_weight_on_input: bool,
) -> Any:
    """vLLM's UnfusedOAITritonExperts.apply."""
    config = self.quant_config
    up, down = _rows(w1, config.w1_precision), _rows(w2, config.w2_precision)
    extras = config.w1_bias, config.w2_bias, expert_map, self._lora_context
    limit, routing = config.gemm1_clamp_limit, (topk_weights, topk_ids)
    usual = activation.name == "SILU" and not apply_router_weight_on_input
    if not (up and down and usual and limit) or any(extra is not None for extra in extras):
        return NotImplemented
    scratch = workspace13, workspace2
    return experts.products(tile, hidden_states, up, down, routing, limit, scratch, output)
