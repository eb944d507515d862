"""What one full-length request needs, whether it fits, and the largest settings that do."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from dsv4lab.files import Json
from dsv4lab.serving.kv import layout
from dsv4lab.serving.kv.layout import Layout, NoRule

GIB = 1 << 30
DEFAULT_BATCHED_TOKENS = 8192  # vLLM's, for a server on a GPU of 70 GiB or more
CHECKED = ("0.20.1", "0.26.0", "0.26.1rc1.dev229", "0.28.0", "0.32.0", "0.35.0")


def speculation(flags: Json) -> Json:
    """The speculative config, given as a mapping, as JSON, or as dotted flags."""
    given = flags.get("speculative-config") or {}
    try:
        config = dict(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, TypeError):
        config = {}
    config |= {
        k.partition(".")[2]: v for k, v in flags.items() if k.startswith("speculative-config.")
    }
    return {key.replace("-", "_"): value for key, value in config.items()}


@dataclass(frozen=True)
class Plan:
    layout: Layout
    version: Version
    length: int
    batched_tokens: int
    batches_in_flight: int
    model_limit: int
    kv_bytes: int | None = None

    def blocks(self, length: int | None = None, batched: int | None = None) -> list[int]:
        in_flight = self.batches_in_flight * (batched or self.batched_tokens)
        return [group.blocks(length or self.length, in_flight) for group in self.layout.groups]

    def needed_bytes(self, length: int | None = None, batched: int | None = None) -> int:
        return sum(self.blocks(length, batched)) * self.layout.checked_bytes

    @property
    def usable_bytes(self) -> int:
        """Later versions hold one block back before they check."""
        return (self.kv_bytes or 0) - self.layout.block_bytes * (self.version.release >= (0, 32))

    @property
    def fits(self) -> bool | None:
        return None if self.kv_bytes is None else self.needed_bytes() <= self.usable_bytes

    @property
    def concurrency(self) -> float:
        request = sum(self.blocks())
        if self.layout.weighted:
            sizes = [sum(group.pages) for group in self.layout.groups]
            request = -(-sum(b * s for b, s in zip(self.blocks(), sizes, strict=True)) // sizes[0])
        return (self.kv_bytes or 0) // self.layout.block_bytes / request

    def longest(self, limit: int) -> int:
        return self._largest(limit, lambda length: self.needed_bytes(length=length))

    def largest_batch(self) -> int:
        return self._largest(
            max(self.length, self.batched_tokens), lambda n: self.needed_bytes(batched=n)
        )

    def _largest(self, limit: int, need: Callable[[int], int]) -> int:
        return bisect_right(range(1, limit + 1), self.usable_bytes, key=need)

    def caches(self) -> list[Json]:
        blocks: Counter[str] = Counter()
        for group, count in zip(self.layout.groups, self.blocks(), strict=True):
            blocks[group.name] += count
        gib = self.layout.checked_bytes / GIB
        return [
            {
                "cache": name,
                "blocks": count,
                "gib": round(count * gib, 3),
                "share": count / blocks.total(),
            }
            for name, count in blocks.most_common()
        ]

    def to_json(self) -> Json:
        known = self.kv_bytes is not None
        windowed = any(group.window for group in self.layout.groups)
        return {
            "needed_gib": round(self.needed_bytes() / GIB, 2),
            "needed_bytes": self.needed_bytes(),
            "available_gib": round(max(self.usable_bytes, 0) / GIB, 2) if known else None,
            "fits": self.fits,
            "estimated_max_model_len": self.longest(self.length) if known else None,
            "kv_cache_tokens": int(self.concurrency * self.length) if self.fits else None,
            "max_concurrency": round(self.concurrency, 2) if self.fits else None,
            "largest_max_model_len": self.longest(self.model_limit) if known else None,
            "largest_max_num_batched_tokens": self.largest_batch() if known and windowed else None,
            "caches": self.caches(),
            "rule_checked": self.version.public in CHECKED,
        }

    def sentences(self) -> list[str]:
        facts = self.to_json()
        lines = [
            f"One request of {self.length:,} tokens needs {facts['needed_gib']} GiB of KV cache "
            f"on vLLM {self.version.public}."
        ]
        if self.fits:
            lines.append(
                f"That fits in {facts['available_gib']} GiB: {facts['kv_cache_tokens']:,} tokens, "
                f"or {facts['max_concurrency']:.2f} such requests at once."
            )
        elif self.fits is False:
            lines.append(f"That does not fit in {facts['available_gib']} GiB.")
        options = [
            f"{flag} {facts[key]:,}"
            for flag in ("max-num-batched-tokens", "max-model-len")
            if (key := f"largest_{flag.replace('-', '_')}") and facts[key]
        ]
        if options:
            lines.append(f"The largest that fits, changing one flag: {', or '.join(options)}.")
        if self.length > self.model_limit:
            lines.append(f"But the model's own limit is {self.model_limit:,} tokens.")
        if not facts["rule_checked"]:
            lines.append("This rule was checked on neighbouring versions, not on this one.")
        return lines


def make(config: Json, version: Version, flags: Json, kv_bytes: int | None = None) -> Plan:
    """`flags` are the engine's, as a profile holds them."""
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for flag in ("pipeline-parallel-size", "decode-context-parallel-size"):
        if flags.get(flag, 1) != 1:
            raise NoRule(f"There is no rule for {flag}.")
    for flag in ("disable-hybrid-kv-cache-manager", "num-gpu-blocks-override"):
        if flags.get(flag):
            raise NoRule(f"There is no rule for {flag}.")
    method = str(speculation(flags).get("method")) if speculation(flags) else None
    drafting = method is not None and not method.startswith(("ngram", "suffix"))
    if config.get("model_type") == "deepseek_v4":
        caches = layout.deepseek_v4(config, version, drafting)
    elif drafting:
        raise NoRule("There is no rule for this model's drafter.")
    else:
        caches = layout.dense(config, version, flags)
    limit = config.get("max_position_embeddings")
    length = flags.get("max-model-len", limit)
    if not isinstance(length, int) or length < 1:
        raise NoRule("The planner needs a number for max-model-len.")
    overlapped = version.release[:2] >= (0, 26) and flags.get("async-scheduling", True)
    return Plan(
        caches,
        version,
        length,
        flags.get("max-num-batched-tokens") or DEFAULT_BATCHED_TOKENS,
        2 if overlapped else 1,
        limit if isinstance(limit, int) and 0 < limit < 1 << 31 else length,
        flags.get("kv-cache-memory-bytes") if kv_bytes is None else kv_bytes,
    )
