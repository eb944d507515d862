"""The engine's paged caches, read by the block tables alone and with none of its kernels.

Releases differ in how they write FP8: as OCP or FNUZ, and flat or in tiles. So a cache's form is
the one that gives back what should have been written. Once only one does, it has to stay.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime import chunks, mla_cache
from .step import FP8_STORED, NOT_A_NUMBER, Step

Reader = Callable[[Tensor, Tensor], Tensor]  # from a cache and slots to float32 entries
Measure = Callable[[Tensor], Tensor]  # from entries to their distances
OCP = "OCP"
FNUZ = "FNUZ"
FP8 = {OCP: torch.float8_e4m3fn, FNUZ: torch.float8_e4m3fnuz}
KEY_WIDTH = 128
TILE = 16


def _require_entries_of(size: int, cache: Tensor) -> None:
    if cache.dtype != torch.uint8 or cache.shape[2:] != (size,):
        raise NotImplementedError(f"a cache of {cache.dtype} in the shape {list(cache.shape[1:])}")


def _entries(fp8: str, cache: Tensor, slots: Tensor) -> Tensor:
    """Attention's entries. runtime/mla_cache.py describes their pages."""
    _require_entries_of(mla_cache.BODY + mla_cache.TAIL, cache)
    at = (slots // cache.shape[1], slots % cache.shape[1])
    body, tail = (region[at] for region in mla_cache.regions(cache, cache.shape[1]))
    plain = body[:, : mla_cache.PLAIN].view(FP8[fp8]).float().unflatten(1, (-1, mla_cache.GROUP))
    plain *= mla_cache.power_of_two(tail[:, : plain.shape[1], None])
    rotated = body[:, mla_cache.PLAIN :].view(torch.bfloat16).float()
    return torch.cat([plain.flatten(1), rotated], 1)


def _keys(fp8: str, is_tiled: bool, cache: Tensor, slots: Tensor) -> Tensor:
    """The indexer's keys. A page holds all its keys, and then a float32 scale for each."""
    _require_entries_of(KEY_WIDTH + 4, cache)
    entries = cache.shape[1]
    data, scales = cache.view(len(cache), -1).split([entries * KEY_WIDTH, entries * 4], 1)
    page, place = slots // entries, slots % entries
    if is_tiled:  # a tile holds 16 channels of 16 keys
        tiles = data.unflatten(1, (-1, KEY_WIDTH // TILE, TILE, TILE))
        keys = tiles[page, place // TILE, :, place % TILE].flatten(1)
    else:
        keys = data.unflatten(1, (entries, KEY_WIDTH))[page, place]
    return keys.view(FP8[fp8]).float() * scales.unflatten(1, (-1, 4))[page, place].view(
        torch.float32
    )


def _states(cache: Tensor, slots: Tensor) -> Tensor:
    return cache[slots // cache.shape[1], slots % cache.shape[1]].float()


ENTRIES: dict[str, Reader] = {fp8: functools.partial(_entries, fp8) for fp8 in FP8}
KEYS: dict[str, Reader] = {
    f"{layout} {fp8}": functools.partial(_keys, fp8, layout == "tiled")
    for layout in ("flat", "tiled")
    for fp8 in FP8
}
STATES: dict[str, Reader] = {"float32": _states}


@functools.cache
def _factors(count: int, device: torch.device) -> Tensor:
    draw = torch.Generator().manual_seed(0)
    return torch.randint(1 << 62, (count,), generator=draw).to(device) | 1


def _digests(entries: Tensor, indices: Tensor) -> Tensor:
    """A number for each entry and its place in its request. The products wrap around."""
    factors = _factors(entries.shape[1] + 1, entries.device)
    words = entries.contiguous().view(torch.int32)
    parts = chunks.rows(len(words), 2 * words.shape[1])
    sums = [(words[part].long() * factors[1:]).sum(1) for part in parts]
    return torch.cat([indices[:0], *sums]) + indices * factors[0]


class Cache:
    """One layer's cache. `table_of` names the cache whose block table it goes by."""

    def __init__(self, tensor: Tensor, table_of: str, forms: dict[str, Reader]) -> None:
        self.tensor = tensor
        self.table_of = table_of
        self.forms = forms
        self.possible = list(forms)  # the best so far comes first
        self._written = torch.zeros(0, dtype=torch.long, device=tensor.device)

    @property
    def form(self) -> str:
        return self.possible[0]

    def read(self, step: Step, requests: Tensor, indices: Tensor, form: str = "") -> Tensor:
        """The entries at these places of these requests."""
        entries = self.tensor.shape[1]
        pages = step.metadata[self.table_of].block_table[requests, indices // entries].long()
        pages = pages.clamp(0, len(self.tensor) - 1)  # a wrong table must not crash the engine
        return self.forms[form or self.form](self.tensor, pages * entries + indices % entries)

    def written(self, step: Step, rows: Tensor, indices: Tensor, measure: Measure) -> Tensor:
        """What these tokens of the batch have just written, in the form that fits best."""
        read = {
            form: self.read(step, step.request_of[rows], indices, form) for form in self.possible
        }
        if len(read) > 1:
            errors = {form: measure(read[form]).nan_to_num(NOT_A_NUMBER) for form in read}
            ranked = sorted(read, key=lambda form: float(errors[form].clamp(max=1).mean()))
            fitting = [form for form in ranked if errors[form].max() <= FP8_STORED]
            self.possible = fitting or ranked
        digests = [_digests(read[form], indices) for form in self.possible]
        self._written = torch.cat([self._written, *digests])
        return read[self.form]

    def span(self, step: Step, layer: int, rows: slice, start: int, stop: int) -> Tensor:
        """The entries that a request's `rows` may read. Each must be as it was once written."""
        indices = torch.arange(start, stop, device=self.tensor.device)
        entries = self.read(step, step.request_of[rows.start], indices)
        has_changed = ~torch.isin(_digests(entries, indices), self._written)
        step.judge("cache_contents", layer, has_changed.any()[None].float(), step.rows[rows][:1])
        return entries
