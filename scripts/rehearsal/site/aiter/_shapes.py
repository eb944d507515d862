"""The shapes that AITER refuses on gfx942, as read in its releases 0.1.16.post3 to 0.1.20.post1.

Each check reads shapes and types alone, so it never waits for the GPU.
"""

import os

import torch
from torch import Tensor

GROUP = 128
STREAMS = 4
FUSED_NORM_SIZES = (1280, 2560, 4096, 7168)
LONGEST_FUSED_ROW = 8192
HEADS_IN_A_TILE = 16
HALVES = (torch.bfloat16, torch.float16)


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise RuntimeError(f"AITER would refuse this: {problem}.")


def _two_blocks(kernel: str, residual: Tensor, block: int) -> None:
    _, streams, hidden = residual.shape
    require(streams == STREAMS, f"{kernel} takes {STREAMS} streams, not {streams}")
    require(
        hidden % block == 0 and hidden >= 2 * block,
        f"{kernel} needs two or more whole blocks of {block}, and the hidden size is {hidden}",
    )


def mhc_pre(residual: Tensor, with_norm: bool) -> None:
    """From csrc/kernels/mhc_kernels.cu. Only large batches get a smaller block."""
    _two_blocks("mhc_pre", residual, 256)
    hidden = residual.shape[2]
    require(
        not with_norm or hidden in FUSED_NORM_SIZES,
        f"mhc_pre fuses the norm at the hidden sizes {FUSED_NORM_SIZES}, not at {hidden}",
    )


def mhc_post(residual: Tensor) -> None:
    """From csrc/kernels/mhc_kernels.cu. It takes the largest block that divides the size."""
    _two_blocks("mhc_post", residual, 512 if residual.shape[2] % 512 == 0 else 256)


def quantiser(x: Tensor) -> None:
    """From aiter/ops/quant.py and csrc/kernels/quant_kernels.cu."""
    width = x.shape[-1]
    require(width % GROUP == 0, f"the quantiser takes groups of {GROUP}, and a row has {width}")
    require(x.is_contiguous(), "the quantiser takes a contiguous tensor")


def fused_norm(x: Tensor, weight: Tensor) -> None:
    """From csrc/kernels/fused_qk_rmsnorm_group_quant.cu."""
    require(x.ndim == 2 and x.stride(1) == 1, "the fused norm takes a matrix with dense rows")
    require(
        x.dtype in HALVES and weight.dtype == x.dtype,
        f"the fused norm takes one 16-bit type, not {x.dtype} and {weight.dtype}",
    )
    require(
        x.shape[1] <= LONGEST_FUSED_ROW,
        f"the fused norm takes rows of up to {LONGEST_FUSED_ROW}, not {x.shape[1]}",
    )


def shuffled(weights: Tensor, layout: tuple[int, int]) -> None:
    """From aiter/ops/shuffle.py."""
    rows, columns = weights.shape[-2:]
    tile_rows, tile_columns = layout[0], 2 * layout[1]
    require(
        rows % tile_rows == 0 and columns % tile_columns == 0,
        f"shuffled weights have tiles of {tile_rows} by {tile_columns}, and these are {rows} by "
        f"{columns}",
    )


def block_product(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, dtype: torch.dtype
) -> None:
    """From aiter/ops/gemm_op_a8w8.py and csrc/ck_gemm_a8w8_blockscale."""
    require(dtype in HALVES, f"the block-scale product gives a 16-bit type, not {dtype}")
    require(
        a.dtype == b.dtype == torch.float8_e4m3fnuz,
        f"the block-scale product takes FNUZ, not {a.dtype} and {b.dtype}",
    )
    require(
        a_scales.dtype == b_scales.dtype == torch.float32,
        f"the block-scale product takes float32 scales, not {a_scales.dtype} and {b_scales.dtype}",
    )
    require(
        a.shape[1] % GROUP == 0,
        f"the block-scale product takes groups of {GROUP}, and a row has {a.shape[1]}",
    )


def indexer_queries(heads: int, dim: int) -> None:
    """From FlyDSL's fp8_mqa_logits.py. A CPU may have fewer heads than a tile, to save time."""
    require(
        heads.bit_count() == 1 and dim.bit_count() == 1 and dim >= 32,
        f"the indexer takes powers of two, and a size from 32, not {heads} heads of {dim}",
    )
    require(
        heads >= HEADS_IN_A_TILE or os.environ.get("REHEARSAL_DEVICE") == "cpu",
        f"the indexer's scores need {HEADS_IN_A_TILE} heads or more, not {heads}",
    )
