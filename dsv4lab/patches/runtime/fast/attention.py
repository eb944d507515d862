"""Sparse attention. All heads share each key, so a program reads it once for many heads.

The softmax runs online, in base 2. The sink enters it as a first key whose value is zero. As in
vLLM's own kernels, an index outside its cache is passed over, and a cached NaN counts as zero.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile, fp8

DIM, PLAIN, GROUP, BODY, TAIL = map(tl.constexpr, (512, 448, 64, 576, 8))  # see ../mla_cache.py
MOST_PARTS = 512  # of all decoding tokens, roughly. Each part takes 128 KiB until it is merged
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # in place of minus infinity, whose differences are NaN


@triton.jit
def _attend(
    q: tl.tensor, keys: tl.tensor, used: tl.tensor, scale: tl.tensor, state: tl.tuple
) -> tl.tuple:
    """Add a block of keys to each head's largest score, sum of weights, and sum of values."""
    best, total, values = state
    scores = tl.where(used, tl.dot(q, keys.T) * (scale * LOG2_E), -float("inf"))
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
    values = tl.dot(weights.to(keys.dtype), keys, values * fading[:, None])
    return new_best, total * fading + tl.sum(weights, 1), values


@triton.jit(do_not_specialize=["count"])
def _sparse_attn_prefill(
    q: tl.tensor,
    kv: tl.tensor,
    indices: tl.tensor,
    lengths: tl.tensor,
    sink: tl.tensor,
    out: tl.tensor,
    index_stride: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIM)
    start, place = token * ALL_HEADS * DIM, heads[:, None] * DIM + columns
    query = tl.load(q + start + place, heads[:, None] < ALL_HEADS, 0)
    best = tl.maximum(tl.load(sink + heads, heads < ALL_HEADS, 0) * LOG2_E, LOWEST)
    total, values = tl.full([HEADS], 1, tl.float32), tl.zeros([HEADS, DIM], tl.float32)
    length = tl.load(lengths + token)
    for first in range(0, length, KEYS):
        listed = first + tl.arange(0, KEYS)
        rows = tl.load(indices + token * index_stride + listed, listed < length, -1)
        used = (rows >= 0) & (rows < count)
        keys = tl.load(kv + rows[:, None].to(tl.int64) * DIM + columns, used[:, None], 0)
        best, total, values = _attend(query, keys, used, scale, (best, total, values))
    tl.store(out + start + place, values * (1 / total)[:, None], heads[:, None] < ALL_HEADS)


