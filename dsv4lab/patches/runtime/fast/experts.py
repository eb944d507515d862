"""The MXFP4 experts: a sort by expert, two products, and a sum. SiLU is part of the first product.

A pair is a token and one of its experts. A weight's byte holds two values, the earlier one in its
low half, and 32 values share an exponent.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile

GROUP = tl.constexpr(32)
# Moved into a bfloat16, a value's bits are worth 2**-126 of it. Its scale makes up for all but this
# many doublings, so that no scale overflows, and the sum makes up for the rest.
HEADROOM = tl.constexpr(32)


@triton.jit(do_not_specialize=["pairs"])
def _moe_sort(
    ids: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """List one expert's pairs, after those of the experts before it. A negative id has none."""
    expert, block = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        found = tl.load(ids + first + block, first + block < pairs, -1)
        earlier += (found >= 0) & (found < expert)
    start, count = tl.sum(earlier), 0
    for first in range(0, pairs, BLOCK):
        own = (tl.load(ids + first + block, first + block < pairs, -1) == expert).to(tl.int32)
        tl.store(order + start + count + tl.cumsum(own) - 1, first + block, own == 1)
        count += tl.sum(own)
    tl.store(counts + expert, count)


@triton.jit
def _unpack(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Rows of weights in bfloat16, too small by 2**HEADROOM."""
    # Both values of a byte are worked on in one word. A sign moves by 12 bits, and the rest by 6.
    both = (((codes.to(tl.uint32) * 0x1001) & 0x000F000F) * 0x1040) & 0x81C081C0
    values = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    scales = ((exponents.to(tl.uint16) + (126 - HEADROOM)) << 7).to(tl.bfloat16, bitcast=True)
    scaled = values.reshape(scales.shape[0], scales.shape[1], GROUP) * scales[:, :, None]
    return scaled.reshape(codes.shape[0], 2 * codes.shape[1])


@triton.jit
def _moe_product(
    x: tl.tensor,
    codes: tl.tensor,
    exponents: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    limit: tl.tensor,
    PAIRS_A_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_DEPTH: tl.constexpr,
    EXPONENT_ROW_STRIDE: tl.constexpr,
    EXPONENT_GROUP_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Some pairs of one expert times some of its columns. With a `limit`, the gated activation."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    blocks = tl.cdiv(sizes, PAIRS)
    before = tl.cumsum(blocks) <= tl.program_id(1)
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    ranks = (tl.program_id(1) - tl.sum(tl.where(before, blocks, 0))) * PAIRS + tl.arange(0, PAIRS)
    real = ranks < tl.load(counts + expert)
    pairs = tl.load(order + tl.sum(tl.where(before, sizes, 0)) + ranks, real, 0).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if limit is not None:  # eight gates, then their eight values, and so on
        columns = columns // 16 * 8 + columns % 8 + columns // 8 % 2 * (WIDTH // 2)
    rows = expert.to(tl.int64) * WIDTH + columns[:, None]
    x += pairs // PAIRS_A_ROW * ALL_DEPTH + tl.arange(0, DEPTH)[:, None]
    codes += rows * (ALL_DEPTH // 2) + tl.arange(0, DEPTH // 2)
    exponents += expert.to(tl.int64) * WIDTH * (ALL_DEPTH // GROUP)
    exponents += columns[:, None] * EXPONENT_ROW_STRIDE
    exponents += tl.arange(0, DEPTH // GROUP) * EXPONENT_GROUP_STRIDE
    total = tl.zeros([COLUMNS, PAIRS], tl.float32)
    for step in range(ALL_DEPTH // DEPTH):
        step_codes = tl.load(codes + step * (DEPTH // 2))
        step_exponents = tl.load(exponents + step * (DEPTH // GROUP) * EXPONENT_GROUP_STRIDE)
        total = tl.dot(_unpack(step_codes, step_exponents), tl.load(x + step * DEPTH), total)
    total *= 2.0**HEADROOM
    if limit is not None:
        halves = total.to(tl.bfloat16).reshape(COLUMNS // 16, 2, 8, PAIRS).permute(0, 2, 3, 1)
        gate, value = halves.reshape(COLUMNS // 2, PAIRS, 2).to(tl.float32).split()
        gate, value = tl.minimum(gate, limit), tl.clamp(value, -limit, limit)
        inner = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[:, None]
        tl.store(out + pairs * (WIDTH // 2) + inner, gate * tl.sigmoid(gate) * value, real)
    else:
        tl.store(out + pairs * WIDTH + columns[:, None], total, real)


@triton.jit
def _moe_sum(
    parts: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(K):
        pair = token * K + place
        used = (columns < HIDDEN) & (tl.load(ids + pair) >= 0)
        total += tl.load(weights + pair) * tl.load(parts + pair * HIDDEN + columns, used, 0)
    tl.store(out + token * HIDDEN + columns, total, columns < HIDDEN)


def _layout(exponents: Tensor) -> dict[str, int]:
    """A weight's sizes and strides, as `_moe_product` names them."""
    experts, width, groups = exponents.shape
    return {
        "EXPERTS": experts,
        "WIDTH": width,
        "ALL_DEPTH": groups * GROUP.value,
        "EXPONENT_ROW_STRIDE": exponents.stride(1),
        "EXPONENT_GROUP_STRIDE": exponents.stride(2),
    }


def products(
    tile: Tile,
    x: Tensor,
    up: tuple[Tensor, Tensor],
    down: tuple[Tensor, Tensor],
    routing: tuple[Tensor, Tensor],
    limit: float,
    scratch: tuple[Tensor, Tensor],
    out: Tensor,
) -> Any:
    """`up` and `down` are codes and exponents, with a row for each output.

    The codes are contiguous. An expert's exponents may be stored row by row or column by column.
    `scratch` holds each pair's inner and final values. `out` may share the first one's memory.
    """
    (tokens, hidden), (experts, width, _), columns = x.shape, up[0].shape, tile["COLUMNS"]
    if any(size % block for size in (hidden, width // 2) for block in (columns, tile["DEPTH"])):
        return NotImplemented
    (weights, ids), (inner, parts) = (each.contiguous() for each in routing), scratch
    pairs, k = ids.numel(), ids.shape[1]
    order, counts = (ids.new_empty(size, dtype=torch.int32) for size in (pairs, experts))
    _moe_sort[(experts,)](ids, order, counts, pairs, 2048)
    blocks = min(pairs, pairs // tile["PAIRS"] + experts)
    up_layout = _layout(up[1]) | tile
    _moe_product[width // columns, blocks](
        x.contiguous(), *up, order, counts, inner, float(limit), PAIRS_A_ROW=k, **up_layout
    )
    down_layout = _layout(down[1]) | tile
    _moe_product[hidden // columns, blocks](
        inner, *down, order, counts, parts, None, PAIRS_A_ROW=1, **down_layout
    )
    _moe_sum[tokens, triton.cdiv(hidden, 1024)](parts, weights, ids, out, k, hidden, 1024)
    return None
