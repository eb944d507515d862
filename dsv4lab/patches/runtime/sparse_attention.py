"""Attention over listed cache entries, each of which is both key and value for every head.

The keywords are those with which vLLM 0.20 calls FlashMLA, and the result goes to `out`.
"""

from __future__ import annotations

import torch

from . import chunks, mla_cache


def _listed(indices: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices that are safe to look up, and which of them count."""
    indices = indices.flatten(1)
    places = torch.arange(indices.shape[1], device=indices.device)
    used = (places < lengths[:, None]) & (indices >= 0)
    return torch.where(used, indices, 0).long(), used


def _attend(
    q: torch.Tensor, keys: torch.Tensor, used: torch.Tensor, scale: float, sink: torch.Tensor
) -> torch.Tensor:
    # Unused places hold whatever the memory did, and a weight of zero does not cancel a NaN.
    keys.masked_fill_(~used[..., None], 0)
    scores = (q.float() @ keys.mT).mul_(scale).masked_fill_(~used[:, None], -torch.inf)
    # A padding head's sink is -inf. Made finite, it takes all the weight when there is no key.
    sink = sink.float().clamp(min=torch.finfo(torch.float32).min)
    weights = torch.cat([scores, sink[:, None].expand(len(q), -1, 1)], -1).softmax(-1)
    return weights[..., :-1] @ keys


def prefill(
    *,
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    attn_sink: torch.Tensor,
    topk_length: torch.Tensor,
    out: torch.Tensor,
) -> tuple[torch.Tensor, None, None]:
    count, heads, dim = q.shape
    width = int(topk_length.max()) if count else 0
    for part in chunks.rows(count, (width + heads) * dim):
        rows, used = _listed(indices[part, :, :width], topk_length[part])
        out[part] = _attend(q[part], kv[:, 0][rows].float(), used, sm_scale, attn_sink)
    return out, None, None


def decode(
    *,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    indices: torch.Tensor,
    topk_length: torch.Tensor,
    softmax_scale: float,
    attn_sink: torch.Tensor,
    extra_k_cache: torch.Tensor | None,
    extra_indices_in_kvcache: torch.Tensor | None,
    extra_topk_length: torch.Tensor | None,
    out: torch.Tensor,
    **_kernel_settings: object,
) -> tuple[torch.Tensor, None]:
    """No shape depends on a tensor's values, so that a graph can capture this."""
    lists = [(k_cache, *_listed(indices, topk_length))]
    if extra_k_cache is not None:
        lists.append((extra_k_cache, *_listed(extra_indices_in_kvcache, extra_topk_length)))
    used = torch.cat([mask for _, _, mask in lists], 1)
    count, _, heads, dim = q.shape
    for part in chunks.rows(count, (used.shape[1] + heads) * dim):
        keys = torch.cat([mla_cache.read(cache, slots[part]) for cache, slots, _ in lists], 1)
        out[part, 0] = _attend(q[part, 0], keys, used[part], softmax_scale, attn_sink)
    return out, None
