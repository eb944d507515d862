"""The indexer: score = the sum over heads of weight x relu(query . key), and then the top k.

One positive factor on all of a token's scores changes no selection, so it is no error.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime import chunks, indexer_logits
from .checkpoint import VARIANTS, Checkpoint, product, rotate
from .compressor import Compressor
from .step import LIMITS, NOT_A_NUMBER, Step, distance_of_product, length


def _rescaled(got: Tensor, expected: Tensor) -> Tensor:
    """`got`, with each row as long as the expected one."""
    factors = length(expected) / length(got)
    is_usable = factors.isfinite() & (factors > 0)
    return got * torch.where(is_usable, factors, 1)[:, None]


class Indexer:
    """One layer's indexer in one step. `compressor` has written its keys."""

    def __init__(self, step: Step, weights: Checkpoint, compressor: Compressor) -> None:
        self.step = step
        self.weights = weights
        self.compressor = compressor
        self.layer = compressor.layer
        self.topk = weights.config["index_topk"]
        self.visible = (step.positions + 1) // compressor.ratio
        self.selects = self.visible > self.topk  # other tokens keep every entry
        self._inputs: tuple[Tensor, Tensor] | None = None
        self._keys: list[Tensor] = []  # of each request
        self._was_scored = torch.zeros_like(self.selects)
        self._score_errors = torch.zeros_like(self.visible, dtype=torch.float32)

    def begin(self, x: Tensor, low_rank: Tensor, queries: Tensor, head_weights: Tensor) -> None:
        """Before the scores. `low_rank` has the variants of the normalised low-rank query."""
        step = self.step
        queries = queries[: step.count].clone()
        head_weights = head_weights[: step.count].float().clone()  # they hold the queries' scales
        self._inputs = queries, head_weights
        name = f"layers.{self.layer}.attn.indexer"
        matrix = self.weights.matrix(f"{name}.wq_b")
        shares = x.float() @ self.weights.matrix(f"{name}.weights_proj").T

        def measure(rows: slice) -> Tensor:
            by_head = product(low_rank[:, rows], matrix).unflatten(-1, queries.shape[1:])
            turned = rotate(by_head, step.positions[rows, None], self.compressor.speeds)
            expected = (turned * shares[rows, :, None]).flatten(2)
            got = (queries[rows].float() * head_weights[rows, :, None]).flatten(1)
            return distance_of_product(_rescaled(got, expected[0]), expected)

        step.judge("indexer_queries", self.layer, step.by_rows(2 * VARIANTS * len(matrix), measure))
        for request in step.requests:
            entries = (request.last + 1) // self.compressor.ratio
            self._keys.append(
                self.compressor.cache.span(step, self.layer, request.rows, 0, entries)
            )

    def _scores(self, among: slice) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows that have to select, in parts, and their scores. An unseen entry's is -inf."""
        if not self._inputs:
            return
        queries, head_weights = self._inputs
        for request, keys in zip(self.step.requests, self._keys, strict=True):
            rows = self.step.rows[request.rows]
            rows = rows[self.selects[rows] & (rows >= among.start) & (rows < among.stop)]
            columns = torch.arange(len(keys), device=keys.device)
            for part in chunks.rows(len(rows), queries.shape[1] * max(keys.shape)):
                some = rows[part]
                q = queries.view(torch.uint8)[some].view(queries.dtype)
                scores = indexer_logits._score(q[None], keys[None], head_weights[None, some])[0]
                yield some, scores.masked_fill(columns >= self.visible[some, None], -torch.inf)

    def scored_prefill(self, logits: Tensor, chunk: Any) -> None:
        """A chunk's columns are the entries of its requests, end to end."""
        self._compare(logits, slice(chunk.token_start, chunk.token_end), chunk.cu_seqlen_ks)

    def scored_decode(self, logits: Tensor) -> None:
        rows = slice(0, self.step.decoded)
        self._compare(logits, rows, torch.zeros_like(self.visible[rows]))

    def _compare(self, logits: Tensor, among: slice, starts: Tensor) -> None:
        for rows, scores in self._scores(among):
            is_unseen = scores == -torch.inf
            places = rows - among.start
            columns = starts[places, None] + torch.arange(scores.shape[1], device=rows.device)
            got = logits[places[:, None], columns.clamp(0, logits.shape[1] - 1)].float()
            expected = scores.masked_fill(is_unseen, 0)
            gaps = (_rescaled(got.masked_fill(is_unseen, 0), expected) - expected).abs().amax(1)
            largest = expected.abs().amax(1).clamp(min=1e-30)
            errors = (gaps / largest).nan_to_num(NOT_A_NUMBER)
            self._score_errors[rows] = torch.where(largest.isfinite(), errors, torch.nan)
            self._was_scored[rows] = True

    def selected(self, selection: Tensor) -> None:
        """`selection` lists entries, and -1 for none. A tie may go either way."""
        step = self.step
        errors = (~self._is_whole(selection)).float()
        if not self._inputs:  # the engine kept entries with no scores
            errors[self.selects] = 1
        for rows, scores in self._scores(slice(0, step.count)):
            needed = scores.topk(self.topk).values[:, -1]
            lowest = scores.gather(1, selection[rows].clamp(0, scores.shape[1] - 1)).amin(1)
            largest = scores.masked_fill(scores == -torch.inf, 0).abs().amax(1).clamp(min=1e-30)
            errors[rows] = torch.maximum(errors[rows], ((needed - lowest) / largest).clamp(max=1))

        scored = self._was_scored
        step.judge("indexer_scores", self.layer, self._score_errors[scored], step.rows[scored])
        has_right_scores = scored & (self._score_errors <= LIMITS["indexer_scores"])
        for operator, chosen in (
            ("indexer_topk", has_right_scores | ~self.selects),
            ("indexer", self.selects & ~scored),
        ):
            step.judge(operator, self.layer, errors[chosen], step.rows[chosen])

    def _is_whole(self, selection: Tensor) -> Tensor:
        """Whether each row has as many entries as it should, all visible and none twice."""
        ordered = selection.sort(1).values
        is_repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        has_its_count = (selection >= 0).sum(1) == self.visible.clamp(max=self.topk)
        return has_its_count & (ordered[:, -1] < self.visible) & ~is_repeated.any(1)
