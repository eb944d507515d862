"""One forward pass: its tokens and requests, how far each operator is off, and the log."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import chunks

# The largest distance of a sound operator. docs/locate.md has the figures behind them.
BF16 = 0.03  # it rounds to bfloat16
FP8_STORED = 0.08  # it rounds its result to FP8, where one value can be 0.0625 off
FP8_PRODUCT = 0.15  # it may round its input to FP8, once or more
LIMITS = {
    "embedding": BF16,
    "mhc_pre": BF16,
    "norm": BF16,
    "rope_table": BF16,
    "query_projection": 0.25,  # it rounds twice, and each head is judged alone
    "kv_projection": FP8_PRODUCT,
    "qnorm_rope": BF16,
    "window_cache_writer": FP8_STORED,
    "compressor_projection": BF16,
    "compressor_state": BF16,
    "compressor": FP8_STORED,
    "indexer_compressor": FP8_STORED,
    "indexer_queries": FP8_PRODUCT,
    "indexer_scores": BF16,
    "indexer_topk": BF16,
    "indexer": BF16,
    "cache_contents": 0.5,  # an entry is 0 or 1
    "cache_reader": BF16,
    "attention": BF16,
    "output_projection": FP8_PRODUCT,
    "routing": BF16,
    "shared_expert": FP8_PRODUCT,
    "experts": FP8_PRODUCT,
    "mhc_post": BF16,
    "mhc_head": BF16,
    "logits": BF16,
}
FP8_NOISE = 0.04  # what rounding inputs to FP8 does to a product whose terms do not cancel
SMALLEST = 1e-5  # a vector that is shorter counts as this long
NOT_A_NUMBER = 1000.0  # the distance of a result that holds one, and the largest that is logged
READINGS_A_LINE = 24  # so that a line is written in one piece


def length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)


def distance(got: Tensor, expected: Tensor, at_least: Tensor | float = SMALLEST) -> Tensor:
    """For each token, |got - expected| / |expected| along the last axis, and the worst of those.

    A vector counts as `at_least` this long. The distance is NaN where the reference is not finite,
    since an earlier operator is then at fault.
    """
    size = length(expected).clamp(min=at_least).clamp(min=SMALLEST)
    errors = (length(got.float() - expected) / size).nan_to_num(NOT_A_NUMBER)
    errors = torch.where(size.isfinite(), errors, torch.nan)
    return errors.flatten(1).amax(1) if errors.dim() > 1 else errors


def distance_of_product(
    got: Tensor, variants: Tensor, at_least: Tensor | float = SMALLEST
) -> Tensor:
    """The same for variants. Where terms cancel, rounding weighs more, and more is allowed."""
    noise = length(variants[1:] - variants[0]).amax(0)
    return distance(got, variants[0], (noise / FP8_NOISE).clamp(min=at_least))


class Request(NamedTuple):
    rows: slice  # of the batch
    first: int  # the positions of its tokens in this step
    last: int


def log(round: str, **facts: Any) -> None:
    line = json.dumps({"round": round} | facts, separators=(",", ":"))
    os.write(2, f"dsv4lab observed {line}\n".encode())


class Step:
    """`metadata` is vLLM's, by the name of a cache. `window` is that of a sliding window."""

    def __init__(self, round: str, positions: Tensor, metadata: dict[str, Any], window: Any):
        self.round = round
        self.metadata = metadata
        requests = window.num_decodes + window.num_prefills
        bounds = window.query_start_loc[: requests + 1].long()
        self.count = int(bounds[-1])  # the batch may have more rows, which are padding
        self.positions = positions[: self.count].long().clone()
        self._positions_here = self.positions.cpu()
        self.rows = torch.arange(self.count, device=positions.device)
        self.request_of = torch.searchsorted(bounds, self.rows, right=True) - 1
        self.decoded = window.num_decode_tokens  # these rows come first
        self.drafts = self.decoded - window.num_decodes
        self.requests = []
        for start, end in zip(bounds.tolist(), bounds[1:].tolist(), strict=False):
            if end > start:
                first, last = self._positions_here[[start, end - 1]].tolist()
                self.requests.append(Request(slice(start, end), first, last))
        self.seen: set[tuple[str, int]] = set()
        self._readings: list[dict[str, Any]] = []

    def by_rows(self, elements_each: int, measure: Callable[[slice], Tensor]) -> Tensor:
        """A distance for each token, worked out in parts so that memory stays bounded."""
        return torch.cat([measure(rows) for rows in chunks.rows(self.count, elements_each)])

    def judge(self, operator: str, layer: int, errors: Tensor, rows: Tensor | None = None) -> None:
        """Note an operator's distances: one for each token, or for each of `rows`."""
        self.seen.add((operator, layer))
        if not len(errors):
            return
        rows = torch.arange(self.count) if rows is None else rows.cpu()
        errors = errors.cpu()
        positions = self._positions_here[rows]
        is_decoded = rows < self.decoded
        if errors.isnan().any():
            log(self.round, gap=[operator, layer])
        for condition, chosen in (("prefill", ~is_decoded), ("decode", is_decoded)):
            chosen = chosen & ~errors.isnan()
            if not chosen.any():
                continue
            off = positions[chosen & (errors > LIMITS[operator])]
            worst = min(float(errors[chosen].max()), NOT_A_NUMBER)
            reading = {
                "operator": operator,
                "layer": layer,
                "condition": condition,
                "tokens": int(chosen.sum()),
                "off": len(off),
                "token": int(off.min()) if len(off) else None,
                "distance": float(f"{worst:.3g}"),
                "limit": LIMITS[operator],
            }
            self._readings.append(reading)

    def flush(self) -> None:
        for start in range(0, len(self._readings), READINGS_A_LINE):
            log(self.round, readings=self._readings[start : start + READINGS_A_LINE])
        self._readings.clear()
