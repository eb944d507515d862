"""What a server's /metrics says, where it has one."""

from __future__ import annotations

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator

import httpx2

from dsv4lab.files import Json
from dsv4lab.probes.endpoint import Endpoint

SAMPLE = re.compile(r"^vllm:(\w+?)(?:_total)?(?:\{.*\})? +([-+\d.eE]+)(?: \d+)?\r?$", re.MULTILINE)
GAUGES = ("kv_cache_usage_perc", "gpu_cache_usage_perc")
SAMPLE_EVERY_S = 1.0
GpuMemory = Callable[[], list[tuple[int, int]]]  # each card's used and total bytes


def parse(text: str) -> dict[str, float]:
    """Counters are summed over their labels. Of a share, the highest engine's is kept."""
    values: dict[str, float] = Counter()  # type: ignore[assignment]
    for name, number in SAMPLE.findall(text):
        with contextlib.suppress(ValueError):
            values[name] = (
                max(values[name], float(number)) if name in GAUGES else values[name] + float(number)
            )
    return dict(values)


def read(endpoint: Endpoint) -> dict[str, float]:
    if "metrics" not in endpoint.lacks:
        with contextlib.suppress(httpx2.HTTPError):
            response = endpoint.http.get(f"{endpoint.url}/metrics", timeout=10)
            if response.status_code == 200:
                return parse(response.text)
            endpoint.lacks.add("metrics")
    return {}


def changes(before: dict[str, float], after: dict[str, float]) -> Json:
    """None stands for what the server does not report."""
    grown = {name: value - before.get(name, 0) for name, value in after.items()} if before else {}

    def ratio(part: str, whole: str) -> float | None:
        return grown[part] / grown[whole] if grown.get(whole, 0) > 0 and part in grown else None

    return {
        "draft_acceptance": ratio(
            "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"
        ),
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
    used, total = min(
        [*cards, *gpu_memory()], key=lambda card: card[1] - card[0], default=(None, None)
    )
    seen |= changes(before, read(endpoint) if before else {})
    seen |= {
        "peak_kv_use": max(shares, default=None),
        "gpu_used_bytes": used,
        "gpu_total_bytes": total,
    }
