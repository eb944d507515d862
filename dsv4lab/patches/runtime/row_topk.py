"""The indexer's top-k for any k.

Both functions take the arguments of the kernel that they replace. A row's result counts from the
row's own start, ascends, and ends in -1 where there are fewer than k candidates.
"""

from __future__ import annotations

import torch

from . import chunks


def select(
    logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, out: torch.Tensor, k: int
) -> None:
    width = logits.shape[1]
    k = min(k, width)
    columns = torch.arange(width, device=logits.device)
    out.fill_(-1)
    for part in chunks.rows(out.shape[0], width):
        start, end = starts[part, None], ends[part, None]
        outside = (columns < start) | (columns >= end)
        best = logits[part].masked_fill(outside, -torch.inf).topk(k, sorted=False).indices
        # Attention reads a leading run of each row, so the unused places have to sort last.
        best = best.masked_fill(outside.gather(1, best), width).sort().values
        out[part, :k] = torch.where(best < width, best - start, -1)


def prefill(
    logits: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    out: torch.Tensor,
    _rows: int,
    _row_stride: int,
    _column_stride: int,
    k: int,
) -> None:
    select(logits, starts, ends, out, k)


def decode(
    logits: torch.Tensor,
    queries_each: int,
    lengths: torch.Tensor,
    out: torch.Tensor,
    _rows: int,
    _row_stride: int,
    _column_stride: int,
    k: int,
) -> None:
    """`lengths` holds one length for each query, or in one dimension each request's last."""
    if lengths.dim() == 1:
        lengths = lengths[:, None] + torch.arange(1 - queries_each, 1, device=lengths.device)
    ends = lengths.flatten()
    select(logits, torch.zeros_like(ends), ends, out, k)
