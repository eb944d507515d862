"""The dense products that vLLM 0.20 has for CUDA alone."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile, fp8

BLOCK = tl.constexpr(128)  # values that share a scale


@triton.jit(do_not_specialize=["count"])
def _dequantise_blocks(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    value_strides: tl.tuple,
    scale_strides: tl.tuple,
    FNUZ: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """From (groups, count, DEPTH), with any strides of the first two axes, to a packed result."""
    group, block = tl.program_id(2).to(tl.int64), tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, real = block * BLOCK + tl.arange(0, BLOCK), rows < count
    scales += group * scale_strides[0] + block * scale_strides[2]
    scale = tl.load(scales + rows * scale_strides[1], real)
    if scale.dtype == tl.uint8:
        scale = fp8.power_of_two(scale)
    bytes = tl.load(values + group * value_strides[0] + rows * value_strides[1] + columns, real)
    tl.store(out + (group * count + rows) * DEPTH + columns, fp8.read(bytes, FNUZ) * scale, real)


@triton.jit(do_not_specialize=["count"])
def _matmul_to_float32(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ALL_DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for first in range(0, ALL_DEPTH, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        rows = tl.load(x + tokens * ALL_DEPTH + depth, tokens < count, 0)
        total = tl.dot(rows, tl.load(weight + columns * ALL_DEPTH + depth[:, None]), total)
    tl.store(out + tokens * WIDTH + columns, total, tokens < count)


def _dequantise(tile: Tile, values: Tensor, scales: Tensor) -> Tensor:
    groups, count, depth = values.shape
    out = values.new_empty(values.shape, dtype=torch.bfloat16)
    scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales
    _dequantise_blocks[triton.cdiv(count, tile["ROWS"]), depth // BLOCK.value, groups](
        *(values.view(torch.uint8), scales, out, count, values.stride()[:2], scales.stride()),
        *(fp8.is_fnuz(values), depth),
        **tile,
    )
    return out


def einsum(
    tile: Tile,
    equation: str,
    activations: tuple[Tensor, Tensor],
    weights: tuple[Tensor, Tensor],
    out: Tensor,
    recipe: tuple[int, ...],
) -> Any:
    if (equation, recipe) != ("bhr,hdr->bhd", (1, BLOCK.value, BLOCK.value)):
        return NotImplemented
    x = _dequantise(tile, *(part.transpose(0, 1) for part in activations))
    blocks = weights[0].unflatten(0, (-1, BLOCK.value))
    matrix = _dequantise(tile, blocks, weights[1][:, None].expand(-1, BLOCK.value, -1))
    torch.bmm(x, matrix.view(len(x), -1, x.shape[2]).mT, out=out.transpose(0, 1))
    return None


def to_float32(tile: Tile, x: Tensor, weight: Tensor) -> Any:
    """The compressor's product of two bfloat16 matrices, with a float32 result."""
    (width, depth), narrow = weight.shape, x.dtype == weight.dtype == torch.bfloat16
    if not narrow or x.dim() != 2 or width % tile["COLUMNS"] or depth % tile["DEPTH"]:
        return NotImplemented
    out = x.new_empty(len(x), width, dtype=torch.float32)
    _matmul_to_float32[width // tile["COLUMNS"], triton.cdiv(len(x), tile["TOKENS"])](
        x.contiguous(), weight.contiguous(), out, len(x), width, depth, **tile
    )
    return out
