"""The experts: the choice of six for each token, their weighted sum, and the shared expert."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from .checkpoint import Checkpoint, product, variants_of
from .step import LIMITS, Step, distance, distance_of_product, length

NEAR_TIE = 0.01  # of the best score. Between two experts that near, the engine may take either
RUNNERS_UP = 3  # the experts after the chosen ones that are tried at a near tie
PART_OF_THE_SUM = 0.1  # the routed experts count as at least this much of their rounded sum


class ExpertsPass:
    """One step's way through a layer's experts, whose input is x."""

    def __init__(self, step: Step, weights: Checkpoint, layer: int, x: Tensor, token_ids: Tensor):
        self.step = step
        self.weights = weights
        self.config = weights.config
        self.count = weights.config["num_experts_per_tok"]
        self.factor = weights.config["routed_scaling_factor"]
        self.layer = layer
        self.name = f"layers.{layer}.ffn"
        self.x = x.float().clone()
        self.token_ids = token_ids
        # Each of these stays unseen where it is part of the experts' own kernel.
        self.routed: tuple[Tensor, Tensor] | None = None  # the shares, and the experts' ids
        self.shared: Tensor | None = None

    def finish(self, output: Tensor) -> None:
        step = self.step
        self._score()
        self._shared = self._expert(f"{self.name}.shared_experts", self.x)
        self._got = output.float()
        self._at_least = torch.zeros_like(self._got[:, 0])
        if self.shared is not None:  # it is judged by itself, and taken out of the sum
            shared = self.shared[: step.count].float()
            step.judge("shared_expert", self.layer, distance_of_product(shared, self._shared))
            self._shared = torch.zeros_like(self._shared[..., :1])
            self._got = self._got - shared
            self._at_least = PART_OF_THE_SUM * length(shared)
        if self.routed is None:
            step.judge("experts", self.layer, self._errors_by_any_right_choice())
            return
        ids, is_right = self._judge_routing(*self.routed)
        errors = self._errors(step.rows, ids)
        is_judged = is_right | (errors <= LIMITS["experts"])  # or else the routing is named
        step.judge("experts", self.layer, errors[is_judged], step.rows[is_judged])

    def _expert(self, name: str, x: Tensor) -> Tensor:
        """The variants of down(silu(gate x) * up x), with SwiGLU's clamps."""
        limit = self.config["swiglu_limit"] or torch.inf
        gate = product(variants_of(x), self.weights.matrix(f"{name}.w1")).clamp(max=limit)
        up = product(variants_of(x), self.weights.matrix(f"{name}.w3")).clamp(-limit, limit)
        return product(functional.silu(gate) * up, self.weights.matrix(f"{name}.w2"))

    def _score(self) -> None:
        """The first layers take their experts from a table of tokens, and the others by score."""
        if self.config["scoring_func"] != "sqrtsoftplus" or not self.config["norm_topk_prob"]:
            raise NotImplementedError("this way of scoring the experts")
        scores = functional.softplus(self.x @ self.weights.matrix(f"{self.name}.gate").T).sqrt()
        if self.weights.has(f"{self.name}.gate.tid2eid"):
            table = self.weights.stored(f"{self.name}.gate.tid2eid")[self.token_ids]
            ranks = torch.zeros_like(scores).scatter_(1, table.long().to(scores.device), 1)
        else:
            biased = scores + self.weights.values(f"{self.name}.gate.bias")
            ranks = biased / scores.amax(1, keepdim=True)
        self._scores = scores
        self._ranks = ranks

    def _shares(self, rows: Tensor, ids: Tensor) -> Tensor:
        chosen = self._scores[rows[:, None], ids]
        return self.factor * chosen / chosen.sum(1, keepdim=True)

    def _errors(self, rows: Tensor, ids: Tensor) -> Tensor:
        """How far the output is off in these rows, if they have these experts."""
        x = self.x[rows]
        shares = self._shares(rows, ids)
        expected = self._shared[:, rows].expand(-1, *x.shape).contiguous()
        for expert in ids.unique().tolist():
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            result = self._expert(f"{self.name}.experts.{expert}", x[tokens])
            expected.index_add_(1, tokens, result * shares[tokens, places, None])
        return distance_of_product(self._got[rows], expected, self._at_least[rows])

    def _errors_by_any_right_choice(self) -> Tensor:
        """The engine's choice is unseen. At a near tie, each choice that is right is tried."""
        rows = self.step.rows
        best = self._ranks.topk(self.count + RUNNERS_UP)
        errors = self._errors(rows, best.indices[:, : self.count])
        is_clear = best.values[:, self.count - 1] - best.values[:, self.count] > NEAR_TIE
        for places in itertools.combinations(range(self.count + RUNNERS_UP), self.count):
            is_off = errors > LIMITS["experts"]
            if not is_off.any() or (is_off & is_clear).any():  # then it is settled
                break
            first_left_out = min(set(range(self.count + 1)) - set(places))
            lead = best.values[:, first_left_out] - best.values[:, places[-1]]
            again = rows[is_off & (lead <= NEAR_TIE)]
            if first_left_out < self.count and len(again):
                other = self._errors(again, best.indices[again][:, list(places)])
                errors[again] = torch.minimum(errors[again], other)
        return errors

    def _judge_routing(self, shares: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """The experts that the engine took, and for each token whether its routing is right."""
        step = self.step
        # A shared expert that is fused with the others comes in a later column.
        shares, given = (x[: step.count, : self.count] for x in (shares, given))
        ids = given.long().clamp(0, self._scores.shape[1] - 1)
        is_repeated = (ids.sort(1).values.diff() == 0).any(1)
        is_invalid = is_repeated | (ids != given).any(1)
        regret = self._ranks.topk(self.count).values[:, -1] - self._ranks.gather(1, ids).amin(1)
        expected = self._shares(step.rows, ids)
        # The factor is applied either by the router or after the experts.
        either_way = (distance(shares, expected), distance(shares, expected / self.factor))
        errors = torch.stack([is_invalid.float(), regret, torch.minimum(*either_way)]).amax(0)
        step.judge("routing", self.layer, errors)
        return ids, errors <= LIMITS["routing"]
