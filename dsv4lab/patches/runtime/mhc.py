"""Hyper-connections in plain torch. Streams are shaped (..., streams, hidden)."""

from __future__ import annotations

import torch

CHUNK = 2048  # tokens; their float32 copy takes 128 MiB at 4 streams of 4096


def _chunks(tokens: int) -> list[slice]:
    return [slice(start, start + CHUNK) for start in range(0, tokens, CHUNK)]


def _project(streams: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """A linear map of the RMS-normalised streams. Scaling the narrow result is cheaper."""
    wide = streams.flatten(1)
    return (wide @ weight.T) * (wide.square().mean(1, keepdim=True) + eps).rsqrt()


def _collapse(gates: torch.Tensor, streams: torch.Tensor) -> torch.Tensor:
    return (gates[:, :, None] * streams).sum(1)


def _sinkhorn(logits: torch.Tensor, eps: float, rounds: int) -> torch.Tensor:
    """The softmax stands for the first round's pass over the rows."""
    matrix = logits.softmax(2) + eps
    for axis in [1] + [2, 1] * (rounds - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix


def pre(
    residual: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor,
    rms_eps: float,
    gate_eps: float,
    sinkhorn_eps: float,
    post_gain: float,
    rounds: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gates of the layer's output, the streams' mixing matrix, and the layer's input."""
    *outer, count, hidden = residual.shape
    flat = residual.reshape(-1, count, hidden)
    logits = weight.new_empty(len(flat), len(weight))
    layer_input = flat.new_empty(len(flat), hidden)
    for rows in _chunks(len(flat)):
        streams = flat[rows].float()
        logits[rows] = _project(streams, weight, rms_eps)
        gates = (logits[rows, :count] * scale[0] + bias[:count]).sigmoid() + gate_eps
        layer_input[rows] = _collapse(gates, streams)
    after, mixing = slice(count, 2 * count), slice(2 * count, None)
    post_gates = (logits[:, after] * scale[1] + bias[after]).sigmoid() * post_gain
    square = (logits[:, mixing] * scale[2] + bias[mixing]).unflatten(1, (count, count))
    return (
        post_gates.reshape(*outer, count, 1),
        _sinkhorn(square, sinkhorn_eps, rounds).reshape(*outer, count, count),
        layer_input.reshape(*outer, hidden),
    )


def post(
    output: torch.Tensor, residual: torch.Tensor, gates: torch.Tensor, mixing: torch.Tensor
) -> torch.Tensor:
    """The streams after a layer. `mixing` is indexed by source stream, then by destination."""
    count, hidden = residual.shape[-2:]
    flat, output = residual.reshape(-1, count, hidden), output.reshape(-1, 1, hidden)
    gates, mixing = gates.reshape(-1, count, 1), mixing.reshape(-1, count, count)
    result = flat.new_empty(flat.shape)
    for rows in _chunks(len(flat)):
        result[rows] = torch.baddbmm(
            gates[rows] * output[rows].float(), mixing[rows].mT, flat[rows].float()
        )
    return result.view(residual.shape)


def head(
    residual: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor,
    out: torch.Tensor,
    rms_eps: float,
    gate_eps: float,
) -> None:
    """Collapse the last layer's streams into `out`."""
    for rows in _chunks(len(residual)):
        streams = residual[rows].float()
        gates = (_project(streams, weight, rms_eps) * scale + bias).sigmoid() + gate_eps
        out[rows] = _collapse(gates, streams)
