"""The attention layer's first output projection: one block-scaled FP8 matrix for each group."""

from __future__ import annotations

import torch

from . import chunks, mla_cache

BLOCK = 128


def _dequantise(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """One scale for each block of the last axis.

    The conversion to FNUZ halves the values and doubles the scales, so reading each tensor as
    its own type is right for both kinds of FP8.
    """
    if scales.element_size() == 1:
        scales = mla_cache.power_of_two(scales.view(torch.uint8))
    blocks = values.float().unflatten(-1, (-1, BLOCK))
    return (blocks * scales[..., None]).flatten(-2).bfloat16()


def einsum(
    equation: str,
    activations: tuple[torch.Tensor, torch.Tensor],
    weights: tuple[torch.Tensor, torch.Tensor],
    out: torch.Tensor,
    recipe: tuple[int, ...],
) -> None:
    """Takes DeepGEMM's arguments. Only DeepGEMM's loader gives the weights an axis of groups."""
    if recipe != (1, BLOCK, BLOCK):
        raise ValueError(f"Scales laid out as {recipe} are not supported.")
    (x, x_scales), (w, w_scales) = activations, weights
    count, groups, depth = x.shape
    matrix = _dequantise(w.unflatten(0, (-1, BLOCK)), w_scales[:, None]).view(groups, -1, depth)
    for part in chunks.rows(count, groups * depth):
        out[part] = torch.einsum(equation, _dequantise(x[part], x_scales[part]), matrix)
