"""Hyper-connections of four streams: two passes over them before a layer, and one after it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile

STREAMS = tl.constexpr(4)
SUMS = tl.constexpr(32)  # for each token: up to 24 projections, and last its sum of squares
COLUMNS = 1024  # that one program mixes


@triton.jit(do_not_specialize=["count"])
def _mhc_project(
    streams: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """One part of the projection. A float32 weight is the sum of two in bfloat16, to 16 bits."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    outputs, part = tl.arange(0, SUMS), tl.program_id(1)
    projected, squares = tl.zeros([TOKENS, SUMS], tl.float32), tl.zeros([TOKENS, DEPTH], tl.float32)
    for first in range(part * DEPTH, WIDTH, PARTS * DEPTH):
        columns = first + tl.arange(0, DEPTH)
        x = tl.load(streams + tokens * WIDTH + columns, tokens < count, 0)
        exact = tl.load(weight + outputs * WIDTH + columns[:, None], outputs < OUTPUTS, 0)
        high = exact.to(tl.bfloat16)
        projected = tl.dot(x, (exact - high).to(tl.bfloat16), tl.dot(x, high, projected))
        squares += x.to(tl.float32) * x.to(tl.float32)
    projected = tl.where(outputs == SUMS - 1, tl.sum(squares, 1)[:, None], projected)
    tl.store(sums + (tokens * PARTS + part) * SUMS + outputs, projected, tokens < count)


@triton.jit
def _summed(sums: tl.tensor, outputs: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.load(sums + tl.arange(0, PARTS)[:, None] * SUMS + outputs), 0)


@triton.jit
def _mhc_collapse(
    streams: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rms_eps: tl.tensor,
    gate_eps: tl.tensor,
    after: tl.tuple,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Collapse the streams. A token's first program also makes what is needed after the layer."""
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)
    sums += token * PARTS * SUMS
    squares = tl.sum(tl.load(sums + tl.arange(0, PARTS) * SUMS + SUMS - 1))
    norm = tl.rsqrt(squares / (STREAMS * HIDDEN) + rms_eps)
    gates = _summed(sums, each, PARTS) * norm * tl.load(scale) + tl.load(bias + each)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(streams + (token * STREAMS + each[:, None]) * HIDDEN + columns, columns < HIDDEN)
    collapsed = tl.sum((tl.sigmoid(gates) + gate_eps)[:, None] * x, 0)
    tl.store(out + token * HIDDEN + columns, collapsed, columns < HIDDEN)
    if after is not None and tl.program_id(1) == 0:
        post_gates, mixing, gain, eps, rounds = after
        logits = _summed(sums, STREAMS + each, PARTS) * norm * tl.load(scale + 1)
        logits += tl.load(bias + STREAMS + each)
        tl.store(post_gates + token * STREAMS + each, tl.sigmoid(logits) * gain)
        cells = tl.arange(0, STREAMS * STREAMS)
        square = _summed(sums, 2 * STREAMS + cells, PARTS) * norm * tl.load(scale + 2)
        square = (square + tl.load(bias + 2 * STREAMS + cells)).reshape(STREAMS, STREAMS)
        matrix = tl.exp(square - tl.max(square, 1)[:, None])
        matrix = matrix / tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0) + eps
        for _ in range(1, rounds):
            matrix /= tl.sum(matrix, 1)[:, None] + eps
            matrix /= tl.sum(matrix, 0) + eps
        tl.store(mixing + token * STREAMS * STREAMS + cells, matrix.reshape(STREAMS * STREAMS))


@triton.jit
def _mhc_post(
    output: tl.tensor,
    streams: tl.tensor,
    gates: tl.tensor,
    mixing: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first, inside = token * STREAMS, columns < HIDDEN
    mixed = tl.load(gates + first + each) * tl.load(output + token * HIDDEN + columns, inside)
    for source in tl.static_range(STREAMS):
        stream = tl.load(streams + (first + source) * HIDDEN + columns, inside)
        mixed += tl.load(mixing + (first + source) * STREAMS + each) * stream
    tl.store(out + (first + each) * HIDDEN + columns, mixed, inside)


def _fits(residual: Tensor) -> bool:
    streams, hidden = residual.shape[-2:]
    return bool(residual.dtype == torch.bfloat16 and streams == STREAMS.value and hidden % 64 == 0)


def _collapse(
    tile: Tile, residual: Tensor, weights: tuple[Tensor, ...], out: Tensor, *settings: Any
) -> None:
    (weight, scale, bias), hidden, parts = weights, residual.shape[-1], tile["PARTS"]
    streams, tokens = residual.contiguous(), out.numel() // hidden
    sums = weight.new_empty(tokens, parts, SUMS.value)
    _mhc_project[triton.cdiv(tokens, tile["TOKENS"]), parts](
        streams, weight, sums, tokens, *weight.shape, **tile
    )
    _mhc_collapse[tokens, triton.cdiv(hidden, COLUMNS)](
        streams, sums, scale, bias, out, *settings, hidden, parts, COLUMNS, num_warps=1
    )


def pre(
    tile: Tile,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    rms_eps: float,
    gate_eps: float,
    sinkhorn_eps: float,
    post_gain: float,
    rounds: int,
) -> Any:
    if not _fits(residual):
        return NotImplemented
    *outer, count, hidden = residual.shape
    gates, mixing = weight.new_empty(*outer, count, 1), weight.new_empty(*outer, count, count)
    layer_input = residual.new_empty(*outer, hidden)
    after = gates, mixing, post_gain, sinkhorn_eps, rounds
    _collapse(tile, residual, (weight, scale, bias), layer_input, rms_eps, gate_eps, after)
    return gates, mixing, layer_input


def post(tile: Tile, output: Tensor, residual: Tensor, gates: Tensor, mixing: Tensor) -> Any:
    if not _fits(residual):
        return NotImplemented
    hidden, out = residual.shape[-1], residual.new_empty(residual.shape)
    inputs = (x.contiguous() for x in (output, residual, gates, mixing))
    grid = output.numel() // hidden, triton.cdiv(hidden, tile["BLOCK"])
    _mhc_post[grid](*inputs, out, hidden, **tile)
    return out


def head(
    tile: Tile,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    out: Tensor,
    rms_eps: float,
    gate_eps: float,
) -> Any:
    if not _fits(residual):
        return NotImplemented
    return _collapse(tile, residual, (weight, scale, bias), out, rms_eps, gate_eps, None)