@triton.jit
def _attend_cache(
    q: tl.tensor, entries: tl.tuple, scale: tl.tensor, state: tl.tuple, KEYS: tl.constexpr
) -> tl.tuple:
    """Add this program's share of a token's entries in one cache."""
    cache, slots, bounds, page_stride, slot_stride, pages, per_page, halving = entries
    token, groups, columns = tl.program_id(0), tl.arange(0, TAIL)[:, None], tl.arange(0, GROUP)
    start, length = token * slot_stride, tl.load(bounds + token)
    if slot_stride == 0:  # the lists lie end to end
        start, length = length, tl.load(bounds + token + 1) - length
    best, total, values = state
    for first in range(tl.program_id(2) * KEYS, length, tl.num_programs(2) * KEYS):
        listed = first + tl.arange(0, KEYS)
        slot = tl.load(slots + start + listed, listed < length, -1)
        slot = tl.where(slot // per_page < pages, slot, -1)
        page = cache + (slot // per_page).to(tl.int64)[:, None, None] * page_stride
        entry, used = (slot % per_page)[:, None, None], slot[:, None, None] >= 0
        body, tail = page + entry * BODY, page + per_page * BODY + entry * TAIL
        scales = fp8.power_of_two(tl.load(tail + groups, used, 0)) * halving
        plain = fp8.read(tl.load(body + groups * GROUP + columns, used, 0), False)
        plain = tl.where(tl.abs(plain) * halving > 448, 0, plain) * scales  # OCP's codes of NaN
        rotated = tl.load((body + PLAIN).to(tl.pointer_type(tl.bfloat16)) + columns, used, 0)
        keys = tl.where(groups < TAIL - 1, plain.to(tl.bfloat16), rotated)
        keys = tl.where(keys == keys, keys, 0).reshape(KEYS, DIM)
        best, total, values = _attend(q, keys, slot >= 0, scale, (best, total, values))
    return best, total, values


@triton.jit
def _sparse_attn_decode(
    q: tl.tensor,
    window: tl.tuple,
    compressed: tl.tuple,
    parts: tl.tensor,
    log_weights: tl.tensor,
    scale: tl.tensor,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Few tokens would leave the GPU idle, so several programs share each token's keys."""
    heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIM)
    rows, real = tl.program_id(0).to(tl.int64) * ALL_HEADS + heads, heads < ALL_HEADS
    query = tl.load(q + rows[:, None] * DIM + columns, real[:, None], 0)
    nothing = tl.zeros([HEADS], tl.float32)
    state = nothing + LOWEST, nothing, tl.zeros([HEADS, DIM], tl.float32)
    state = _attend_cache(query, window, scale, state, KEYS)
    if compressed is not None:
        state = _attend_cache(query, compressed, scale, state, KEYS)
    best, total, values = state
    rows, total = rows * tl.num_programs(2) + tl.program_id(2), tl.maximum(total, 1e-30)
    tl.store(log_weights + rows, best + tl.log2(total), real)
    tl.store(parts + rows[:, None] * DIM + columns, values / total[:, None], real[:, None])


@triton.jit
def _sparse_attn_decode_merge(
    parts: tl.tensor, log_weights: tl.tensor, sink: tl.tensor, out: tl.tensor, PARTS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    own, columns = row * PARTS + tl.arange(0, PARTS), tl.arange(0, DIM)
    logs, of_sink = tl.load(log_weights + own), tl.load(sink + tl.program_id(1)) * LOG2_E
    best = tl.maximum(tl.max(logs), of_sink)
    weights = tl.exp2(logs - best)
    values = tl.sum(tl.load(parts + own[:, None] * DIM + columns) * weights[:, None], 0)
    tl.store(out + row * DIM + columns, values / (tl.sum(weights) + tl.exp2(of_sink - best)))


class Entries(NamedTuple):
    """The entries of one cache that each token attends to.

    `slots` has a row for each token, and `bounds` their lengths. Or it is flat, and `bounds` has
    each token's start, and then the end.
    """

    cache: Tensor
    slots: Tensor
    bounds: Tensor
    fnuz: bool = False

    def packed(self) -> tuple[Any, ...]:
        cache, slots = self.cache, self.slots
        strides = cache.stride(0), slots.stride(0) if slots.dim() > 1 else 0
        return cache, slots, self.bounds, *strides, *cache.shape[:2], 0.5 if self.fnuz else 1.0


def _fit(*tensors: Tensor) -> bool:
    return all(
        x.is_contiguous() and x.dtype == torch.bfloat16 and x.shape[-1] == DIM.value
        for x in tensors
    )


def prefill(
    tile: Tile,
    *,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    attn_sink: Tensor,
    topk_length: Tensor,
    out: Tensor,
) -> Any:
    if not _fit(q, kv, out):
        return NotImplemented
    tokens, heads, _ = q.shape
    tensors = q, kv, indices, topk_length, attn_sink, out
    _sparse_attn_prefill[tokens, triton.cdiv(heads, tile["HEADS"])](
        *tensors, indices.stride(0), len(kv), sm_scale, heads, **tile
    )
    return out, None, None


def attend(
    tile: Tile, q: Tensor, lists: list[Entries], scale: float, sink: Tensor, out: Tensor
) -> Any:
    """Decode over the window's entries, and the compressed ones if the layer has any."""
    if not _fit(q, out):
        return NotImplemented
    tile, tokens, heads = dict(tile), len(q), q.shape[-2]
    shares = min(tile.pop("PARTS"), triton.next_power_of_2(triton.cdiv(MOST_PARTS, tokens)))
    log_weights = q.new_empty(tokens, heads, shares, dtype=torch.float32)
    parts = log_weights.new_empty(tokens, heads, shares, DIM.value)
    window, compressed = lists[0].packed(), lists[1].packed() if lists[1:] else None
    _sparse_attn_decode[tokens, triton.cdiv(heads, tile["HEADS"]), shares](
        q, window, compressed, parts, log_weights, scale, heads, **tile
    )
    _sparse_attn_decode_merge[tokens, heads](parts, log_weights, sink, out, shares)
    return out, None


def decode(
    tile: Tile,
    *,
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    topk_length: Tensor,
    softmax_scale: float,
    attn_sink: Tensor,
    extra_k_cache: Tensor | None,
    extra_indices_in_kvcache: Tensor | None,
    extra_topk_length: Tensor | None,
    out: Tensor,
    **_kernel_settings: object,
) -> Any:
    lists = [Entries(k_cache, indices, topk_length)]
    if extra_k_cache is not None:
        lists.append(Entries(extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    return attend(tile, q, lists, softmax_scale, attn_sink, out)
