"""Stands in for AITER's reordering of weights. The stand-in products read them in their order."""

from torch import Tensor

from aiter import _shapes


def shuffle_weight(weights: Tensor, layout: tuple[int, int]) -> Tensor:
    _shapes.shuffled(weights, layout)
    return weights
