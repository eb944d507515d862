"""Small live examples for a first look, and the profile that suits this machine."""

from dsv4lab.conclusion import tokens_label
from dsv4lab.experiments import needle
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.model import COMPRESSION, WINDOW_TOKENS, coverage
from dsv4lab.profile.schema import Engine
from dsv4lab.server import engines
from dsv4lab.server.machine import gpus as machine_gpus

MI300X_UNITS = 304
HEAVY_COMPRESSION = 128


def suggest_profile() -> str:
    """Advice on the profile to use on this machine."""
    cards = machine_gpus.find()[0]
    amd_cards = [card for card in cards if (card.architecture or "").startswith("gfx")]
    if not amd_cards:
        return (
            "There is no AMD GPU here. Use `mini` for sweeps, `cpu` for real vLLM, "
            "and `endpoint` for a server elsewhere."
        )
    python = engines.find(Engine())
    if not python:
        return "There is an AMD GPU, but no vLLM. Start a ROCm image that has one, and use `dsw`."
    card = amd_cards[0]
    version = str(engines.describe(python)["vllm"])
    is_like_the_mi300x_study = card.compute_units == MI300X_UNITS and version.startswith("0.26")
    name = "mi300x" if is_like_the_mi300x_study else "dsw"
    gpu = card.name or card.architecture
    return f"This is {gpu} with vLLM {version}. Use the profile `{name}`."


def attention(lengths: list[int], index_topk: int) -> Frame:
    """What the last token of a prompt attends to, in a layer of each kind."""
    return to_frame(
        {
            "prompt": tokens_label(tokens),
            "window_tokens": min(tokens, WINDOW_TOKENS),
            "entries_at_4_to_1": tokens // COMPRESSION,
            "kept_by_the_indexer": min(index_topk, tokens // COMPRESSION),
            "entries_at_128_to_1": tokens // HEAVY_COMPRESSION,
            "coverage": coverage(index_topk, tokens),
        }
        for tokens in lengths
    )


def weak_indexer(lab: Lab, values: list[int], tokens: int = 2048) -> Frame:
    """Ask the miniature with the weak indexer for the same needle, at each index_topk."""
    rows = []
    for value in values:
        weak = lab.at({"model.id": "mini-weak", "model.overrides.index_topk": value})
        trial = needle.ask(weak, needle.Trial(tokens, 0))
        rows.append({"index_topk": value, "coverage": coverage(value, tokens), **trial})
    return to_frame(rows, "index_topk", "coverage", "key", "answer", "http_status", "outcome")
