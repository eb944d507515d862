"""The indexer's decode scores from our own kernel, in place of one that may stop at 2 GiB.

It never hands a call back to AITER: that would give wrong scores, with no error.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .fast import indexer

TILE = {"KEYS": 64, "num_warps": 4}
LEAST_HEADS = 16  # of a matrix product in Triton


def scores(
    q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, tables: Tensor, width: int
) -> Tensor:
    """`q` is (requests, queries, heads, dim). `lengths` has one for each query, or each request."""
    requests, queries, heads, dim = q.shape
    if lengths.numel() != requests * queries:  # each is then that of its request's last query
        later = torch.arange(queries - 1, -1, -1, dtype=lengths.dtype, device=lengths.device)
        lengths = lengths.reshape(requests, 1) - later
    if heads < LEAST_HEADS:  # a head of weight zero adds nothing
        spare = LEAST_HEADS - heads
        q = pad(q.view(torch.uint8), (0, 0, 0, spare)).view(q.dtype)
        weights = pad(weights, (0, spare))
    shuffled = cache.shape[1] > 1
    logits: Tensor = indexer.decode(TILE, q, cache, weights, tables, width, lengths, shuffled)
    if logits is NotImplemented:
        raise NotImplementedError(
            "The 64-bit indexer kernel takes 64, 32 or at most 16 heads of 128 FP8 values, and not "
            f"{heads} heads of {dim} in {q.dtype}. Use AITER 0.1.20 or later."
        )
    return logits
