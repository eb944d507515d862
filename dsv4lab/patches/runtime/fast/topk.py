"""The indexer's top-k, and the experts' router. Of equal scores, the earliest wins."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile


@triton.jit
def _ordered(row: tl.tensor, columns: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Scores as unsigned integers in the same order. Beyond the row's end they are zero."""
    bits = tl.load(row + columns, columns < length, 0).to(tl.int32, bitcast=True)
    keys = bits ^ ((bits >> 31) | -0x80000000)
    return tl.where(columns < length, keys, 0).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["row_stride"])
def _topk_per_row(
    logits: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    out_stride: tl.tensor,
    k: tl.tensor,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find the k-th score two bits at a time, then list what lies above it and enough ties."""
    token, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    start = tl.load(starts + token)
    row, length = logits + token * row_stride + start, tl.maximum(tl.load(ends + token) - start, 0)
    out += token * out_stride
    limit, above = tl.zeros([], tl.uint32), 0
    if length > k:
        for step in range(16):
            tried = limit | (tl.arange(0, 4).to(tl.uint32) << (30 - 2 * step))
            reaching = tl.zeros([4, BLOCK], tl.int32)
            for first in range(0, length, BLOCK):
                reaching += _ordered(row, first + block, length) >= tried[:, None]
            counts = tl.sum(reaching, 1)
            limit = tl.max(tl.where(counts >= k, tried, limit))
            above = tl.maximum(above, tl.max(tl.where(counts < k, counts, 0)))
    listed, ties_left = 0, k - above
    for first in range(0, length, BLOCK):
        keys = _ordered(row, first + block, length)
        tied = ((keys == limit) & (first + block < length)).to(tl.int32)
        taken = (keys > limit) | ((tied == 1) & (tl.cumsum(tied) <= ties_left))
        tl.store(out + listed + tl.cumsum(taken.to(tl.int32)) - 1, first + block, taken)
        listed, ties_left = listed + tl.sum(taken.to(tl.int32)), ties_left - tl.sum(tied)
    for first in range(listed, PLACES, BLOCK):
        tl.store(out + first + block, -1, first + block < PLACES)


@triton.jit
def _moe_route(
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    words: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    gain: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """The bias decides which experts are taken, and not their weights. A table decides by word."""
    token = tl.program_id(0).to(tl.int64)
    experts, places = tl.arange(0, EXPERTS), tl.arange(0, triton.next_power_of_2(K))
    x = tl.load(logits + token * EXPERTS + experts).to(tl.float32)
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    scores = tl.sqrt(tl.maximum(x, 0) + log1p)
    if table is not None:
        chosen = tl.load(table + tl.load(words + token) * K + places, places < K, -1)
    else:
        chosen, left = tl.full(places.shape, -1, tl.int32), scores + tl.load(bias + experts)
        left = tl.where(left == left, left, 0)  # a padding token's NaN still takes K experts
        for place in tl.static_range(K):
            best = tl.argmax(left, 0)
            chosen = tl.where(places == place, best, chosen)
            left = tl.where(experts == best, -float("inf"), left)
    picked = tl.sum(tl.where(chosen[:, None] == experts, scores, 0), 1)
    tl.store(weights + token * K + places, picked / tl.sum(picked) * gain, places < K)
    tl.store(ids + token * K + places, chosen, places < K)


def select(tile: Tile, logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, k: int) -> Any:
    if logits.dtype != torch.float32 or logits.stride(1) != 1:
        return NotImplemented
    strides = logits.stride(0), out.stride(0)
    _topk_per_row[(len(out),)](logits, starts, ends, out, *strides, k, out.shape[1], **tile)
    return None


def route(
    tile: Tile,
    hidden_states: Tensor,
    gating_output: Tensor,
    scoring_func: str,
    e_score_correction_bias: Tensor | None,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    input_tokens: Tensor | None = None,
    hash_indices_table: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    bias_vl: Tensor | None = None,
    image_sentinel_lo: int = 0,
) -> Any:
    """vLLM's fused_topk_bias, as DeepSeek-V4 calls it."""
    (tokens, experts), choosers = gating_output.shape, (e_score_correction_bias, hash_indices_table)
    usual = scoring_func == "sqrtsoftplus" and renormalize and experts.bit_count() == 1
    if not usual or bias_vl is not None or all(chooser is None for chooser in choosers):
        return NotImplemented
    weights = gating_output.new_empty(tokens, topk, dtype=torch.float32)
    ids = weights.new_empty(tokens, topk, dtype=indices_type or torch.int32)
    tensors = gating_output.contiguous(), *choosers, input_tokens, weights, ids
    _moe_route[(tokens,)](*tensors, routed_scaling_factor, experts, topk, **tile)
    return weights, ids
