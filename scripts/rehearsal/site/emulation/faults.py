"""Faults to plant in patched vLLM 0.20.1, which show what the canary can see.

Name one with `--set engine.env.REHEARSAL_FAULT=NAME`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emulation import EXPERTS, after

FAULTS: dict[str, tuple[str, str, Callable]] = {}


def fault(module: str, function: str) -> Callable:
    """The fault runs in place of a function, which it gets as its first argument."""

    def register(faulty: Callable) -> None:
        whole = module if "." in module else f"vllm._dsv4lab.{module}"
        FAULTS[faulty.__name__] = whole, function, faulty

    return register


@fault("indexer_logits", "_keys")
def indexer_keys_shuffled(read: Callable, *arguments: Any) -> Tensor:
    """Flat rows are read as tiles of 16 by 16."""
    keys = read(*arguments)
    return keys.reshape(*keys.shape[:-2], -1, 8, 16, 16).transpose(-3, -2).reshape(keys.shape)


@fault("indexer_logits", "_keys")
def indexer_keys_as_fnuz(read: Callable, *arguments: Any) -> Tensor:
    """OCP bytes are read as FNUZ: halved, and minus zero is NaN."""
    keys = read(*arguments)
    return torch.where((keys == 0) & keys.signbit(), torch.nan, keys / 2)


def _shift(out: Tensor, by: Tensor | int, counts: Tensor) -> None:
    out.copy_(torch.where(out < 0, out, (out + by).minimum(counts[:, None] - 1)))


@fault("row_topk", "select")
def topk_not_relative(
    select: Callable, logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, k: int
) -> None:
    """Selections count from the batch's start, and not from their request's."""
    select(logits, starts, ends, out, k)
    _shift(out, starts[:, None], ends - starts)


@fault("row_topk", "select")
def topk_off_by_one(
    select: Callable, logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, k: int
) -> None:
    select(logits, starts, ends, out, k)
    _shift(out, 1, ends - starts)


@fault("mla_cache", "read")
def decode_cache_halved(read: Callable, *arguments: Any) -> Tensor:
    """Decoding alone takes the cache for FNUZ."""
    entries = read(*arguments)
    entries[..., :448] /= 2
    return entries


@fault("mhc", "post")
def mhc_transposed(post: Callable, *arguments: Tensor) -> Tensor:
    return post(*arguments[:-1], arguments[-1].mT)


@fault("grouped_projection", "einsum")
def wo_a_halved(
    einsum: Callable, equation: str, x: tuple, weights: tuple, *rest: Any, **options: Any
) -> None:
    einsum(equation, x, (weights[0], weights[1] / 2), *rest, **options)


@fault(EXPERTS, "swiglu_limit_func")
def gate_and_up_swapped(activate: Callable, out: Tensor, x: Tensor, limit: float) -> None:
    activate(out, x.roll(x.shape[1] // 2, 1), limit)


def plant(name: str) -> None:
    if name not in FAULTS:
        raise SystemExit(f"REHEARSAL_FAULT is one of {', '.join(FAULTS)}, not {name!r}.")
    module, function, faulty = FAULTS[name]

    @after(module)
    def replace(imported: Any) -> None:
        setattr(imported, function, functools.partial(faulty, getattr(imported, function)))
