"""Torch stand-ins for the few AITER functions on this model's path. This is not AITER."""

import enum
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from aiter import _shapes

GROUP, FNUZ_MAX = 128, 224
QuantType = enum.Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128")
dtypes = SimpleNamespace(fp8=torch.float8_e4m3fnuz, bf16=torch.bfloat16, fp32=torch.float32)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def _quantise(x: Tensor, quant_dtype: torch.dtype, **options: object) -> tuple[Tensor, Tensor]:
    _shapes.quantiser(x)
    groups = x.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / FNUZ_MAX
    return (groups / scales[..., None]).flatten(-2).to(quant_dtype), scales


def get_hip_quant(kind: QuantType) -> Callable[..., tuple[Tensor, Tensor]]:
    assert kind is QuantType.per_1x128, kind
    return _quantise


def gemm_a8w8_blockscale(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    _shapes.block_product(a, b, a_scales, b_scales, dtype)
    b_scales = b_scales.repeat_interleave(GROUP, 0)[: len(b)]
    a, b = (
        (values.float().unflatten(1, (-1, GROUP)) * scales[..., None]).flatten(1)
        for values, scales in ((a, a_scales), (b, b_scales))
    )
    return a.to(dtype) @ b.to(dtype).T if a.is_cuda else (a @ b.T).to(dtype)


def gemm_a8w8_blockscale_bpreshuffle(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """ops/shuffle.py leaves the weights in their order."""
    _shapes.shuffled(b, (16, 16))
    return gemm_a8w8_blockscale(a, b, a_scales, b_scales, dtype)
