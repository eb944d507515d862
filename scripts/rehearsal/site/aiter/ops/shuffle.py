"""Stands in for AITER's reordering of weights. The stand-in products read them in their order."""

from torch import Tensor


def shuffle_weight(weights: Tensor, layout: tuple[int, int]) -> Tensor:
    return weights
