"""Stands in for the indexer's decode scores: AITER's launcher, and the shapes that it refuses."""

import os

import torch
from torch import Tensor

from .gluon import language as gl
from .gluon.pa_mqa_logits import TILE, _gluon_deepgemm_fp8_paged_mqa_logits_preshuffle

DIM, SCALE_BYTES = 128, 4
HEADS = (32, 64, 128)  # AITER's kernel compiles for these
HEADS_ON_A_CPU = (4, *HEADS)  # the canary that a CPU can serve has 4
AT_ONCE = 16  # requests. At a length of 256K, the keys of each take 32 MiB in float32


def _refuse_as_aiter_does(q: Tensor, cache: Tensor, entries: int, chunk: int, tiled: bool) -> None:
    heads, dim = q.shape[2:]
    accepted = HEADS_ON_A_CPU if os.environ.get("REHEARSAL_DEVICE") == "cpu" else HEADS
    assert heads in accepted, f"AITER's kernel does not compile for {heads} heads"
    assert dim == DIM, f"AITER's kernel reads keys of {DIM} channels, not {dim}"
    assert cache.shape[1:] == (entries, 1, DIM + SCALE_BYTES), f"a cache of {tuple(cache.shape)}"
    assert chunk % entries == 0 or entries % chunk == 0, f"pages of {entries}, chunks of {chunk}"
    assert not tiled or entries % TILE == 0, f"shuffled pages of {entries} hold no whole tiles"


def _ends(lengths: Tensor, requests: int, queries: int) -> Tensor:
    """How many entries each query sees.

    AITER reads one length for each request from the start of `lengths`, whatever its shape. That
    is the length of the request's last query, and each query before it sees one entry less.
    """
    of_requests = lengths.flatten()[:requests, None]
    if queries == 1:
        return of_requests
    return of_requests - torch.arange(queries - 1, -1, -1, device=lengths.device)


def deepgemm_fp8_paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    out: Tensor,
    lengths: Tensor,
    tables: Tensor,
    width: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    WavePerEU: int = 2,
) -> None:
    _refuse_as_aiter_does(q, cache, KVBlockSize, ChunkK, Preshuffle)
    assert lengths.dtype == tables.dtype == torch.int32, (lengths.dtype, tables.dtype)
    rows = cache.view(len(cache), -1)  # a page's keys, and then its scales
    keys = rows[:, : KVBlockSize * DIM]
    scales = rows[:, KVBlockSize * DIM :].view(torch.float32)
    pages = tables[:, : -(-width // KVBlockSize)].clamp(min=0)
    by_request = (q, pages, weights.view(len(q), -1))
    parts = [
        _gluon_deepgemm_fp8_paged_mqa_logits_preshuffle(
            queries,
            KV_buffer=gl.pointer(keys),
            stride_k_seq=keys.stride(0),
            scale_buffer=gl.pointer(scales),
            stride_scale_seq=scales.stride(0),
            pages=their_pages,
            weights=their_weights,
            shuffled=Preshuffle,
        )
        for queries, their_pages, their_weights in zip(
            *(each.split(AT_ONCE) for each in by_request), strict=True
        )
    ]
    logits = torch.cat(parts)[..., :width]
    entries = torch.arange(logits.shape[-1], device=q.device)
    beyond = entries >= _ends(lengths, *q.shape[:2])[..., None]
    out[:, : len(entries)] = logits.masked_fill_(beyond, -torch.inf).flatten(0, 1)
