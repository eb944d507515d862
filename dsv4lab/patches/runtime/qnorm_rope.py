"""Prepares a step's queries, and stores its keys in the sliding-window cache."""

from __future__ import annotations

import torch

from . import chunks, mla_cache


def _normalise(x: torch.Tensor, eps: float) -> torch.Tensor:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def norms(
    q: torch.Tensor, kv: torch.Tensor, q_weight: torch.Tensor, kv_weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weighted RMS norms of the two low-rank projections."""
    return (
        (_normalise(q, eps) * q_weight).to(q.dtype),
        (_normalise(kv, eps) * kv_weight).to(kv.dtype),
    )


def _rotate(x: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """Turns neighbouring pairs among the last values of x, which is float32."""
    cos, sin = cos_sin.float().chunk(2, -1)
    split = x.shape[-1] - cos_sin.shape[-1]
    first, second = x[..., split::2], x[..., split + 1 :: 2]
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], -1)
    return torch.cat([x[..., :split], turned.flatten(-2)], -1)


def insert(
    q: torch.Tensor,
    kv: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float,
    page_entries: int,
) -> None:
    """Changes q and the cache in place. Data-parallel padding makes q longer than `slots`."""
    for part in chunks.rows(len(q), q.shape[1] * q.shape[2]):
        q[part] = _rotate(_normalise(q[part], eps), cos_sin[positions[part], None])
    for part in chunks.rows(len(slots), kv.shape[1]):
        keys = _rotate(kv[part].float(), cos_sin[positions[part]])
        mla_cache.write(cache, page_entries, slots[part], keys.bfloat16())
