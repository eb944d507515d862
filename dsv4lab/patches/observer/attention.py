"""An attention layer: its projections, RoPE, the window's cache, and the attention itself.

A token attends to the last 128 tokens, and to the compressed entries before it. On a layer with an
indexer, those are the entries that the engine's indexer selected.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from ..runtime import chunks, sparse_attention
from . import caches
from .caches import Cache
from .checkpoint import VARIANTS, Checkpoint, product, rotate, variants_of
from .compressor import OVERLAPPING, Compressor, distance_by_part
from .indexer import Indexer
from .step import (
    LIMITS,
    NOT_A_NUMBER,
    SMALLEST,
    Request,
    Step,
    distance,
    distance_of_product,
    length,
    log,
)

PART_OF_AN_ANGLE = 2e-5  # in float32, an angle of many turns is only so exact
PART_OF_ALL_HEADS = 0.02  # a head's output counts as at least this much of its token's largest


class Attention:
    """`module` is vLLM's. `heads` are those of this rank."""

    def __init__(self, module: Any, weights: Checkpoint, layer: int, heads: slice) -> None:
        self.weights = weights
        self.layer = layer
        self.heads = heads
        self.name = f"layers.{layer}.attn"
        self.ratio = weights.config["compress_ratios"][layer]
        self.speeds = weights.speeds(compressed=self.ratio > 1)
        self.rope_table = module.rotary_emb.cos_sin_cache
        window = module.swa_cache_layer
        self.window = Cache(window.kv_cache, window.prefix, caches.ENTRIES)
        self.compressor: Compressor | None = None
        self.key_compressor: Compressor | None = None
        if self.ratio > 1:
            table = module.compressor.k_cache_prefix  # the indexer's keys have the same blocks
            name = f"{self.name}.compressor"
            self.compressor = Compressor(module.compressor, weights, layer, name, table)
        if self.ratio == OVERLAPPING:
            name = f"{self.name}.indexer.compressor"
            self.key_compressor = Compressor(module.indexer.compressor, weights, layer, name, table)

    def operators(self) -> list[str]:
        """Those that every step must show."""
        always = ["query_projection", "window_cache_writer", "attention", "output_projection"]
        compressors = [each.operator for each in (self.compressor, self.key_compressor) if each]
        return always + compressors + (["indexer_topk"] if self.key_compressor else [])


