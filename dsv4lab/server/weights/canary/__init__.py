"""The canary's checkpoint: a small DeepSeek-V4 in the real format, made from the miniature."""

import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.server.weights.made import MINIATURE as MINIATURE
from dsv4lab.server.weights.made import RECIPE as RECIPE
from dsv4lab.server.weights.shards import INDEX

if TYPE_CHECKING:
    from dsv4lab.server.weights.canary.widening import Tensors, Widening

# The shape of DeepSeek-V4-Flash, from its config.json, with the miniature's four layers.
CONFIG = files.read_json(Path(__file__).with_name("canary_config.json"))
_FILE = files.data_beside(__file__, "canary.yaml")
SHAPES: dict[str, Json] = _FILE["shapes"]
UNFIT_FLAGS: list[str] = _FILE["unfit_flags"]
DRAFTER_MILESTONES: list[str] = _FILE["drafter_milestones"]
DRAFTER_LAYERS: dict[str, int] = _FILE["drafter_layers"]
SPECIAL: dict[str, str] = _FILE["special_tokens"]
PROBE_TOKENS: list[str] = _FILE["probe_tokens"]
TINY = "canary-tiny"
DEEP = "canary-deep"


def split(id: str) -> tuple[str, str | None]:
    """An id's shape and drafter. Those of canary-deep-mtp are canary-deep and mtp."""
    shape, _, drafter = id.rpartition("-")
    return (shape, drafter) if drafter in DRAFTER_LAYERS else (id, None)


def config(id: str) -> Json:
    shape, drafter = split(id)
    made: Json = CONFIG | SHAPES[shape]["config"]
    if drafter:
        made["compress_ratios"] = made["compress_ratios"] + [0] * DRAFTER_LAYERS[drafter]
        made["num_nextn_predict_layers"] = 1
    if drafter == "dspark":  # as in the checkpoint -0731
        made["dspark_block_size"] = 5
        made["dspark_markov_rank"] = 256
        made["dspark_noise_token_id"] = token_id("<unused0>")
        made["dspark_target_layer_ids"] = list(range(made["num_hidden_layers"])[-3:])
    return made


def shards(id: str) -> list[str]:
    """The names of the shards: one for each layer, those of the drafter too."""
    count = len(config(id)["compress_ratios"])
    return [f"model-{layer + 1:05}-of-{count:05}.safetensors" for layer in range(count)]


def file_sizes(id: str) -> dict[str, int]:
    """About how many bytes each file takes, for the disk check and for progress."""
    small = ("config.json", "tokenizer.json", "tokenizer_config.json", INDEX)
    layer_bytes: int = SHAPES[split(id)[0]]["layer_bytes"]
    return dict.fromkeys(small, 50_000) | dict.fromkeys(shards(id), layer_bytes)


def chat(question: str) -> str:
    """A question in the chat format, as the text of a completion."""
    return SPECIAL["<bos>"] + SPECIAL["<user>"] + question + SPECIAL["<assistant>"]


def miniature() -> "Tensors":
    """The tensors of mini-sound, which the canary widens."""
    from safetensors.numpy import load_file

    tensors = load_file(MINIATURE / "backbone.safetensors")
    tensors |= load_file(MINIATURE / "sound" / "indexer.safetensors")
    return {name.removeprefix("model."): values for name, values in tensors.items()}


def tokenizer() -> Json:
    """The miniature's tokenizer.json, with the real model's special tokens and the probe tokens."""
    text = (MINIATURE / "tokenizer.json").read_text(encoding="utf-8")
    for old, new in SPECIAL.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    made: Json = json.loads(text)
    first = len(made["model"]["vocab"])
    added = made["added_tokens"]
    thinking = ["<think>", "</think>"]  # the reasoning parser looks for these
    spare = CONFIG["vocab_size"] - first - len(thinking) - len(PROBE_TOKENS)
    words = [*thinking, *(f"<unused{n}>" for n in range(spare)), *PROBE_TOKENS]
    for id, word in enumerate(words, first):
        added.append(added[0] | {"id": id, "content": word, "special": False})
    return made


@functools.cache
def token_id(word: str) -> int:
    made = tokenizer()
    added = {token["content"]: token["id"] for token in made["added_tokens"]}
    return int((made["model"]["vocab"] | added)[word])


def _layers(widening: "Widening") -> Iterator["Tensors"]:
    """The model's layers: the miniature's four, and idle ones wherever it has more."""
    ratios = widening.config["compress_ratios"][: widening.config["num_hidden_layers"]]
    last_heavy = max(place for place, ratio in enumerate(ratios) if ratio == 128)
    working = [0, 1, last_heavy - 1, last_heavy]
    idle_layer = functools.cache(widening.idle_layer)
    for place, ratio in enumerate(ratios):
        if place in working:
            number = working.index(place)
            layer = widening.layer(number, seed=1 + number)
        else:
            layer = idle_layer(CONFIG["compress_ratios"].index(ratio))
        tensors = {f"layers.{place}.{name}": values for name, values in layer.items()}
        if place == 0:
            tensors |= widening.ends()
        yield tensors


def write(id: str, folder: Path) -> None:
    """Write every file. The same id always gives the same bytes."""
    import numpy as np
    from safetensors.numpy import save_file

    from dsv4lab.server.weights.canary import drafters
    from dsv4lab.server.weights.canary.circuits import Circuits
    from dsv4lab.server.weights.canary.widening import Widening

    widening = Widening(miniature(), config(id), Circuits(config(id), PROBE_TOKENS))
    layers = _layers(widening)
    if drafter := split(id)[1]:
        drafting = drafters.layers(widening, drafter, DRAFTER_LAYERS[drafter], token_id("_"))
        layers = itertools.chain(layers, drafting)
    places: dict[str, str] = {}
    for shard, tensors in zip(shards(id), layers, strict=True):
        draft = folder / f"{shard}.incomplete"
        save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, draft, {"format": "pt"})
        draft.chmod(0o644)
        draft.replace(folder / shard)
        places |= dict.fromkeys(tensors, shard)
    names = {"bos_token": SPECIAL["<bos>"], "eos_token": SPECIAL["<eos>"], "pad_token": "<pad>"}
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
    files.write_json(folder / INDEX, {"metadata": {}, "weight_map": places})
    files.write_json(folder / "tokenizer.json", tokenizer())
    files.write_json(folder / "tokenizer_config.json", tokenizer_config)
    files.write_json(folder / "config.json", config(id))
