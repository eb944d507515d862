"""Stands in for the indexer's prefill scores, which vLLM takes from AITER since 0.27."""

import torch
from torch import Tensor

from aiter import _shapes

ROWS = 256  # at a time, which bounds the memory


def flydsl_fp8_mqa_logits(
    q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    _shapes.indexer_queries(*q.shape[1:])
    keys = keys.float() * scales.view(-1, 1)
    parts = zip(q.split(ROWS), weights.split(ROWS), strict=True)
    logits = torch.cat([(w[:, None] @ (rows.float() @ keys.T).relu())[:, 0] for rows, w in parts])
    columns = torch.arange(len(keys), device=q.device)
    return logits.masked_fill((columns < starts[:, None]) | (columns >= ends[:, None]), -torch.inf)
