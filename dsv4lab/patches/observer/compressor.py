"""A compressor: every 4 or 128 tokens become one entry, a mean weighted by a softmax of gates.

With a ratio of 4 the groups overlap. A token then has two halves of values and of gates: the first
for the next group's entry, and the second for its own group's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import caches
from .caches import Cache
from .checkpoint import Checkpoint, rotate
from .step import Request, Step, distance, length

OVERLAPPING = 4
PART_OF_A_VECTOR = 0.02  # its plain and its rotary part each count as at least this much of it


def distance_by_part(got: Tensor, expected: Tensor, rotary: int) -> Tensor:
    """The larger distance of the plain and the rotary channels, so the many cannot hide the few."""
    at_least = PART_OF_A_VECTOR * length(expected)
    return torch.maximum(
        distance(got[..., :-rotary], expected[..., :-rotary], at_least),
        distance(got[..., -rotary:], expected[..., -rotary:], at_least),
    )


class Compressor:
    """`module` is vLLM's, and `name` is its name in the checkpoint."""

    def __init__(self, module: Any, weights: Checkpoint, layer: int, name: str, table_of: str):
        self.weights = weights
        self.layer = layer
        self.name = name
        self.ratio = weights.config["compress_ratios"][layer]
        self.speeds = weights.speeds(compressed=True)
        is_the_indexers = ".indexer." in name
        self.operator = "indexer_compressor" if is_the_indexers else "compressor"
        entries = module._static_forward_context[module.k_cache_prefix].kv_cache
        self.cache = Cache(entries, table_of, caches.KEYS if is_the_indexers else caches.ENTRIES)
        self.states = Cache(module.state_cache.kv_cache, module.state_cache.prefix, caches.STATES)

    def check(self, step: Step, x: Tensor, projected: Tensor) -> None:
        """After the compressor has run on `projected`, which are the values and gates of x."""
        weights = self.weights
        values, gates = projected.float().chunk(2, -1)
        errors = torch.maximum(
            distance(values, x.float() @ weights.matrix(f"{self.name}.wkv").T),
            distance(gates, x.float() @ weights.matrix(f"{self.name}.wgate").T),
        )
        step.judge("compressor_projection", self.layer, errors)

        gates = gates + weights.values(f"{self.name}.ape")[step.positions % self.ratio]

        def measure(states: Tensor) -> Tensor:
            return distance(states.unflatten(1, (2, -1)), torch.stack([values, gates], 1))

        states = self.states.written(step, step.rows, step.positions, measure)
        step.judge("compressor_state", self.layer, measure(states))

        step.seen.add((self.operator, self.layer))  # most steps of decoding complete no group
        for request in step.requests:
            if (request.last + 1) // self.ratio > request.first // self.ratio:
                self._check_entries(step, request)

    def _check_entries(self, step: Step, request: Request) -> None:
        first = request.first // self.ratio
        stop = (request.last + 1) // self.ratio
        indices = torch.arange(first, stop, device=step.rows.device)
        pooled = self.weights.normalise(
            self._pooled(step, request, first, stop), f"{self.name}.norm"
        )
        expected = rotate(pooled, indices * self.ratio, self.speeds)

        def measure(entries: Tensor) -> Tensor:
            if self.cache.forms is caches.KEYS:  # one scale serves both parts
                return distance(entries, expected)
            return distance_by_part(entries, expected, 2 * len(self.speeds))

        rows = request.rows.start + (indices + 1) * self.ratio - 1 - request.first
        entries = self.cache.written(step, rows, indices, measure)
        step.judge(self.operator, self.layer, measure(entries), rows)

    def _pooled(self, step: Step, request: Request, first: int, stop: int) -> Tensor:
        """The weighted means of the groups from `first` to before `stop`."""
        overlaps = self.ratio == OVERLAPPING
        start = max(first - overlaps, 0)
        states = self.states.span(
            step, self.layer, request.rows, start * self.ratio, stop * self.ratio
        )
        values, gates = states.unflatten(0, (-1, self.ratio)).chunk(2, -1)
        if overlaps:
            values = _with_the_group_before(values, 0)[first - start :]
            gates = _with_the_group_before(gates, -torch.inf)[first - start :]
        return (values * gates.softmax(1)).sum(1)


def _with_the_group_before(groups: Tensor, before_the_first: float) -> Tensor:
    for_next, own = groups.chunk(2, -1)
    earlier = torch.cat([torch.full_like(own[:1], before_the_first), for_next[:-1]])
    return torch.cat([earlier, own], 1)
