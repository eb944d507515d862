"""Triton kernels that take the place of slower code, at the sizes where they were faster.

Each launcher takes a tile and then the arguments of the function that it replaces. It returns
NotImplemented for a call that it cannot serve. No shape depends on a tensor's values, so a graph
can capture every one.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch

Tile = dict[str, int]  # a kernel's block sizes, with Triton's num_warps and num_stages
Function = Callable[..., Any]


def launcher(name: str) -> Function:
    """The function of this package that is named as module.function."""
    module, _, function = name.partition(".")
    found: Function = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    return found


def instead(current: Function, name: str, tiles: dict[int, Tile | None]) -> Function:
    """`current`, but served by a launcher where the nearest measured size has a tile.

    A call's size is the length of its first tensor, which is its number of tokens.
    """
    fast = launcher(name)
    parameters = fast.__code__.co_argcount  # another model may pass a compiled operator more

    @functools.cache
    def tile_for(tokens: int) -> Tile | None:
        return tiles[min(tiles, key=lambda size: abs(math.log(size / tokens)))] if tokens else None

    @functools.wraps(current, updated=())
    def chosen(*args: Any, **kwargs: Any) -> Any:
        # What torch.compile traces, it fuses by itself.
        if not torch.compiler.is_compiling() and len(args) < parameters:
            first = next(x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
            tile = tile_for(len(first))
            if tile and (result := fast(tile, *args, **kwargs)) is not NotImplemented:
                return result
        return chosen.__wrapped__(*args, **kwargs)

    return chosen
