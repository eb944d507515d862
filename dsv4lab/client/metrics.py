"""What a server's /metrics and its GPUs show while some requests run.

    with metrics.watching(endpoint) as figures:
        endpoint.ask("Hello.", 16)
    figures["draft_acceptance"]  # such as 0.62. None on a server that does not speculate

The counters are the whole server's, so other clients' requests count too.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator

from typing_extensions import TypedDict

from dsv4lab.client.endpoint import Endpoint

SAMPLE_EVERY_S = 1.0
METRIC = re.compile(r"^vllm:(\w+?)(?:_total)?(?:\{.*\})? +([-+\d.eE]+)(?: \d+)?\r?$", re.MULTILINE)
KV_GAUGES = ("kv_cache_usage_perc", "gpu_cache_usage_perc")  # the name depends on vLLM's version
ACCEPTED_DRAFTS = "spec_decode_num_accepted_tokens"  # vLLM has this counter only if it speculates
GpuMemory = Callable[[], list[tuple[int, int]]]  # each card's used and total bytes


class ServerFigures(TypedDict, total=False):
    """None stands for what the server does not report."""

    draft_acceptance: float | None
    prefix_hit_rate: float | None
    cpu_tier_hit_tokens: float | None
    preemptions: float | None
    peak_kv_use: float | None
    # Of the card that had the least free memory
    gpu_used_bytes: int | None
    gpu_total_bytes: int | None


def parse(text: str) -> dict[str, float]:
    """Read /metrics. A counter is summed over its labels, and a gauge takes the highest value."""
    values: dict[str, float] = {}
    for name, number in METRIC.findall(text):
        with contextlib.suppress(ValueError):
            value = float(number)
            so_far = values.get(name, 0.0)
            values[name] = max(so_far, value) if name in KV_GAUGES else so_far + value
    return values


def growth_between(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """How much each counter grew. Nothing is known if the first reading failed."""
    if not before:
        return {}
    return {name: value - before.get(name, 0) for name, value in after.items()}


def changes(before: dict[str, float], after: dict[str, float]) -> ServerFigures:
    """What happened between two readings of /metrics."""
    growth = growth_between(before, after)

    def ratio(part: str, whole: str) -> float | None:
        if part in growth and growth.get(whole, 0) > 0:
            return growth[part] / growth[whole]
        return None

    return ServerFigures(
        draft_acceptance=ratio(ACCEPTED_DRAFTS, "spec_decode_num_draft_tokens"),
        prefix_hit_rate=ratio("prefix_cache_hits", "prefix_cache_queries"),
        cpu_tier_hit_tokens=growth.get("external_prefix_cache_hits"),
        preemptions=growth.get("num_preemptions"),
    )


@contextlib.contextmanager
def watching(endpoint: Endpoint, gpu_memory: GpuMemory = list) -> Iterator[ServerFigures]:
    """Watch /metrics and the GPUs while the block runs. The figures are filled in at its end."""
    before = parse(endpoint.metrics())
    kv_shares: list[float] = []
    cards: list[tuple[int, int]] = []
    block_ended = threading.Event()

    def read_again() -> dict[str, float]:
        return parse(endpoint.metrics()) if before else {}

    def sample() -> None:
        while not block_ended.wait(SAMPLE_EVERY_S):
            now = read_again()
            kv_shares.extend(now[name] for name in KV_GAUGES if name in now)
            cards.extend(gpu_memory())

    figures = ServerFigures()
    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield figures
    finally:
        block_ended.set()
        sampler.join(1)

    cards += gpu_memory()
    used, total = min(cards, key=lambda card: card[1] - card[0], default=(None, None))
    figures.update(changes(before, read_again()))
    figures["peak_kv_use"] = max(kv_shares, default=None)
    figures["gpu_used_bytes"] = used
    figures["gpu_total_bytes"] = total
