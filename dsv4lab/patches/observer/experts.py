"""The experts: the choice of six for each token, their weighted sum, and the shared expert."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .checkpoint import Checkpoint, product, variants_of
from .step import LIMITS, Step, distance, distance_of_product, length

NEAR_TIE = 0.01  # of the best score. Between two experts that near, the engine may take either
PART_OF_THE_SUM = 0.1  # the routed experts count as at least this much of their rounded sum


class ExpertsPass:
    """One step's way through a layer's experts, whose input is x."""

    def __init__(self, step: Step, weights: Checkpoint, layer: int, x: Tensor, token_ids: Tensor):
        self.step = step
        self.weights = weights
        self.config = weights.config
        self.layer = layer
        self.name = f"layers.{layer}.ffn"
        self.x = x.float().clone()
        self.token_ids = token_ids
        # Each of these stays unseen where it is part of the experts' own kernel.
        self.routed: tuple[Tensor, Tensor] | None = None  # the shares, and the experts' ids
        self.shared: Tensor | None = None

    def finish(self, output: Tensor) -> None:
        step = self.step
        shares, ids, is_clear = self._routing()
        shared = self._expert(f"{self.name}.shared_experts", self.x)
        routed = torch.zeros_like(shared)
        for expert in ids.unique().tolist():
            rows, places = (ids == expert).nonzero(as_tuple=True)
            result = self._expert(f"{self.name}.experts.{expert}", self.x[rows])
            routed.index_add_(1, rows, result * shares[rows, places, None])
        if self.shared is None:
            errors = distance_of_product(output, routed + shared)
        else:
            got = self.shared[: step.count].float()
            step.judge("shared_expert", self.layer, distance_of_product(got, shared))
            at_least = PART_OF_THE_SUM * length(got)
            errors = distance_of_product(output.float() - got, routed, at_least)
        is_judged = is_clear | (errors <= LIMITS["experts"])
        step.judge("experts", self.layer, errors[is_judged], step.rows[is_judged])

    def _expert(self, name: str, x: Tensor) -> Tensor:
        """The variants of down(silu(gate x) * up x), with SwiGLU's clamps."""
        limit = self.config["swiglu_limit"] or torch.inf
        gate = product(variants_of(x), self.weights.matrix(f"{name}.w1")).clamp(max=limit)
        up = product(variants_of(x), self.weights.matrix(f"{name}.w3")).clamp(-limit, limit)
        return product(functional.silu(gate) * up, self.weights.matrix(f"{name}.w2"))

    def _routing(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's shares and experts, and whether it is known that the engine took those.

        The first layers take their experts from a table of tokens, and the others by score.
        """
        if self.config["scoring_func"] != "sqrtsoftplus" or not self.config["norm_topk_prob"]:
            raise NotImplementedError("this way of scoring the experts")
        count = self.config["num_experts_per_tok"]
        factor = self.config["routed_scaling_factor"]
        scores = functional.softplus(self.x @ self.weights.matrix(f"{self.name}.gate").T).sqrt()
        largest = scores.amax(1, keepdim=True)
        if self.weights.has(f"{self.name}.gate.tid2eid"):
            table = self.weights.stored(f"{self.name}.gate.tid2eid")[self.token_ids]
            ranks = torch.zeros_like(scores).scatter_(1, table.long().to(scores.device), 1)
        else:
            ranks = (scores + self.weights.values(f"{self.name}.gate.bias")) / largest
        best = ranks.topk(count + 1)

        def shares_of(ids: Tensor) -> Tensor:
            chosen = scores.gather(1, ids)
            return chosen / chosen.sum(1, keepdim=True)

        if self.routed is None:
            ids = best.indices[:, :count]
            is_clear = best.values[:, -2] - best.values[:, -1] > NEAR_TIE
            return factor * shares_of(ids), ids, is_clear

        # A shared expert that is fused with the others comes in a later column.
        shares, given = (x[: self.step.count, :count] for x in self.routed)
        ids = given.long().clamp(0, scores.shape[1] - 1)
        is_repeated = (ids.sort(1).values.diff() == 0).any(1)
        is_invalid = is_repeated | (ids != given).any(1)
        regret = best.values[:, -2] - ranks.gather(1, ids).amin(1)
        expected = shares_of(ids)
        # The factor is applied either by the router or after the experts.
        share_errors = torch.minimum(
            distance(shares, expected), distance(shares, factor * expected)
        )
        errors = torch.stack([is_invalid.float(), regret, share_errors]).amax(0)
        self.step.judge("routing", self.layer, errors)
        return factor * expected, ids, errors <= LIMITS["routing"]
