"""A model's caches, grouped into blocks the way each vLLM version does it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from packaging.version import Version

from dsv4lab.errors import BadInput
from dsv4lab.files import Json

ALIGNMENT = 576
V4_BLOCK_TOKENS = 256
WINDOW_BLOCK_TOKENS = 64
STATE_BLOCK_TOKENS = {4: 4, 128: 8}
DTYPE_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}
NOT_PLAIN = (
    "kv_lora_rank",
    "attention_chunk_size",
    "linear_attn_config",
    "mamba_d_state",
    "num_kv_shared_layers",
)
# The dimensions of DeepSeek-V4-Flash that size its caches, from its config.json.
FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "sliding_window": 128,
    "max_position_embeddings": 1 << 20,
}


class NoRule(BadInput):
    """The planner does not know how this version sizes this model's cache."""


@dataclass(frozen=True)
class Group:
    """Layers that share a block table. `pages` has one entry a layer: its bytes in one block."""

    name: str
    pages: tuple[int, ...]
    block_tokens: int
    window: int | None = None

    @property
    def width(self) -> int:
        return max(Counter(self.pages).values())

    def blocks(self, length: int, in_flight: int) -> int:
        if self.window is None:
            return -(-length // self.block_tokens)
        return -(-min(self.window - 1 + in_flight, length) // self.block_tokens) + 1


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    checked_bytes: int  # a block, as the start-up check counts it
    block_bytes: int  # a block, as it is allocated
    weighted: bool = False  # the logged concurrency weighs each group by its bytes


def _number(config: Json, key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if type(value) is not int or not 0 < value < 1 << 24:
        raise NoRule(f"The planner needs '{key}' in config.json, as a positive whole number.")
    return value


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def deepseek_v4(config: Json, version: Version, drafting: bool) -> Layout:
    if not (version.release[:2] == (0, 20) or (0, 26) <= version.release[:2] <= (0, 35)):
        raise NoRule(
            f"There is no rule for DeepSeek-V4 on vLLM {version}; 0.20 and 0.26 to 0.35 have one."
        )
    layers, every_ratio = _number(config, "num_hidden_layers"), config.get("compress_ratios")
    ratios = every_ratio[:layers] if isinstance(every_ratio, list) else []
    if (
        len(ratios) != layers
        or any(r not in (0, 1, 4, 128) for r in ratios)
        or not {4, 128} <= set(ratios)
    ):
        raise NoRule("The planner needs compress_ratios, with 0, 4 or 128 for each layer.")
    head, rope = _number(config, "head_dim"), _number(config, "qk_rope_head_dim")
    index_head = _number(config, "index_head_dim")
    # FP8 values with a scale byte for every 64, bfloat16 rotary values, and one byte of padding.
    entry = (head - rope) + (head - rope) // 64 + 2 * rope + 1
    index_entry = index_head + 4 * (index_head // 128)
    count = Counter(ratios)
    full = Group(
        "compressed KV and indexer",
        tuple(
            _aligned(V4_BLOCK_TOKENS // ratio * size)
            for ratio, size in ((4, entry), (4, index_entry), (128, entry))
            for _ in range(count[ratio])
        ),
        V4_BLOCK_TOKENS,
    )
    drafted = len(every_ratio or ()) - layers or config.get("num_nextn_predict_layers") or 0
    window = (_aligned(WINDOW_BLOCK_TOKENS * entry),) * (layers + drafted * drafting)
    rest = [Group("sliding window", window, WINDOW_BLOCK_TOKENS, _number(config, "sliding_window"))]
    for ratio, sizes in ((4, (head, index_head)), (128, (head,))):
        overlap, tokens = 1 + (ratio == 4), STATE_BLOCK_TOKENS[ratio]
        pages = tuple(
            _aligned(tokens * 2 * overlap * size * 4) for size in sizes
        )  # float32 values and scores
        rest.append(
            Group(f"ratio-{ratio} compressor state", pages * count[ratio], tokens, overlap * ratio)
        )
    if version.release[:3] > (0, 26, 0):
        groups = _split(full, rest)
        widest = max(sum(group.pages) for group in groups)
        slots = sum(set(full.pages)) * max(group.width for group in groups)
        return Layout(groups, slots if version.release[:2] <= (0, 28) else widest, widest)
    return _slotted(full, rest, version)


def _slotted(full: Group, rest: list[Group], version: Version) -> Layout:
    """Up to 0.26.0, every page is padded to one of the first group's sizes."""
    sizes = sorted(set(full.pages))
    if any(max(group.pages) > sizes[-1] for group in rest):
        raise NoRule("A page of this config is larger than vLLM's largest slot.")
    padded = [
        replace(g, pages=tuple(min(s for s in sizes if s >= p) for p in g.pages)) for g in rest
    ]
    groups = _split(full, padded)
    checked = sum(sizes) * max(group.width for group in groups)
    slots = sum(size * max(group.pages.count(size) for group in groups) for size in sizes)
    return Layout(groups, checked, checked if version.release[:2] == (0, 20) else slots, True)


def _split(full: Group, rest: list[Group]) -> tuple[Group, ...]:
    """Wide groups are dealt into narrower ones, of the width that wastes the fewest layers."""
    widths = [group.width for group in (full, *rest)]
    best = min(range(full.width, max(widths) + 1), key=lambda w: (sum(-n % w for n in widths), -w))
    groups = [full]
    for group in rest:
        parts, one_layer = -(-group.width // best), group.pages[: len(group.pages) // group.width]
        groups += [
            replace(group, pages=one_layer * len(range(i, group.width, parts)))
            for i in range(parts)
        ]
    return tuple(groups)


def dense(config: Json, version: Version, flags: Json) -> Layout:
    """Multi-head and grouped-query attention, with every layer seeing the whole context."""
    windowed = config.get("sliding_window") and config.get("use_sliding_window", True)
    mixed = set(config.get("layer_types") or ()) - {"full_attention"}
    if (
        windowed
        or mixed
        or any(config.get(key) for key in NOT_PLAIN)
        or "num_attention_heads" not in config
    ):
        raise NoRule(
            f"There is no rule for the attention of model type {config.get('model_type')!r}."
        )
    if not (0, 20) <= version.release[:2] <= (0, 35):
        raise NoRule(f"There is no rule for vLLM {version}; 0.20 to 0.35 have one.")
    heads = _number(config, "num_attention_heads")
    head = _number(config, "head_dim", _number(config, "hidden_size") // heads)
    kv_heads = max(
        _number(config, "num_key_value_heads", heads) // flags.get("tensor-parallel-size", 1), 1
    )
    named = [str(flags.get(flag, "auto")) for flag in ("kv-cache-dtype", "dtype")]
    dtype = next((name for name in named if name != "auto"), "bfloat16")  # auto never picks float32
    if dtype not in DTYPE_BYTES and not dtype.startswith("fp8"):
        raise NoRule(f"There is no rule for a cache of type {dtype}.")
    tokens = flags.get("block-size") or (128 if "cpu" in (version.local or "") else 16)
    page = 2 * kv_heads * head * DTYPE_BYTES.get(dtype, 1) * tokens
    group = Group("keys and values", (page,) * _number(config, "num_hidden_layers"), tokens)
    return Layout((group,), sum(group.pages), sum(group.pages))
