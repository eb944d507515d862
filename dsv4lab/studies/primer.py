"""Small live examples for a first look, and the profile that suits this machine."""

from __future__ import annotations

from dsv4lab.conclusion import Sentence, say, tokens_label
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.prepare import gpus
from dsv4lab.probes import needle
from dsv4lab.profile.schema import Engine
from dsv4lab.serving import engines
from dsv4lab.studies.indexer import WINDOW_TOKENS
from dsv4lab.studies.series import COMPRESSION, coverage

MI300X_UNITS = 304
HEAVY_COMPRESSION = 128


def suggest_profile() -> Sentence:
    cards = [card for card in gpus.survey()[0] if (card.architecture or "").startswith("gfx")]
    if not cards:
        return say(
            "There is no AMD GPU here. Use `mini` for sweeps, `cpu` for real vLLM, "
            "and `endpoint` for a server elsewhere."
        )
    python = engines.find(Engine())
    if python is None:
        return say(
            "There is an AMD GPU, but no vLLM. Start a ROCm image that has one, and use `dsw`."
        )
    version = str(engines.describe(python)["vllm"])
    production = cards[0].compute_units == MI300X_UNITS and version.startswith("0.26")
    text = "This is {gpu} with vLLM {version}. Use the profile `{profile}`."
    return say(
        text,
        gpu=cards[0].name or str(cards[0].architecture),
        version=version,
        profile="mi300x" if production else "dsw",
    )


def attention(lengths: list[int], index_topk: int) -> list[Json]:
    """What the last token of a prompt attends to, in a layer of each kind."""
    return [
        {
            "prompt": tokens_label(tokens),
            "window_tokens": min(tokens, WINDOW_TOKENS),
            "entries_at_4_to_1": tokens // COMPRESSION,
            "kept_by_the_indexer": min(index_topk, tokens // COMPRESSION),
            "entries_at_128_to_1": tokens // HEAVY_COMPRESSION,
            "coverage": coverage(index_topk, tokens),
        }
        for tokens in lengths
    ]


def weak_indexer(lab: Lab, values: list[int], tokens: int = 2048) -> list[Json]:
    """The same needle put to the miniature's weak indexer, at each index_topk."""
    rows = []
    for value in values:
        point = lab.at({"model.id": "mini-weak", "model.overrides.index_topk": value})
        trial = needle.ask(point.target(), point.profile.needle, needle.Trial(tokens, 0))
        seen = {name: trial[name] for name in ("key", "answer", "http_status", "outcome")}
        rows.append({"index_topk": value, "coverage": coverage(value, tokens), **seen})
    return rows
