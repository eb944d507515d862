"""The observer's references, on what the planted faults of a rehearsal do not reach."""

import functools
import itertools
import json
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import save_file

sys.modules["patches"] = ModuleType("patches")
sys.modules["patches"].__path__ = [os.environ["PATCHES"]]

from patches.observer import caches, experts, step, streams  # noqa: E402
from patches.observer.checkpoint import Checkpoint  # noqa: E402
from patches.runtime import mla_cache  # noqa: E402

TOKENS = 24


def checkpoint(folder):
    model = SimpleNamespace(model=folder, hf_config=SimpleNamespace(to_dict=dict), hf_overrides={})
    return Checkpoint(model, torch.device("cpu"))


def new_step():
    window = SimpleNamespace(
        num_decodes=0,
        num_prefills=1,
        num_decode_tokens=0,
        query_start_loc=torch.tensor([0, TOKENS]),
        block_table=torch.tensor([[2, 1]]),
    )
    return step.Step("a", torch.arange(TOKENS), {"window": window}, window)


def off(of):
    return {reading["operator"] for reading in of._readings if reading["off"]}


def written(cache, of, stored, meant):
    slots = torch.cat([torch.arange(32, 48), torch.arange(16, 24)])
    mla_cache.write(cache.tensor, 16, slots, stored.bfloat16())
    got = cache.written(of, of.rows, of.positions, lambda got: step.distance(got, meant))
    return float(step.distance(got, meant).max())


def new_cache():
    return caches.Cache(torch.zeros(3, 16, 584, dtype=torch.uint8), "window", caches.ENTRIES)


def scenario_an_overwritten_entry_is_noticed():
    cache, of, keys = new_cache(), new_step(), torch.randn(TOKENS, 512)
    assert written(cache, of, keys, keys) < step.FP8_STORED
    cache.span(of, 0, slice(0, TOKENS), 0, TOKENS)
    assert not off(of)
    cache.tensor[1, 0, 0] ^= 1
    cache.span(of, 0, slice(0, TOKENS), 0, TOKENS)
    assert off(of) == {"cache_contents"}


def scenario_a_writer_cannot_change_its_kind_of_fp8():
    cache, of, keys = new_cache(), new_step(), torch.randn(TOKENS, 512)
    doubled = torch.cat([2 * keys[:, :448], keys[:, 448:]], 1)
    written(cache, of, torch.zeros_like(keys), torch.zeros_like(keys))
    assert cache.possible == ["OCP", "FNUZ"]
    written(cache, of, keys, keys)
    assert cache.possible == ["OCP"] and written(cache, of, doubled, keys) > 0.5


def scenario_nan_is_off_unless_it_came_in():
    ones, nans = torch.ones(1, 4), torch.full((1, 4), torch.nan)
    assert step.distance(nans, ones) == step.NOT_A_NUMBER
    assert step.distance(ones, nans).isnan()


def scenario_experts_are_judged_where_the_routing_is_unseen():
    weights = checkpoint(os.environ["CHECKPOINT"])
    tokens = torch.arange(10, 10 + TOKENS)
    x = weights.normalise(weights.stored("embed.weight")[tokens], "layers.1.ffn_norm")
    scores = torch.nn.functional.softplus(x @ weights.matrix("layers.1.ffn.gate").T).sqrt()
    matrices = functools.cache(weights.matrix)
    weights.matrix = matrices

    def expert(name, x):
        gate, down, up = (matrices(f"layers.1.ffn.{name}.w{n}") for n in (1, 2, 3))
        return down @ (torch.nn.functional.silu(gate @ x) * (up @ x))

    def findings(bias, places, factor=1.5):
        """The engine takes the experts at these places of the ranking."""
        weights.values = lambda name: bias
        ids = (scores + bias).topk(9).indices[:, places]
        shares = factor * scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True)
        output = torch.stack([expert("shared_experts", row) for row in x])
        for token, place in itertools.product(range(TOKENS), range(6)):
            output[token] += shares[token, place] * expert(f"experts.{ids[token, place]}", x[token])
        of = new_step()
        experts.ExpertsPass(of, weights, 1, x, tokens).finish(output)
        assert of._readings[0]["tokens"] == TOKENS
        return off(of)

    clear = weights.values("layers.1.ffn.gate.bias")
    tied = 1e-4 * torch.arange(16) - scores
    assert not findings(clear, [0, 1, 2, 3, 4, 5])
    assert findings(clear, [0, 1, 2, 3, 4, 5], factor=1) == {"experts"}
    assert findings(clear, [0, 1, 2, 6, 7, 8]) == {"experts"}
    assert not findings(tied, [0, 1, 2, 3, 6, 7])
    assert findings(tied, [0, 1, 2, 3, 4, 5], factor=9) == {"experts"}


def scenario_logits_must_be_of_the_last_token_as_the_model_left_it():
    weights = checkpoint(os.environ["CHECKPOINT"])
    head = weights.values("head.weight")
    final = torch.randn(TOKENS, head.shape[1])
    for hidden, expected in (
        (final[-1:], set()),
        (final[:1], {"logits"}),
        (2 * final[-1:], {"logits"}),
    ):
        of = new_step()
        followed = streams.Streams(of, weights, of.rows)
        followed._half, followed._final = streams.Half(final, final, final), final
        followed.logits(hidden, hidden @ head.T)
        assert off(of) == expected


def scenario_fp8_weights_with_float32_scales_are_read():
    folder = Path("requantised")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({}))
    values = torch.ones(256, 128).to(torch.float8_e4m3fn)
    save_file({"w.weight": values, "w.scale": torch.tensor([[0.5], [3]])}, folder / "a.safetensors")
    assert checkpoint(folder).matrix("w")[[127, 128], 0].tolist() == [0.5, 3]
