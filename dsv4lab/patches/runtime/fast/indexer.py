"""The indexer's scores. ../indexer_logits.py describes the cache.

A score outside its query's range is minus infinity. FP8 values are exact in float16, so the
products are too.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile, fp8

DIM = tl.constexpr(128)
SHUFFLE = tl.constexpr(16)  # a shuffled page is made of tiles: this many channels of as many keys


@triton.jit
def _keys(
    cache: tl.tuple, table: tl.tensor, entries: tl.tensor, used: tl.tensor, FNUZ: tl.constexpr
) -> tl.tuple:
    """A request's keys in float16, and their scales."""
    data, page_stride, per_page, tile_keys = cache
    page = data + tl.load(table + entries // per_page, used, 0).to(tl.int64) * page_stride
    entry, channels = entries % per_page, tl.arange(0, DIM)
    row = page + entry // tile_keys * tile_keys * DIM + entry % tile_keys * SHUFFLE
    inside = channels // SHUFFLE * SHUFFLE * tile_keys + channels % SHUFFLE
    scales = (page + per_page * DIM).to(tl.pointer_type(tl.float32)) + entry
    keys = tl.load(row[:, None] + inside, used[:, None], 0)
    return fp8.read(keys, FNUZ), tl.load(scales, used, 0)


@triton.jit(do_not_specialize=["table_stride"])
def _indexer_gather(
    cache: tl.tuple,
    tables: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    table_stride: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    request, entries = tl.program_id(1), tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    rows = tl.load(bounds + request).to(tl.int64) + entries
    used = rows < tl.load(bounds + request + 1)
    values, factors = _keys(cache, tables + request * table_stride, entries, used, False)
    tl.store(keys + rows[:, None] * DIM + tl.arange(0, DIM), values, used[:, None])
    tl.store(scales + rows, factors, used)


@triton.jit(do_not_specialize=["count", "width"])
def _indexer_prefill(
    q: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    logits: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    FNUZ: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The last tokens have the most keys, so their programs go first."""
    first_token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * TOKENS
    tokens, channels = first_token + tl.arange(0, TOKENS), tl.arange(0, DIM)
    rows = first_token * HEADS + tl.arange(0, TOKENS * HEADS)
    query = fp8.read(tl.load(q + rows * DIM + channels[:, None], rows < count * HEADS, 0), FNUZ)
    weight = tl.load(weights + rows, rows < count * HEADS, 0).to(tl.float32)
    start = tl.load(starts + tokens, tokens < count, width)
    end = tl.load(ends + tokens, tokens < count, 0)
    last = tl.max(end)
    for first in range(tl.min(start), last, KEYS):
        columns = first + tl.arange(0, KEYS)[:, None]
        block = tl.load(keys + columns.to(tl.int64) * DIM + channels, columns < last, 0)
        by_head = tl.maximum(tl.dot(block, query), 0) * weight
        scores = tl.sum(by_head.reshape(KEYS, TOKENS, HEADS), 2)
        scores *= tl.load(scales + columns, columns < last, 0)
        tl.store(logits + tokens * width + columns, scores, (columns >= start) & (columns < end))


@triton.jit
def _indexer_decode(
    q: tl.tensor,
    cache: tl.tuple,
    tables: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    logits: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    FNUZ: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token, entries = tl.program_id(1).to(tl.int64), tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    end, scores = tl.load(ends + token), tl.full([KEYS], -float("inf"), tl.float32)
    if tl.program_id(0) * KEYS < end:
        rows, used = token * HEADS + tl.arange(0, HEADS), entries < end
        query = fp8.read(tl.load(q + rows * DIM + tl.arange(0, DIM)[:, None]), FNUZ)
        keys, scales = _keys(cache, tables + token // QUERIES * table_stride, entries, used, FNUZ)
        by_head = tl.maximum(tl.dot(keys, query), 0) * tl.load(weights + rows)
        scores = tl.where(used, tl.sum(by_head, 1) * scales, scores)
    tl.store(logits + token * width + entries, scores, entries < width)


def _fits(q: Tensor) -> bool:
    heads, dim = q.shape[-2:]
    return bool(q.element_size() == 1 and dim == DIM.value and heads in (16, 32, 64))


def _packed(cache: Tensor, shuffled: bool = False) -> tuple[Any, ...]:
    return cache, cache.stride(0), cache.shape[1], SHUFFLE.value if shuffled else 1


def scores(
    tile: Tile, q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor, *ranges: Tensor
) -> Any:
    """Each query against the float16 keys from its start to its end."""
    if not _fits(q):
        return NotImplemented
    count, heads, _ = q.shape
    logits = scales.new_full((count, len(keys)), -torch.inf)
    tensors = q.contiguous().view(torch.uint8), keys, scales, weights.contiguous(), *ranges, logits
    _indexer_prefill[(triton.cdiv(count, tile["TOKENS"]),)](
        *tensors, count, len(keys), fp8.is_fnuz(q), heads, **tile
    )
    return logits


def prefill(tile: Tile, q: Tensor, cache: Tensor, weights: Tensor, chunk: Any) -> Any:
    span, total, tables = (
        slice(chunk.token_start, chunk.token_end),
        chunk.total_seq_lens,
        chunk.block_table,
    )
    keys = q.new_empty(total, DIM.value, dtype=torch.float16)
    scales = q.new_empty(total, dtype=torch.float32)
    _indexer_gather[triton.cdiv(total, 64), len(tables)](
        _packed(cache), tables, chunk.cu_seq_lens, keys, scales, tables.stride(0), 64
    )
    ranges = chunk.cu_seqlen_ks, chunk.cu_seqlen_ke
    return scores(tile, q[span], keys, scales, weights[span], *ranges)


def decode(
    tile: Tile,
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    tables: Tensor,
    width: int,
    lengths: Tensor,
    shuffled: bool = False,
) -> Any:
    """The keys are of the queries' kind of FP8."""
    requests, queries, heads, _ = q.shape
    if not _fits(q) or lengths.numel() != requests * queries:
        return NotImplemented
    logits = q.new_empty(requests * queries, width, dtype=torch.float32)
    tensors = tables, weights.contiguous(), lengths.contiguous(), logits
    _indexer_decode[triton.cdiv(width, tile["KEYS"]), len(logits)](
        q.contiguous().view(torch.uint8),
        _packed(cache, shuffled),
        *(*tensors, tables.stride(0), width, fp8.is_fnuz(q), queries, heads),
        **tile,
    )
    return logits
