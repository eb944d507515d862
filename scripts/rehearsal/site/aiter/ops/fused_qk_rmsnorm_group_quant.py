"""Stands in for the two low-rank norms, which vLLM takes from AITER since 0.29."""

from torch import Tensor

from aiter import GROUP, _quantise, _shapes, rms_norm


def fused_qk_rmsnorm_group_quant(
    *,
    q: Tensor,
    q_weight: Tensor,
    q_epsilon: float,
    q_out_quantized: Tensor,
    q_out_scale: Tensor,
    k: Tensor,
    k_weight: Tensor,
    k_epsilon: float,
    k_out: Tensor,
    group_size: int,
    transpose_scale: bool,
) -> None:
    assert group_size == GROUP, group_size
    _shapes.fused_norm(q, q_weight)
    _shapes.fused_norm(k, k_weight)
    values, scales = _quantise(rms_norm(q.float(), q_weight, q_epsilon), q_out_quantized.dtype)
    q_out_quantized.copy_(values)
    q_out_scale.copy_(scales)
    k_out.copy_(rms_norm(k, k_weight, k_epsilon))