class AttentionPass:
    """One step's way through an attention layer, whose input is x."""

    def __init__(self, attention: Attention, step: Step, x: Tensor) -> None:
        self.of = attention
        self.step = step
        self.x = x.clone()
        weights = self.weights = attention.weights
        projected = product(variants_of(x), weights.matrix(f"{attention.name}.wq_a"))
        self.low_rank = weights.normalise(projected, f"{attention.name}.q_norm")
        keys = attention.key_compressor
        self.indexer = Indexer(step, weights, keys) if keys else None
        self.result: Tensor | None = None  # of the attention, for every rank's heads
        self._is_turned_back = False
        step.judge("rope_table", attention.layer, self._table_errors())

    def _table_errors(self) -> Tensor:
        """Each angle is judged by its own size, so a slow pair's error shows in a short prompt."""
        cos, sin = self.of.rope_table[self.step.positions].float().chunk(2, 1)
        angles = self.step.positions[:, None].float() * self.of.speeds
        turn = torch.complex(cos, sin) * torch.polar(torch.ones_like(angles), -angles)
        size = torch.maximum(angles.clamp(SMALLEST, 1), PART_OF_AN_ANGLE * angles)
        errors = turn.angle().abs() / size + (turn.abs() - 1).abs()
        return errors.nan_to_num(NOT_A_NUMBER).amax(1)

    def projected(self, q: Tensor, kv: Tensor) -> None:
        """Before the queries' norm, RoPE and the cache."""
        step, weights, name = self.step, self.weights, self.of.name
        self._q = q[: step.count].clone()
        self._kv = kv[: step.count].float().clone()
        matrix = weights.matrix(f"{name}.wq_b").unflatten(0, (-1, q.shape[-1]))[self.of.heads]
        matrix = matrix.flatten(0, 1)

        def measure(rows: slice) -> Tensor:
            expected = product(self.low_rank[:, rows], matrix).unflatten(-1, q.shape[1:])
            return distance_of_product(q[rows], expected)

        step.judge("query_projection", self.of.layer, step.by_rows(VARIANTS * len(matrix), measure))
        expected = product(variants_of(self.x), weights.matrix(f"{name}.wkv"))
        expected = weights.normalise(expected, f"{name}.kv_norm")
        step.judge("kv_projection", self.of.layer, distance_of_product(self._kv, expected))

    def inserted(self, q: Tensor) -> None:
        """The attention is judged on these queries, so it is off if it is handed others."""
        step, speeds = self.step, self.of.speeds
        rotary = 2 * len(speeds)
        keys = rotate(self._kv, step.positions, speeds)
        self._turned = q[: step.count, : self._q.shape[1]].clone()

        def of_queries(rows: slice) -> Tensor:
            normalised = self.weights.normalise(self._q[rows])
            expected = rotate(normalised, step.positions[rows, None], speeds)
            return distance_by_part(self._turned[rows], expected, rotary)

        def of_keys(entries: Tensor) -> Tensor:
            return distance_by_part(entries, keys, rotary)

        step.judge("qnorm_rope", self.of.layer, step.by_rows(2 * self._q[0].numel(), of_queries))
        entries = self.of.window.written(step, step.rows, step.positions, of_keys)
        step.judge("window_cache_writer", self.of.layer, of_keys(entries))
        del self._q

    def attending(self, selection: Tensor | None) -> None:
        """Before the attention. Only a layer with an indexer has a `selection`."""
        if self.indexer:
            assert selection is not None
            self._selection = selection[: self.step.count, : self.indexer.topk].long()
            self.indexer.selected(self._selection)

    def attended(self, output: Tensor) -> None:
        """Some releases undo RoPE in the attention's kernel, and others in the projection's."""
        step = self.step
        by_request = [self._errors(each, output, *self._entries(each)) for each in step.requests]
        either_way = torch.cat(by_request, 1)
        as_it_is, turned_back = either_way.clamp(max=1).nanmean(1)
        self._is_turned_back = bool(turned_back < as_it_is)
        errors = either_way[int(self._is_turned_back)]
        is_misread = torch.zeros_like(errors, dtype=torch.bool)
        for request in step.requests:
            if (errors[request.rows] > LIMITS["attention"]).any():
                is_misread[request.rows] = self._is_misread(request, output)
        for operator, chosen in (("cache_reader", is_misread), ("attention", ~is_misread)):
            step.judge(operator, self.of.layer, errors[chosen], step.rows[chosen])

    def _spans(self, request: Request) -> list[tuple[Cache, int, int]]:
        start = max(request.first + 1 - self.weights.config["sliding_window"], 0)
        spans = [(self.of.window, start, request.last + 1)]
        if self.of.compressor:
            spans.append((self.of.compressor.cache, 0, (request.last + 1) // self.of.ratio))
        return spans

    def _entries(self, request: Request) -> list[Tensor]:
        return [
            cache.span(self.step, self.of.layer, request.rows, start, stop)
            for cache, start, stop in self._spans(request)
        ]

    def _is_misread(self, request: Request, output: Tensor) -> bool:
        """Whether the output is right for a reader that takes a cache for the other kind of FP8."""
        spans = self._spans(request)
        number = self.step.request_of[request.rows.start]
        written = [cache.form for cache, _, _ in spans]
        for forms in itertools.product(caches.FP8, repeat=len(spans)):
            entries = [
                cache.read(self.step, number, torch.arange(start, stop).to(number.device), form)
                for (cache, start, stop), form in zip(spans, forms, strict=True)
            ]
            errors = self._errors(request, output, *(x.nan_to_num(0) for x in entries))
            if list(forms) != written and errors.amax(1).min() <= LIMITS["attention"]:
                log(self.step.round, misread=[written, forms])
                return True
        return False

    def _errors(
        self, request: Request, output: Tensor, window: Tensor, compressed: Tensor | None = None
    ) -> Tensor:
        """Each token's distance from the reference as it is, and from it with RoPE undone."""
        config = self.weights.config
        size = config["sliding_window"]
        entries = window if compressed is None else torch.cat([window, compressed])
        start = request.last + 1 - len(window)
        extra = self.indexer.topk if self.indexer else len(entries) - len(window)
        sink = self.weights.values(f"{self.of.name}.attn_sink")[self.of.heads]
        heads, width = self._turned.shape[1:]
        errors = []
        every_row = self.step.rows[request.rows]
        for part in chunks.rows(len(every_row), (size + extra + 4 * heads) * width):
            rows = every_row[part]
            positions = self.step.positions[rows, None]
            places = positions - torch.arange(size, device=rows.device) - start
            is_used = places >= 0
            if compressed is not None:
                listed = torch.arange(extra, device=rows.device).expand(len(rows), -1)
                listed = self._selection[rows] if self.indexer else listed
                is_visible = (listed >= 0) & (listed < (positions + 1) // self.of.ratio)
                places = torch.cat([places, listed + len(window)], 1)
                is_used = torch.cat([is_used, is_visible], 1)
            keys = entries[places * is_used]
            expected = sparse_attention._attend(
                self._turned[rows], keys, is_used, width**-0.5, sink
            )
            at_least = PART_OF_ALL_HEADS * length(expected).amax(1, keepdim=True)
            either_way = (expected, rotate(expected, -positions, self.of.speeds))
            errors.append(torch.stack([distance(output[rows], x, at_least) for x in either_way]))
        return torch.cat(errors, 1)

    def finish(self, output: Tensor) -> None:
        """The output projection: RoPE undone, wo_a on each group of heads, and wo_b."""
        step, result = self.step, self.result
        if result is None:
            return
        groups = self.weights.config["o_groups"]
        down = self.weights.matrix(f"{self.of.name}.wo_a").unflatten(0, (groups, -1))
        up = self.weights.matrix(f"{self.of.name}.wo_b")

        def measure(rows: slice) -> Tensor:
            heads = result[rows].float()
            if not self._is_turned_back:
                heads = rotate(heads, -step.positions[rows, None], self.of.speeds)
            by_group = heads.flatten(1).unflatten(1, (groups, -1)).transpose(0, 1)
            low_rank = product(variants_of(by_group), down).transpose(1, 2).flatten(2)
            return distance_of_product(output[rows], product(low_rank, up))

        step.judge(
            "output_projection",
            self.of.layer,
            step.by_rows(2 * VARIANTS * result[0].numel(), measure),
        )
