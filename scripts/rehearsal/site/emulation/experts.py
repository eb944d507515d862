"""The experts' matrix products in torch, where vLLM's Triton ones cannot run."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

FP4 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def _expert_matrix(weights: Any, precision: Any, expert: int) -> Tensor:
    codes = weights.storage.data[expert].T.long()
    scales = (precision.weight_scale.storage.data[expert].T.float() - 127).exp2()
    values = FP4.to(codes.device)[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
    return values * scales.repeat_interleave(32, 1)


def in_torch(module: Any) -> None:
    """Replaces the unfused experts. The activation stays vLLM's own."""

    def apply(
        experts: Any,
        output: Tensor,
        hidden_states: Tensor,
        w1: Any,
        w2: Any,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        *unused: object,
        **also_unused: object,
    ) -> None:
        total, config = torch.zeros(output.shape, device=output.device), experts.quant_config
        for expert in topk_ids.unique().tolist():
            rows, places = torch.where(topk_ids == expert)
            wide = hidden_states[rows].float() @ _expert_matrix(w1, config.w1_precision, expert).T
            inner = wide.new_empty(len(rows), wide.shape[1] // 2)
            experts.activation(activation, inner, wide)
            result = inner @ _expert_matrix(w2, config.w2_precision, expert).T
            total.index_add_(0, rows, result * topk_weights[rows, places, None])
        output.copy_(total)

    experts = module.UnfusedOAITritonExperts
    if hasattr(experts.apply, "__wrapped__"):  # the workbench's kernel stays in front
        experts.apply.__wrapped__ = apply
    else:
        experts.apply = apply
