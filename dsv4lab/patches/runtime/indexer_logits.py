"""The indexer's scores, read from the cache that DeepSeek-V4's compressor writes in vLLM 0.20.

A page holds all its keys and then one float32 scale for each, whatever its shape suggests. The
keys are OCP FP8, even where the GPU's own type is FNUZ. All lengths count compressed entries.
Scores outside a query's range are arbitrary, and are left for the top-k to ignore.
"""

from __future__ import annotations

from typing import Any

import torch

from . import chunks


def _keys(cache: torch.Tensor, pages: torch.Tensor, dim: int) -> torch.Tensor:
    """Whole pages in float32, with the shape (*pages.shape, entries in a page, dim)."""
    entries = cache.shape[1]
    data = cache.view(cache.shape[0], -1)[pages.long()]
    values = data[..., : entries * dim].view(torch.float8_e4m3fn).float()
    scales = data[..., entries * dim :].view(torch.float32)
    return values.unflatten(-1, (entries, dim)).mul_(scales[..., None])


def _score(q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """From (batch, queries, heads, dim) and (batch, keys, dim) to (batch, queries, keys)."""
    by_head = torch.einsum("bqhd,bkd->bqhk", q.float(), keys).relu_()
    return (weights[:, :, None].float() @ by_head).squeeze(2)


def prefill(
    q: torch.Tensor, cache: torch.Tensor, weights: torch.Tensor, chunk: Any
) -> torch.Tensor:
    """The columns are the entries of the chunk's requests, end to end."""
    span = slice(chunk.token_start, chunk.token_end)
    q, weights = q[span], weights[span]
    count, heads, dim = q.shape
    keys = torch.zeros(chunk.total_seq_lens, dim, dtype=torch.float32, device=q.device)
    bounds = chunk.cu_seq_lens.tolist()
    for table, start, end in zip(chunk.block_table, bounds, bounds[1:], strict=False):
        pages = table[: -((start - end) // cache.shape[1])]
        keys[start:end] = _keys(cache, pages, dim).flatten(0, 1)[: end - start]
    logits = keys.new_empty(count, len(keys))
    for part in chunks.rows(count, heads * max(len(keys), dim)):
        logits[part] = _score(q[None, part], keys[None], weights[None, part])[0]
    return logits


def decode(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    tables: torch.Tensor,
    width: int,
    lengths: torch.Tensor,
) -> torch.Tensor:
    """No shape depends on a tensor's values, so that a graph can capture this.

    So it scores the whole width. Only a kernel in its place can stop at the `lengths`.
    """
    requests, queries, heads, dim = q.shape
    weights = weights.view(requests, queries, heads)
    logits = torch.empty(requests, queries, width, dtype=torch.float32, device=q.device)
    tables = tables[:, : -(-width // cache.shape[1])].clamp(min=0)
    for part in chunks.rows(requests, width * (dim + queries * heads)):
        keys = _keys(cache, tables[part], dim).flatten(1, 2)[:, :width]
        logits[part] = _score(q[part], keys, weights[part])
    return logits.flatten(0, 1)
