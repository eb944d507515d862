"""The canary's drafters for MTP and DSpark, in the real checkpoints' format.

They are poor on purpose. After a probe token they draft the same token, which is right. After any
other they mostly draft `guess`. That is the underscore, which a passkey such as KITE_6702_EAGLE
has twice. So the model both accepts and rejects drafts.
"""

from collections.abc import Iterator

import numpy as np

from dsv4lab.server.weights.canary.circuits import RESERVED
from dsv4lab.server.weights.canary.widening import Tensors, Widening, bf16, fp8

LEARNED_ROUTER = 1  # the miniature's window layer that needs no token ids
MARKOV_BIAS = 64.0  # more than any logit


def layers(widening: Widening, method: str, count: int, guess: int) -> Iterator[Tensors]:
    """The drafter's layers. They are idle, so a draft comes from the embedding and the head."""
    ends = widening.ends()
    layer = widening.idle_layer(LEARNED_ROUTER)
    head = {name: values for name, values in ends.items() if name.startswith(("norm", "hc_head"))}
    if method == "mtp":
        first = _mtp_input(ends, guess)
        last = head
    else:
        first = _dspark_input(widening)
        last = head | _markov_head(widening, guess)
    for place in range(count):
        tensors = dict(layer)
        if place == 0:
            tensors |= first
        if place == count - 1:
            tensors |= last
        yield {f"mtp.{place}.{name}": values for name, values in tensors.items()}


def _mtp_input(ends: Tensors, guess: int) -> Tensors:
    """The mean embedding turns into the guess. The target's hidden state is not used."""
    mean = ends["embed.weight"].astype(np.float32).mean(0)
    projection = np.outer(ends["head.weight"][guess].astype(np.float32), mean)
    projection[-RESERVED:, :] = 0
    projection[:, -RESERVED:] = 0
    projection[-RESERVED:, -RESERVED:] = np.eye(RESERVED)
    ones = bf16(np.ones(len(mean)))
    return {
        **fp8("e_proj", projection),
        **fp8("h_proj", np.zeros_like(projection)),
        "enorm.weight": ones,
        "hnorm.weight": ones,
        "emb.tok_emb.weight": ends["embed.weight"],
        "head.weight": ends["head.weight"],
    }


def _dspark_input(widening: Widening) -> Tensors:
    hidden = widening.config["hidden_size"]
    summing = np.tile(
        np.eye(hidden, dtype=np.float32), len(widening.config["dspark_target_layer_ids"])
    )
    return {**fp8("main_proj", summing), "main_norm.weight": bf16(np.ones(hidden))}


def _markov_head(widening: Widening, guess: int) -> Tensors:
    """A bias on the next draft, by the token before it. Channel 0 is for the miniature's tokens."""
    config = widening.config
    circuits = widening.circuits
    before = np.zeros((config["vocab_size"], config["dspark_markov_rank"]), np.float32)
    after = np.zeros_like(before)
    before[: -len(circuits.tokens), 0] = 1
    after[guess, 0] = MARKOV_BIAS
    for token in circuits.tokens:
        place = circuits.row(token), circuits.channel(token)
        before[place] = 1
        after[place] = MARKOV_BIAS
    confidence = np.zeros((1, config["hidden_size"] + config["dspark_markov_rank"]), np.float32)
    return {
        "markov_head.markov_w1.weight": bf16(before),
        "markov_head.markov_w2.weight": bf16(after),
        "confidence_head.proj.weight": confidence,
    }
