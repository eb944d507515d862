"""The norms, the rotation and the window cache's insert, each pass fused into one launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile, fp8
from .attention import BODY, DIM, PLAIN, TAIL


@triton.jit
def _normalise(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor, N: tl.constexpr
) -> None:
    columns = tl.arange(0, triton.next_power_of_2(N))
    row = tl.load(x + columns, columns < N, 0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / N + eps) * tl.load(weight + columns, columns < N)
    tl.store(out + columns, row, columns < N)


@triton.jit
def _rms_norm_pair(
    q: tl.tuple, kv: tl.tuple, eps: tl.tensor, Q: tl.constexpr, KV: tl.constexpr
) -> None:
    """Each tuple has the rows, their stride, the weight and the result."""
    token = tl.program_id(0).to(tl.int64)
    _normalise(q[0] + token * q[1], q[2], q[3] + token * Q, eps, Q)
    _normalise(kv[0] + token * kv[1], kv[2], kv[3] + token * KV, eps, KV)


@triton.jit
def _rotate(x: tl.tensor, cos_sin: tl.tensor) -> tl.tensor:
    """Turn the neighbouring pairs after the plain values. The others are turned by zero."""
    pair, pairs = tl.arange(0, DIM // 2) - PLAIN // 2, (DIM - PLAIN) // 2
    cos = tl.load(cos_sin + pair, pair >= 0, 1).to(tl.float32)
    sin = tl.load(cos_sin + pairs + pair, pair >= 0, 0).to(tl.float32)
    first, second = x.reshape(x.shape[0], DIM // 2, 2).split()
    return tl.join(first * cos - second * sin, first * sin + second * cos).reshape(x.shape)


@triton.jit(do_not_specialize=["stored"])
def _qnorm_rope_insert(
    q: tl.tensor,
    kv: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    stored: tl.tensor,
    page_stride: tl.tensor,
    eps: tl.tensor,
    PER_PAGE: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    OUT_HEADS: tl.constexpr,
    FNUZ: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    cos_sin += tl.load(positions + token) * (DIM - PLAIN)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    x = tl.load(q + (token * ALL_HEADS + heads) * DIM + columns, heads < ALL_HEADS, 0)
    x = x.to(tl.float32)
    x = _rotate(x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None], cos_sin)
    tl.store(out + (token * OUT_HEADS + heads) * DIM + columns, x, heads < OUT_HEADS)
    slot = tl.load(slots + token, (token < stored) & (tl.program_id(1) == 0), -1).to(tl.int64)
    if slot >= 0:
        key = _rotate(tl.load(kv + token * DIM + columns).to(tl.float32), cos_sin).to(tl.bfloat16)
        groups = key.to(tl.float32).reshape(TAIL, DIM // TAIL)
        largest = tl.maximum(tl.max(tl.abs(groups), 1), 1e-4).to(tl.int32, bitcast=True)
        # The least power of two that brings it within 1.75 * 2**8, or for FNUZ half of that.
        exponents = ((largest + 0x1FFFFF) >> 23) - (7 if FNUZ else 8)
        plain = fp8.write(groups * fp8.power_of_two(254 - exponents)[:, None], FNUZ)
        page, entry = cache + slot // PER_PAGE * page_stride, slot % PER_PAGE
        body, group = page + entry * BODY, tl.arange(0, TAIL)
        tl.store(body + columns, plain.reshape(1, DIM), columns < PLAIN)
        tl.store((body - PLAIN).to(tl.pointer_type(tl.bfloat16)) + columns, key, columns >= PLAIN)
        tail = page + PER_PAGE * BODY + entry * TAIL
        tl.store(tail + group, tl.where(group < TAIL - 1, exponents, 0))


def norms(
    tile: Tile, q: Tensor, kv: Tensor, q_weight: Tensor, kv_weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    new_q, new_kv = q.new_empty(q.shape), kv.new_empty(kv.shape)
    rows = (q, q.stride(0), q_weight, new_q), (kv, kv.stride(0), kv_weight, new_kv)
    _rms_norm_pair[(len(q),)](*rows, eps, q.shape[1], kv.shape[1], **tile)
    return new_q, new_kv


def insert(
    tile: Tile,
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    eps: float,
    page_entries: int,
    out: Tensor | None = None,
    fnuz: bool = False,
) -> Any:
    """With `out`, the queries go there, and its further heads become zero."""
    if not (q.is_contiguous() and q.dtype == torch.bfloat16 and q.shape[2] == DIM.value):
        return NotImplemented
    out = q if out is None else out
    tensors = q, kv.contiguous(), cache, slots, positions, cos_sin, out
    sizes = page_entries, q.shape[1], out.shape[1]
    _qnorm_rope_insert[len(q), triton.cdiv(out.shape[1], tile["HEADS"])](
        *tensors, len(slots), cache.stride(0), eps, *sizes, fnuz, **tile
    )
    return out
