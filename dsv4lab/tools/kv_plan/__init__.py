"""Works out how much KV cache vLLM will ask for, from config.json and the flags."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from packaging.version import Version

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.model import is_v4
from dsv4lab.profile.flags import decoded, speculation
from dsv4lab.tools.kv_plan import layout as kv_layout
from dsv4lab.tools.kv_plan.layout import DATA, Layout, rule_of
from dsv4lab.tools.kv_plan.layout import NoRule as NoRule

GIB = 1 << 30
DEFAULT_GPU_SHARE = 0.92  # vLLM's gpu-memory-utilization
ROUNDING_BYTES = GIB // 200  # a log gives its GiB to two places
SCALING_IN_THE_LIMIT = ("su", "longrope", "llama3")  # max_position_embeddings has their factor
CHECKED, FLASH = DATA["checked"], DATA["flash"]


@dataclass(frozen=True)
class Plan:
    """What one full-length request needs, whether it fits, and the largest settings that do."""

    layout: Layout
    version: Version
    length: int
    batched_tokens: int
    batches_in_flight: int
    model_limit: int
    kv_bytes: int | None = None
    auto: bool = False  # vLLM chooses the length
    doubts: tuple[str, ...] = ()  # why the plan may be wrong, each as a clause
    at_most: bool = False  # a default was taken at its largest, so vLLM may need less

    def blocks(self, length: int | None = None, batched: int | None = None) -> list[int]:
        in_flight = self.batches_in_flight * (batched or self.batched_tokens)
        return [group.blocks(length or self.length, in_flight) for group in self.layout.groups]

    def needed_bytes(self, length: int | None = None, batched: int | None = None) -> int:
        return sum(self.blocks(length, batched)) * self.layout.checked_bytes

    @property
    def usable_bytes(self) -> int:
        """The memory that the start-up check counts. Later releases hold one block back."""
        held_back = self.layout.block_bytes if rule_of(self.version).holds_a_block_back else 0
        return (self.kv_bytes or 0) - held_back

    @property
    def has_room(self) -> bool:
        return self.needed_bytes() <= self.usable_bytes

    @property
    def too_long(self) -> bool:
        """Whether vLLM refuses the length, however much memory there is."""
        return self.length > self.model_limit

    @property
    def fits(self) -> bool | None:
        """None where the memory is not known, or where there is room and the plan has a doubt."""
        if self.too_long:
            return False
        if self.kv_bytes is None or (self.has_room and self.doubts):
            return None
        return self.has_room

    def within(self, kv_bytes: int | None, rounded: bool = False) -> "Plan":
        """The plan for this much memory. A figure that was `rounded` comes from a log."""
        plan = replace(self, kv_bytes=kv_bytes)
        if self.auto and kv_bytes is not None:
            return replace(plan, length=max(plan.longest(self.model_limit), 1))
        if rounded and abs(plan.needed_bytes() - plan.usable_bytes) <= ROUNDING_BYTES:
            return plan.doubting("the log rounds the memory, and the need is within that rounding")
        return plan

    def under(self, variables: Mapping[str, str]) -> "Plan":
        """The plan for an engine with these variables, which may lift the model's limit."""
        if allows_longer(variables):
            return replace(self, model_limit=max(self.model_limit, self.length))
        return self

    def doubting(self, doubt: str) -> "Plan":
        return replace(self, doubts=(*self.doubts, doubt))

    @property
    def concurrency(self) -> float:
        request = sum(self.blocks())
        if self.layout.weighted:
            sizes = [sum(group.pages) for group in self.layout.groups]
            request = -(-sum(b * s for b, s in zip(self.blocks(), sizes, strict=True)) // sizes[0])
        return (self.kv_bytes or 0) // self.layout.block_bytes / request

    def longest(self, limit: int) -> int:
        """The largest max-model-len that fits, up to `limit`."""
        return bisect_right(range(1, limit + 1), self.usable_bytes, key=self.needed_bytes)

    def largest_batch(self) -> int:
        batches = range(1, max(self.length, self.batched_tokens) + 1)
        return bisect_right(batches, self.usable_bytes, key=lambda n: self.needed_bytes(batched=n))

    def caches(self) -> list[Json]:
        blocks: Counter[str] = Counter()
        for group, count in zip(self.layout.groups, self.blocks(), strict=True):
            blocks[group.name] += count
        gib, total = self.layout.checked_bytes / GIB, blocks.total()
        return [
            {"cache": name, "blocks": count, "gib": round(count * gib, 3), "share": count / total}
            for name, count in blocks.most_common()
        ]

    def to_json(self) -> Json:
        known = self.kv_bytes is not None
        by_batch = any(group.window for group in self.layout.groups) and not self.too_long
        starts = self.has_room and not self.too_long
        return {
            "needed_gib": round(self.needed_bytes() / GIB, 2),
            "needed_bytes": self.needed_bytes(),
            "available_gib": round(max(self.usable_bytes, 0) / GIB, 2) if known else None,
            "fits": self.fits,
            "estimated_max_model_len": self.longest(self.length) if known else None,
            "max_model_len": self.length,
            "kv_cache_tokens": int(self.concurrency * self.length) if starts else None,
            "max_concurrency": round(self.concurrency, 2) if starts else None,
            "largest_max_model_len": self.longest(self.model_limit) if known else None,
            "largest_max_num_batched_tokens": self.largest_batch() if known and by_batch else None,
            "caches": self.caches(),
            "rule_checked": self.version.public in CHECKED,
            "doubts": list(self.doubts),
        }

    def sentences(self) -> list[str]:
        facts = self.to_json()
        lines = [
            f"One request of {self.length:,} tokens needs {facts['needed_gib']} GiB of KV cache "
            f"on vLLM {self.version.public}."
        ]
        if self.auto:
            lines.append("With max-model-len auto, vLLM takes the longest that it has room for.")
        if self.too_long:
            lines.append(
                f"That does not fit the model, whose limit is {self.model_limit:,} tokens."
            )
        if self.fits:
            lines.append(
                f"That fits in {facts['available_gib']} GiB: {facts['kv_cache_tokens']:,} tokens, "
                f"or {facts['max_concurrency']:.2f} such requests at once."
            )
        elif self.has_room and not self.too_long:
            lines.append(f"There is {facts['available_gib']} GiB, which may be enough.")
        elif self.kv_bytes is not None and not self.has_room:
            probably = "probably " if self.doubts or self.at_most else ""
            lines.append(f"That {probably}does not fit in {facts['available_gib']} GiB.")
        batch, length = facts["largest_max_num_batched_tokens"], facts["largest_max_model_len"]
        largest = {"max-num-batched-tokens": batch, "max-model-len": length}
        if options := [f"{flag} {value:,}" for flag, value in largest.items() if value]:
            verb = "may fit" if self.doubts else "fits"
            lines.append(f"The largest that {verb}, changing one flag: {', or '.join(options)}.")
        if self.at_most:
            tokens = self.batches_in_flight * self.batched_tokens
            lines.append(
                f"This counts {tokens:,} tokens in flight, the most that vLLM would choose."
            )
        if self.doubts:
            lines.append(f"The plan is unsure: {'; '.join(self.doubts)}.")
        return lines


def length_limit(config: Json) -> int | None:
    """The most tokens that vLLM lets a model take. Most kinds of RoPE scaling raise it."""
    limit = config.get("max_position_embeddings")
    if not isinstance(limit, int) or not 0 < limit < 1 << 31:
        return None
    rope = files.section(config, "rope_scaling") or files.section(config, "rope_parameters")
    base, factor = rope.get("original_max_position_embeddings", limit), rope.get("factor")
    is_counted = rope.get("rope_type", rope.get("type")) in SCALING_IN_THE_LIMIT
    if is_counted or not (isinstance(base, int) and isinstance(factor, int | float)):
        return limit
    return max(limit, int(base * factor)) if 0 < base * factor < 1 << 31 else limit


def allows_longer(variables: Mapping[str, str]) -> bool:
    return variables.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")


def make(config: Json, version: Version, flags: Json, kv_bytes: int | None = None) -> Plan:
    """The plan for a config.json on a version of vLLM. `flags` are a profile's engine.flags."""
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    overrides, rule = flags.get("hf-overrides"), rule_of(version)
    config = config | files.section(decoded(overrides) if isinstance(overrides, str) else overrides)
    for flag in ("pipeline-parallel-size", "decode-context-parallel-size"):
        if flags.get(flag, 1) != 1:
            raise NoRule(f"There is no rule for {flag}.")
    for flag in ("disable-hybrid-kv-cache-manager", "num-gpu-blocks-override"):
        if flags.get(flag):
            raise NoRule(f"There is no rule for {flag}.")
    method = str(speculation(flags).get("method")) if speculation(flags) else None
    drafting = method is not None and not method.startswith(("ngram", "suffix"))
    if v4 := is_v4(config):
        caches = kv_layout.deepseek_v4(config, rule, drafting)
    elif drafting:
        raise NoRule("There is no rule for this model's drafter.")
    else:
        caches = kv_layout.dense(config, version, flags)
    limit = length_limit(config)
    auto = str(flags.get("max-model-len")) in ("auto", "-1")
    length = limit if auto else flags.get("max-model-len", limit)
    if not isinstance(length, int) or not 0 < length < 1 << 31:
        raise NoRule("The planner needs a number for max-model-len, or the model's own limit.")
    batches = flags.get("async-scheduling-depth", rule.batches_in_flight)
    may_be_serial = method is not None and not drafting and "async-scheduling" not in flags
    plan = Plan(
        caches,
        version,
        length,
        flags.get("max-num-batched-tokens") or rule.default_batched_tokens,
        batches if flags.get("async-scheduling", True) and isinstance(batches, int) else 1,
        model_limit=limit or length,
        auto=auto,
        doubts=tuple(_doubts(version, flags, v4)),
        at_most=v4 and (may_be_serial or "max-num-batched-tokens" not in flags),
    )
    return plan.within(flags.get("kv-cache-memory-bytes") if kv_bytes is None else kv_bytes)


def _doubts(version: Version, flags: Json, v4: bool) -> Iterator[str]:
    if version.public not in CHECKED:
        yield f"its rule was checked on other releases, and not on {version.public}"
    for flag, known in (DATA["unsure"] | (DATA["unsure_on_v4"] if v4 else {})).items():
        if flag in flags and flags[flag] not in known:
            yield f"it was not checked with this {flag}"
    if flags.get("kv-offloading-size") and version.release < (0, 26):
        yield "it was checked with KV offloading only from vLLM 0.26"
    if speculation(flags).get("model"):
        yield "it has not seen the drafter's own config"
