"""The residual streams: the embedding, mHC around each half of a layer, the norms and the head."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import chunks, mhc
from .checkpoint import Checkpoint
from .step import Step, distance

POST_GAIN = 2.0
OPEN_GATE = 0.5  # a gate's error is judged against this at least, since a shut one is nearly 0


class Half(NamedTuple):
    """What the engine gave the attention or the experts of a layer, and what came back."""

    streams: Tensor
    gates: Tensor
    mixing: Tensor
    layer: int = 0
    output: Tensor | None = None

    def streams_after(self, rows: slice) -> Tensor:
        assert self.output is not None
        return mhc.post(
            self.output[rows], self.streams[rows].float(), self.gates[rows], self.mixing[rows]
        )


class Streams:
    """Follows one step's streams from the embedding to the logits."""

    def __init__(self, step: Step, weights: Checkpoint, token_ids: Tensor) -> None:
        self.step = step
        self.weights = weights
        self.token_ids = token_ids[: step.count].long().cpu()
        self.width = weights.config["hc_mult"] * weights.config["hidden_size"]
        self._half: Half | None = None
        self._collapsed: Tensor | None = None  # unseen where mHC and the norm are one kernel
        self._final: Tensor | None = None

    def mixed(self, streams: Tensor, gates: Tensor, mixing: Tensor) -> None:
        """mHC has made the next half's gates from these streams."""
        step = self.step
        streams, gates, mixing = (x[: step.count].clone() for x in (streams, gates, mixing))
        last = self._half
        if last:
            errors = step.by_rows(
                self.width, lambda rows: distance(streams[rows], last.streams_after(rows))
            )
            step.judge("mhc_post", last.layer, errors)
        else:
            embedded = self.weights.stored("embed.weight")[self.token_ids].to(streams.device)
            errors = step.by_rows(
                self.width, lambda rows: distance(streams[rows], embedded[rows, None].float())
            )
            step.judge("embedding", 0, errors)
        self._half = Half(streams, gates.float(), mixing.float())
        self._collapsed = None

    def collapsed(self, x: Tensor) -> None:
        self._collapsed = x[: self.step.count].clone()

    def enter(self, layer: int, part: str, x: Tensor) -> None:
        """`x` goes into the layer's `part`, which is attn or ffn."""
        half, collapsed, weights = self._half, self._collapsed, self.weights
        assert half
        config = weights.config
        norm = f"layers.{layer}.{part}_norm"
        names = [f"layers.{layer}.hc_{part}_{name}" for name in ("fn", "scale", "base")]
        matrix, scale, bias = map(weights.values, names)

        def measure(rows: slice) -> Tensor:
            gates, mixing, mixed = mhc.pre(
                half.streams[rows].float(),
                matrix,
                scale,
                bias,
                rms_eps=config["rms_norm_eps"],
                gate_eps=config["hc_eps"],
                sinkhorn_eps=config["hc_eps"],
                post_gain=POST_GAIN,
                rounds=config["hc_sinkhorn_iters"],
            )
            errors = [
                distance(half.gates[rows].flatten(1), gates.flatten(1), OPEN_GATE),
                distance(half.mixing[rows].flatten(1), mixing.flatten(1)),
            ]
            if collapsed is None:
                errors.append(distance(x[rows], weights.normalise(mixed, norm)))
            else:
                errors.append(distance(collapsed[rows], mixed))
            return torch.stack(errors).amax(0)

        self.step.judge("mhc_pre", layer, self.step.by_rows(self.width, measure))
        if collapsed is not None:
            self.step.judge("norm", layer, distance(x, weights.normalise(collapsed, norm)))

    def leave(self, layer: int, output: Tensor) -> None:
        assert self._half
        self._half = self._half._replace(layer=layer, output=output.clone())

    def finish(self, hidden: Tensor) -> None:
        """The last layer's mHC, the head's, and the final norm are judged as one."""
        last, weights = self._half, self.weights
        assert last
        matrix, scale, bias = (weights.values(f"hc_head_{x}") for x in ("fn", "scale", "base"))
        final = hidden[: self.step.count].clone()

        def measure(rows: slice) -> Tensor:
            streams = last.streams_after(rows)
            collapsed = torch.empty_like(streams[:, 0])
            eps = (weights.config["rms_norm_eps"], weights.config["hc_eps"])
            mhc.head(streams, matrix, scale, bias, collapsed, *eps)
            return distance(final[rows], weights.normalise(collapsed, "norm"))

        self.step.judge("mhc_head", last.layer, self.step.by_rows(self.width, measure))
        self._final = final

    def logits(self, hidden: Tensor, logits: Tensor) -> None:
        """The engine made these from `hidden`, which should be some of the final states.

        A step's first call has each request's last token, or more with drafts. Later calls are for
        the logprobs of a prompt.
        """
        if self._half is None or self._final is None:
            return
        step = self.step
        final = self._final.float()
        if ("logits", self._half.layer) not in step.seen and len(hidden) == len(step.requests):
            rows = step.rows[[request.rows.stop - 1 for request in step.requests]]
        else:
            gaps = torch.cdist(hidden.float(), final, compute_mode="donot_use_mm_for_euclid_dist")
            rows = gaps.argmin(1)
        head = self.weights.stored("head.weight")
        parts = chunks.rows(len(head), head.shape[1])
        x = final[rows]
        expected = torch.cat([x @ head[part].to(x.device).float().T for part in parts], 1)
        errors = distance(logits[:, : len(head)], expected)
        step.judge("logits", self._half.layer, errors, rows)
