"""The figures of a level of load, by vLLM's definitions and under `vllm bench serve`'s keys."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client.reply import PASSING, hit_cache, server_fault

BUSY = (429, 503)
BUFFERED_TPOT_MS = 0.1  # no model decodes so fast


def spread(name: str, values: Iterable[float]) -> Json:
    import numpy as np

    keys = [f"{label}_{name}" for label in ("mean", "std", "median", "p10", "p90", "p99")]
    if not (sample := list(values)):
        return dict.fromkeys(keys)
    figures = (np.mean(sample), np.std(sample), *np.percentile(sample, (50, 10, 90, 99)))
    return dict(zip(keys, map(float, figures), strict=True))


def peak(spans: Iterable[tuple[float, float]]) -> int:
    """The most spans that overlap at one moment."""
    steps = [step for start, end in spans for step in ((start, 1), (max(end, start + 1e-9), -1))]
    return max(itertools.accumulate(change for _, change in sorted(steps)), default=0)


def _duration_s(requests: Sequence[Json]) -> float:
    ended = max(r["sent_s"] + r["seconds"] for r in requests)
    return float(ended - min(r["sent_s"] for r in requests))


def num_tokens(request: Json) -> int:
    """A chunk may hold several tokens, so chunks are counted only where there is no usage."""
    return int(request["completion_tokens"] or len(request["gaps_ms"]) + 1)


def tpot_s(request: Json) -> float:
    decoding_s, tokens = request["last_token_s"] - request["ttft_s"], num_tokens(request)
    return float(decoding_s / (tokens - 1)) if tokens > 1 else 0.0


def _tpot_at_most_s(request: Json) -> float:
    """A reply that arrived whole, as behind a buffering proxy, may have decoded all along."""
    tokens = num_tokens(request)
    if tokens > 1 and 1000 * tpot_s(request) < BUFFERED_TPOT_MS:
        return float(request["last_token_s"] / (tokens - 1))
    return tpot_s(request)


def goodput(requests: Sequence[Any], targets_ms: dict[str, float]) -> Json:
    """The completed requests that met every target: a second, and as a share of all."""
    if not (targets_ms and requests):
        return {"request_goodput": None, "good_share": None, "targets_ms": {}}

    def is_good(r: Json) -> bool:
        seconds = {"ttft": r["ttft_s"], "tpot": _tpot_at_most_s(r), "e2el": r["last_token_s"]}
        return all(seconds[name] <= ms / 1000 for name, ms in targets_ms.items())

    good = sum(is_good(r) for r in requests if r["outcome"] == "pass")
    figures = {"request_goodput": good / (_duration_s(requests) or 1)}
    return figures | {"good_share": good / len(requests), "targets_ms": targets_ms}


def failures(requests: Sequence[Any]) -> Json:
    """How many requests the server lost, turned away for now, or was too busy for."""
    failed = [r for r in requests if r["outcome"] != "pass"]
    return {
        "lost": sum(map(server_fault, failed)),
        "turned_away": sum(r["http_status"] in PASSING for r in failed),
        "overloaded": sum(r["outcome"] == "timeout" or r["http_status"] in BUSY for r in failed),
    }


def summarise(requests: Sequence[Any]) -> Json:
    """A level's figures. Only completed requests add tokens and latencies; all add time."""
    done = [r for r in requests if r["outcome"] == "pass"]
    spans = [(r["sent_s"], r["sent_s"] + r["seconds"]) for r in requests]
    accepted = [span for span, r in zip(spans, requests, strict=True) if r["http_status"] == 200]
    duration = _duration_s(requests)
    decoding = [(r["sent_s"] + r["ttft_s"], r["sent_s"] + r["last_token_s"]) for r in done]
    lengths = list(map(num_tokens, done))
    tpots = [tpot_s(r) for r in done if num_tokens(r) > 1]
    inputs = sum(r["prompt_tokens"] or 0 for r in done)
    per_s = 1 / duration if duration > 0 else 0.0
    return {
        "duration": duration,
        "completed": len(done),
        "failed": len(requests) - len(done),
        **failures(requests),
        "total_input_tokens": inputs,
        "total_output_tokens": sum(lengths),
        "request_throughput": len(done) * per_s,
        "output_throughput": sum(lengths) * per_s,
        "total_token_throughput": (inputs + sum(lengths)) * per_s,
        **spread("ttft_ms", (1000 * r["ttft_s"] for r in done)),
        **spread("tpot_ms", (1000 * tpot for tpot in tpots)),
        **spread("itl_ms", (gap for r in done for gap in r["gaps_ms"])),
        **spread("e2el_ms", (1000 * r["last_token_s"] for r in done)),
        **spread("decode_tok_s", (1 / tpot for tpot in tpots if tpot > 0)),
        "peak_streams": peak(accepted),
        "peak_decoding": peak(decoding),
        "without_usage": sum(not r["completion_tokens"] for r in done),
        "asked_again": sum("waited_s" in r for r in requests),
        "cached_requests": sum(bool(hit_cache(r)) for r in done),
        "errors": list(dict.fromkeys(r["error"] for r in requests if r["error"]))[:5],
    }
