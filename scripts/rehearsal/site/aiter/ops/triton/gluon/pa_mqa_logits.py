"""Stands in for AITER's paged indexer kernel, with the defect that it has up to 0.1.19.

The file, the function and the four parameters of the cache have AITER's names, so the patch
aiter_64bit_offsets edits this code as it does AITER's. Without the patch, a page beyond 2 GiB reads
as zeros. Beyond 4 GiB the 32-bit product wraps around, as it does on the GPU.
"""

import torch
from torch import Tensor

from . import language as gl

TILE = 16


def _gluon_deepgemm_fp8_paged_mqa_logits_preshuffle(
    q: Tensor,
    KV_buffer: gl.Pointer,
    stride_k_seq: int,
    scale_buffer: gl.Pointer,
    stride_scale_seq: int,
    pages: Tensor,
    weights: Tensor,
    shuffled: bool,
) -> Tensor:
    """The scores of each query against every entry of its request's pages."""
    requests, queries, heads, dim = q.shape
    codes = gl.buffer_load(ptr=KV_buffer, offsets=pages * stride_k_seq)
    scales = gl.buffer_load(ptr=scale_buffer, offsets=pages * stride_scale_seq)
    keys = codes.view(q.dtype).float()
    if shuffled:  # a tile holds 16 channels of 16 entries
        keys = keys.unflatten(-1, (-1, dim // TILE, TILE, TILE)).transpose(-3, -2)
    keys = keys.reshape(requests, -1, dim) * scales.reshape(requests, -1, 1)
    by_head = torch.einsum("bqhd,bkd->bqhk", q.float(), keys).relu_()
    return (weights.view(requests, queries, 1, heads) @ by_head).squeeze(2)
