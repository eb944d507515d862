"""The canary's checkpoint: a small DeepSeek-V4 in the real format, made from the miniature."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab import files, workspace
from dsv4lab.files import Json

if TYPE_CHECKING:
    from dsv4lab.server.widening import Tensors

INDEX = "model.safetensors.index.json"
MINIATURE = workspace.PACKAGE / "miniature"
RECIPE = "recipe-1"  # names the bytes that are made. Change it with them, and with the reference
# The shape of DeepSeek-V4-Flash, from its config.json, with the miniature's four layers.
CONFIG = files.read_json(Path(__file__).with_name("canary_config.json"))
_FILE = files.data_beside(__file__, "canary.yaml")
SIZES, UNFIT_FLAGS = _FILE["sizes"], _FILE["unfit_flags"]
SPECIAL: dict[str, str] = _FILE["special_tokens"]
LAYERS = CONFIG["num_hidden_layers"]
SHARDS = [f"model-{layer + 1:05}-of-{LAYERS:05}.safetensors" for layer in range(LAYERS)]


def config(id: str) -> Json:
    return {**CONFIG, **SIZES[id]["shape"]}


def file_sizes(id: str) -> dict[str, int]:
    """About how many bytes each file takes, for the disk check and for progress."""
    small = ("config.json", "tokenizer.json", "tokenizer_config.json", INDEX)
    return dict.fromkeys(small, 50_000) | dict.fromkeys(SHARDS, SIZES[id]["layer_bytes"])


def chat(question: str) -> str:
    """A question in the chat format, as the text of a completion."""
    return SPECIAL["<bos>"] + SPECIAL["<user>"] + question + SPECIAL["<assistant>"]


def miniature() -> "Tensors":
    from safetensors.numpy import load_file

    parts = ("backbone.safetensors", "sound/indexer.safetensors")
    tensors = (item for part in parts for item in load_file(MINIATURE / part).items())
    return {name.removeprefix("model."): values for name, values in tensors}


def tokenizer() -> Json:
    text = (MINIATURE / "tokenizer.json").read_text(encoding="utf-8")
    for old, new in SPECIAL.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    made: Json = json.loads(text)
    first, added = len(made["model"]["vocab"]), made["added_tokens"]
    # The reasoning parser looks for the first two. The rest fill the vocabulary up.
    words = ["<think>", "</think>", *(f"<unused{n}>" for n in range(CONFIG["vocab_size"]))]
    for id, word in zip(range(first, CONFIG["vocab_size"]), words, strict=False):
        added.append(added[0] | {"id": id, "content": word, "special": False})
    return made


def write(id: str, folder: Path) -> None:
    """Write every file. The same id always gives the same bytes."""
    import numpy as np
    from safetensors.numpy import save_file

    from dsv4lab.server.widening import Widening

    widening = Widening(miniature(), config(id))
    places: dict[str, str] = {}
    for layer, shard in enumerate(SHARDS):
        tensors = widening.layer(layer) | (widening.ends() if layer == 0 else {})
        draft = folder / f"{shard}.incomplete"
        save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, draft, {"format": "pt"})
        draft.chmod(0o644)
        draft.replace(folder / shard)
        places |= dict.fromkeys(tensors, shard)
    names = {"bos_token": SPECIAL["<bos>"], "eos_token": SPECIAL["<eos>"], "pad_token": "<pad>"}
    for name, content in {
        INDEX: {"metadata": {}, "weight_map": places},
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **names},
        "config.json": config(id),
    }.items():
        files.write_json(folder / name, content)
