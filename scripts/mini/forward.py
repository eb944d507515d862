"""A forward pass for training only, over the parameters of transformers' own model.

It computes the same function as that model does when index_topk covers everything, which train.py
checks. It is faster because the window is banded and every expert sees every token.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb as rotate

MASKED = -1e9


@dataclass
class Sparse:
    """What the one layer with an indexer saw, and where it looked."""

    hidden: Tensor
    query: Tensor
    attention: Tensor  # batch, position, head, compressed entry


class NoSelection(nn.Module):
    """Stands in for the indexer while the backbone attends to every entry."""

    def forward(self, hidden: Tensor, *_: object) -> Tensor:
        return hidden.new_zeros((*hidden.shape[:2], 1), dtype=torch.long)


def compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False) if torch.cuda.is_available() else function


@compiled
def enter(connection: nn.Module, norm: nn.Module, streams: Tensor) -> tuple[Tensor, ...]:
    post, comb, collapsed = connection(streams)
    return post, comb, norm(collapsed)


@compiled
def leave(post: Tensor, comb: Tensor, streams: Tensor, output: Tensor) -> Tensor:
    mixed = (comb.unsqueeze(-1) * streams.unsqueeze(-2)).sum(-3)
    return post.unsqueeze(-1) * output.unsqueeze(-2) + mixed


@compiled
def experts(block: nn.Module, hidden: Tensor, ids: Tensor) -> Tensor:
    _, weights, chosen = block.gate(hidden, ids) if block.is_hash else block.gate(hidden)
    bank = block.experts
    share = weights.new_zeros(len(weights), bank.num_experts).scatter(1, chosen, weights)
    inner = bank._apply_gate(torch.einsum("th,eih->tei", hidden[0], bank.gate_up_proj))
    routed = torch.einsum("tei,ehi->th", inner * share.unsqueeze(-1), bank.down_proj)
    return routed + block.shared_experts(hidden)


def attend(
    layer: nn.Module, hidden: Tensor, angles: tuple[Tensor, Tensor]
) -> tuple[Tensor, Sparse]:
    batch, length, _ = hidden.shape
    window, heads, size = layer.sliding_window, layer.num_heads, layer.head_dim
    cos, sin = angles
    positions = torch.arange(length, device=hidden.device)
    latent = layer.q_a_norm(layer.q_a_proj(hidden))
    query = layer.q_b_norm(layer.q_b_proj(latent).view(batch, length, heads, size))
    query = rotate(query, cos, sin, unsqueeze_dim=2) * layer.scaling
    keys = rotate(layer.kv_norm(layer.kv_proj(hidden)).unsqueeze(1), cos, sin)

    blocks = keys.view(batch, -1, window, size)
    band = torch.cat([blocks.roll(1, dims=1), blocks], dim=2)
    near = (query.view(batch, -1, window * heads, size) @ band.mT).view(batch, length, heads, -1)
    band_start = (positions // window - 1) * window
    seen = band_start[:, None] + torch.arange(2 * window, device=hidden.device)
    age = positions[:, None] - seen
    logits = [near.masked_fill(((age < 0) | (age >= window) | (seen < 0))[:, None], MASKED)]
    if layer.compressor is not None:
        entries = layer.compressor(hidden, latent, positions[None], None, 0)[0][:, 0]
        far = (query.view(batch, -1, size) @ entries.mT).view(batch, length, heads, -1)
        future = unfinished(positions, entries.shape[1], layer.compressor.compress_rate)
        logits.append(far.masked_fill(future[:, None], MASKED))
    logits.append(layer.sinks.view(heads, 1).expand(batch, length, heads, 1))
    weights = torch.cat(logits, dim=-1).softmax(-1)
    near, far = weights[..., : 2 * window], weights[..., 2 * window : -1]

    output = (near.reshape(batch, -1, window * heads, 2 * window) @ band).view(query.shape)
    if layer.compressor is not None:
        output = output + (far.flatten(1, 2) @ entries).view(query.shape)
    output = rotate(output, cos, -sin, unsqueeze_dim=2)
    output = layer.o_a_proj(output.reshape(batch, length, layer.config.o_groups, -1))
    return layer.o_b_proj(output.flatten(2)), Sparse(hidden, latent, far)


def unfinished(positions: Tensor, entries: int, rate: int) -> Tensor:
    """For each position, the compressed entries that do not exist yet."""
    return torch.arange(entries, device=positions.device) >= (positions[:, None] + 1) // rate


def forward(model: nn.Module, ids: Tensor) -> tuple[Tensor, Sparse]:
    core = model.model
    embedded = core.embed_tokens(ids)
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    # One flat shape outside attention, so that every sequence length shares one compilation.
    streams = embedded.view(1, ids.numel(), 1, -1).repeat(1, 1, core.config.hc_mult, 1)
    for layer in core.layers:
        attention = layer.self_attn
        angles = core.rotary_emb(embedded, positions, layer_type=attention.rope_layer_type)
        post, comb, hidden = enter(layer.attn_hc, layer.input_layernorm, streams)
        output, looked = attend(attention, hidden.view(embedded.shape), angles)
        if attention.layer_type == "compressed_sparse_attention":
            sparse = looked
        streams = leave(post, comb, streams, output.view(hidden.shape))
        post, comb, hidden = enter(layer.ffn_hc, layer.post_attention_layernorm, streams)
        streams = leave(post, comb, streams, experts(layer.mlp, hidden, ids.view(1, -1)))
    return model.lm_head(core.norm(core.hc_head(streams))).view(*ids.shape, -1), sparse


def at_rows(values: Tensor, rows: Tensor) -> Tensor:
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]


def mean_where(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def answer_loss(logits: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    losses = functional.cross_entropy(
        at_rows(logits, rows).mT, at_rows(ids, rows + 1), reduction="none"
    )
    return mean_where(losses, rows >= 0)
