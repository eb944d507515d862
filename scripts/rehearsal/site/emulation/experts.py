"""The experts' matrix product in torch, since Triton's interpreter cannot run it.

The routing kernels, the activation and the sum around it stay vLLM's own.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

FP4 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
PAIRS = torch.cartesian_prod(FP4, FP4).flip(1)  # the two values in each byte, the low half first
GROUP = 32  # values that share a scale


def _expert_matrix(weights: Any, precision: Any, expert: int) -> Tensor:
    codes = weights.storage.data[expert].T.int()
    scales = (precision.weight_scale.storage.data[expert].T.float() - 127).exp2()
    values = PAIRS.index_select(0, codes.flatten()).view(len(codes), -1, GROUP)
    return values.mul_(scales[..., None]).flatten(1)


def matmul_ogs(
    x: Tensor,
    weights: Any,
    bias: None,
    routing: Any,
    *,
    precision_config: Any,
    y: Tensor,
    gather_indx: Any = None,
    scatter_indx: Any = None,
    gammas: Tensor | None = None,
    fused_activation: None = None,
) -> Tensor:
    """The product as the unfused experts call it. Its rows are sorted by expert."""
    if bias is not None or fused_activation is not None:
        raise NotImplementedError("On a CPU only the unfused experts run: use triton_unfused.")
    if gather_indx is not None:
        x = x[gather_indx.src_indx // routing.n_expts_act]
    result = torch.zeros(len(x), y.shape[-1])  # padding comes last, and belongs to no expert
    start = 0
    for expert, count in enumerate(_counts(routing)):
        rows = slice(start, start + count)
        start += count
        if count:
            result[rows] = x[rows].float() @ _expert_matrix(weights, precision_config, expert).T
    if gammas is not None:
        result *= gammas[:, None]
    if scatter_indx is not None:
        result = result[scatter_indx.src_indx]
    return y.copy_(result.view(y.shape))


def _counts(routing: Any) -> list[int]:
    """How many rows each expert has."""
    ragged = routing.expt_data
    return (ragged.slice_sizes if hasattr(ragged, "slice_sizes") else ragged.hist).tolist()


def _sizes_alone(slice_sizes: Tensor, rows: int) -> SimpleNamespace:
    """In place of the schedule of the product's tiles, which is slow to make and is not needed."""
    return SimpleNamespace(slice_sizes=slice_sizes, block_sizes=None)


def in_torch(module: Any) -> None:
    module.make_ragged_tensor_metadata = _sizes_alone
    module.matmul_ogs = matmul_ogs
