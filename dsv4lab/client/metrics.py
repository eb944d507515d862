"""What a server's /metrics says, where it has one."""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator

from dsv4lab.client.endpoint import Endpoint
from dsv4lab.files import Json

SAMPLE = re.compile(r"^vllm:(\w+?)(?:_total)?(?:\{.*\})? +([-+\d.eE]+)(?: \d+)?\r?$", re.MULTILINE)
GAUGES = ("kv_cache_usage_perc", "gpu_cache_usage_perc")
SAMPLE_EVERY_S = 1.0
GpuMemory = Callable[[], list[tuple[int, int]]]  # each card's used and total bytes


def parse(text: str) -> dict[str, float]:
    """Each metric's value. Counters are summed over their labels, and a share is the highest."""
    samples = defaultdict(list)
    for name, number in SAMPLE.findall(text):
        with contextlib.suppress(ValueError):
            samples[name].append(float(number))
    return {
        name: max(each) if name in GAUGES else sum(each) for name, each in samples.items() if each
    }


def read(endpoint: Endpoint) -> dict[str, float]:
    return parse(endpoint.metrics())


def changes(before: dict[str, float], after: dict[str, float]) -> Json:
    """What happened between two readings. None stands for what the server does not report."""
    grown = {name: value - before.get(name, 0) for name, value in after.items()} if before else {}

    def ratio(part: str, whole: str) -> float | None:
        return grown[part] / grown[whole] if grown.get(whole, 0) > 0 and part in grown else None

    drafts = ratio("spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens")
    return {
        "draft_acceptance": drafts,
        "prefix_hit_rate": ratio("prefix_cache_hits", "prefix_cache_queries"),
        "cpu_tier_hit_tokens": grown.get("external_prefix_cache_hits"),
        "preemptions": grown.get("num_preemptions"),
    }


@contextlib.contextmanager
def watching(endpoint: Endpoint, gpu_memory: GpuMemory = list) -> Iterator[Json]:
    """Samples while the block runs, and fills in what it yields at the end."""
    seen: Json = {}
    before, done = read(endpoint), threading.Event()
    shares: list[float] = []
    cards: list[tuple[int, int]] = []

    def sample() -> None:
        while not done.wait(SAMPLE_EVERY_S):
            now = read(endpoint) if before else {}
            shares.extend(now[name] for name in GAUGES if name in now)
            cards.extend(gpu_memory())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield seen
    finally:
        done.set()
        sampler.join(1)
    cards += gpu_memory()
    used, total = min(cards, key=lambda card: card[1] - card[0], default=(None, None))
    seen |= changes(before, read(endpoint) if before else {})
    seen.update(peak_kv_use=max(shares, default=None), gpu_used_bytes=used, gpu_total_bytes=total)
