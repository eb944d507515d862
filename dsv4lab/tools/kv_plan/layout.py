"""How a release of vLLM groups a model's caches into blocks. The rules are in kv.yaml."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from packaging.version import Version

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput

ALIGNMENT_BYTES = 576
V4_BLOCK_TOKENS = 256
WINDOW_BLOCK_TOKENS = 64
STATE_BLOCK_TOKENS = {4: 4, 128: 8}
DTYPE_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}
DATA = files.data_beside(__file__, "kv.yaml")
Measure = Literal["slots", "sizes", "widest"]


class NoRule(BadInput):
    """The planner does not know how this version sizes this model's cache."""


@dataclass(frozen=True)
class Rule:
    """How one release sizes its cache. kv.yaml explains the fields."""

    checked: Measure
    allocated: Measure
    batches_in_flight: int
    default_batched_tokens: int
    holds_a_block_back: bool
    splits_balanced_only: bool


def rule_of(version: Version) -> Rule:
    """The rule of the latest release that is not after this version."""
    fields: Json = {}
    for since, changes in DATA["rules"].items():
        if version.release >= Version(since).release:
            fields |= changes
    if not fields:
        raise NoRule(f"There is no rule for vLLM {version}. The first is for 0.20.")
    return Rule(**fields)


@dataclass(frozen=True)
class Group:
    """Layers that share a block table. `pages` holds each layer's bytes in one block."""

    name: str
    pages: tuple[int, ...]
    block_tokens: int
    window: int | None = None

    @property
    def width(self) -> int:
        return max(Counter(self.pages).values())

    @property
    def balanced(self) -> bool:
        """Whether it has as many pages of each size."""
        return len(set(Counter(self.pages).values())) == 1

    def blocks(self, length: int, in_flight: int) -> int:
        if self.window is None:
            return -(-length // self.block_tokens)
        return -(-min(self.window - 1 + in_flight, length) // self.block_tokens) + 1


@dataclass(frozen=True)
class Layout:
    """A model's caches, grouped into blocks as one version of vLLM does it."""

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
    return -(-size // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def deepseek_v4(config: Json, rule: Rule, drafting: bool) -> Layout:
    layers, every_ratio = _number(config, "num_hidden_layers"), config.get("compress_ratios")
    ratios = every_ratio[:layers] if isinstance(every_ratio, list) else []
    known = all(ratio in (0, 1, 4, 128) for ratio in ratios)
    if len(ratios) != layers or not known or not {4, 128} <= set(ratios):
        raise NoRule("The planner needs compress_ratios, with 0, 4 or 128 for each layer.")
    head, rope = _number(config, "head_dim"), _number(config, "qk_rope_head_dim")
    index_head = _number(config, "index_head_dim")
    # FP8 values with a scale byte for every 64, bfloat16 rotary values, and one byte of padding.
    entry = (head - rope) + (head - rope) // 64 + 2 * rope + 1
    index_entry = index_head + 4 * (index_head // 128)
    count = Counter(ratios)
    pages: tuple[int, ...] = ()
    for ratio, size in ((4, entry), (4, index_entry), (128, entry)):
        pages += (_aligned(V4_BLOCK_TOKENS // ratio * size),) * count[ratio]
    full = Group("compressed KV and indexer", pages, V4_BLOCK_TOKENS)
    drafted = len(every_ratio or ()) - layers or config.get("num_nextn_predict_layers") or 0
    window = (_aligned(WINDOW_BLOCK_TOKENS * entry),) * (layers + (drafted if drafting else 0))
    rest = [Group("sliding window", window, WINDOW_BLOCK_TOKENS, _number(config, "sliding_window"))]
    for ratio, sizes in ((4, (head, index_head)), (128, (head,))):
        overlap, tokens = 2 if ratio == 4 else 1, STATE_BLOCK_TOKENS[ratio]
        # Values and scores, in float32.
        pages = tuple(_aligned(tokens * 2 * overlap * size * 4) for size in sizes) * count[ratio]
        rest.append(Group(f"ratio-{ratio} compressor state", pages, tokens, overlap * ratio))
    padded = rule.allocated != "widest"
    groups = _split(full, _padded(full, rest) if padded else rest, rule)
    slots = set(full.pages)
    measures = {
        "slots": sum(slots) * max(group.width for group in groups),
        "sizes": sum(size * max(group.pages.count(size) for group in groups) for size in slots),
        "widest": max(sum(group.pages) for group in groups),
    }
    return Layout(groups, measures[rule.checked], measures[rule.allocated], weighted=padded)


def _padded(full: Group, rest: list[Group]) -> list[Group]:
    """The groups with every page padded to one of the first group's sizes."""
    sizes = sorted(set(full.pages))
    if any(max(group.pages) > sizes[-1] for group in rest):
        raise NoRule("A page of this config is larger than vLLM's largest slot.")
    return [replace(g, pages=tuple(sizes[bisect_left(sizes, p)] for p in g.pages)) for g in rest]


def _split(full: Group, rest: list[Group], rule: Rule) -> tuple[Group, ...]:
    """Split wide groups into narrower ones, of the width that wastes the fewest layers."""
    counted = [g for g in (full, *rest) if g.balanced or not rule.splits_balanced_only]
    widths = [group.width for group in counted]
    least = max((g.width for g in counted if len(set(g.pages)) > 1), default=full.width)
    best = min(
        range(least, max(least, *widths) + 1), key=lambda w: (sum(-n % w for n in widths), -w)
    )
    groups = [full]
    for group in rest:
        parts, one_layer = -(-group.width // best), group.pages[: len(group.pages) // group.width]
        for part in range(parts):
            groups.append(replace(group, pages=one_layer * len(range(part, group.width, parts))))
    return tuple(groups)


def dense(config: Json, version: Version, flags: Json) -> Layout:
    """The layout of multi-head or grouped-query attention, where no layer has a window."""
    windowed = config.get("sliding_window") and config.get("use_sliding_window", True)
    mixed = set(config.get("layer_types") or ()) - {"full_attention"}
    plain = "num_attention_heads" in config and not any(map(config.get, DATA["not_plain"]))
    if windowed or mixed or not plain:
        model_type = config.get("model_type")
        raise NoRule(f"There is no rule for the attention of model type {model_type!r}.")
    heads = _number(config, "num_attention_heads")
    head = _number(config, "head_dim", _number(config, "hidden_size") // heads)
    gpus = flags.get("tensor-parallel-size", 1)
    kv_heads = max(_number(config, "num_key_value_heads", heads) // gpus, 1)
    named = [str(flags.get(flag, "auto")) for flag in ("kv-cache-dtype", "dtype")]
    dtype = next((name for name in named if name != "auto"), "bfloat16")  # auto never picks float32
    if dtype not in DTYPE_BYTES and not dtype.startswith("fp8"):
        raise NoRule(f"There is no rule for a cache of type {dtype}.")
    tokens = flags.get("block-size") or (128 if "cpu" in (version.local or "") else 16)
    page = 2 * kv_heads * head * DTYPE_BYTES.get(dtype, 1) * tokens
    group = Group("keys and values", (page,) * _number(config, "num_hidden_layers"), tokens)
    return Layout((group,), sum(group.pages), sum(group.pages))
