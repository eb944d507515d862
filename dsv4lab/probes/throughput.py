"""One level of load, summed up by vLLM's definitions and under `vllm bench serve`'s keys."""

from __future__ import annotations

import itertools
import math
import statistics
import uuid
from collections.abc import Iterable, Sequence

from dsv4lab.files import Json
from dsv4lab.probes import metrics, prefill
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.probes.traffic import Traffic
from dsv4lab.profile.schema import Load

SHAPE = {"prompt_words", "output_tokens", "temperature", "top_p", "ignore_eos", "style"}


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Interpolated, as numpy's is."""
    at, part = divmod((len(ordered) - 1) * percent / 100, 1)
    return ordered[int(at)] * (1 - part) + ordered[min(int(at) + 1, len(ordered) - 1)] * part


def _spread(name: str, values: Iterable[float]) -> Json:
    ordered = sorted(values)
    labels = {"median": 50, "p10": 10, "p90": 90, "p99": 99}
    if not ordered:
        return {f"{label}_{name}": None for label in ("mean", "std", *labels)}
    mean = statistics.fmean(ordered)
    deviation = math.dist(ordered, [mean] * len(ordered)) / math.sqrt(len(ordered))
    figures = {"mean": mean, "std": deviation} | {
        k: percentile(ordered, p) for k, p in labels.items()
    }
    return {f"{label}_{name}": value for label, value in figures.items()}


def peak(spans: Iterable[tuple[float, float]]) -> int:
    steps = sorted(
        step for start, end in spans for step in ((start, 1), (max(end, start + 1e-9), -1))
    )
    return max(itertools.accumulate(change for _, change in steps), default=0)


def summarise(requests: Sequence[Json]) -> Json:
    """Only completed requests add tokens and latencies. All of them add to the duration."""
    done = [r for r in requests if r["outcome"] == "pass"]
    duration = max(r["sent_s"] + r["seconds"] for r in requests) - min(
        r["sent_s"] for r in requests
    )
    # A chunk may hold several tokens, so chunks are counted only where the server gives no usage.
    lengths = [r["completion_tokens"] or len(r["gaps_ms"]) + 1 for r in done]
    tpots = [
        (r["last_token_s"] - r["ttft_s"]) / (n - 1)
        for r, n in zip(done, lengths, strict=True)
        if n > 1
    ]
    inputs = sum(r["prompt_tokens"] or 0 for r in done)
    per_s = 1 / duration if duration > 0 else 0.0
    return {
        "duration": duration,
        "completed": len(done),
        "failed": len(requests) - len(done),
        "total_input_tokens": inputs,
        "total_output_tokens": sum(lengths),
        "request_throughput": len(done) * per_s,
        "output_throughput": sum(lengths) * per_s,
        "total_token_throughput": (inputs + sum(lengths)) * per_s,
        **_spread("ttft_ms", (1000 * r["ttft_s"] for r in done)),
        **_spread("tpot_ms", (1000 * tpot for tpot in tpots)),
        **_spread("itl_ms", (gap for r in done for gap in r["gaps_ms"])),
        **_spread("e2el_ms", (1000 * r["last_token_s"] for r in done)),
        **_spread("decode_tok_s", (1 / tpot for tpot in tpots if tpot > 0)),
        "peak_streams": peak(
            (r["sent_s"], r["sent_s"] + r["seconds"]) for r in requests if r["http_status"] == 200
        ),
        "peak_decoding": peak(
            (r["sent_s"] + r["ttft_s"], r["sent_s"] + r["last_token_s"]) for r in done
        ),
        "without_usage": sum(r["completion_tokens"] is None for r in done),
        "cached_requests": sum(bool(prefill.hit_cache(r)) for r in done),
        "errors": list(dict.fromkeys(r["error"] for r in requests if r["error"]))[:5],
    }


def level(target: Target, settings: Load, streams: int, requests: int, repeat: int = 0) -> Json:
    """Each request is stored as it ends. A level that was cut short is run again, as a whole."""

    def run(endpoint: Endpoint) -> Json:
        batch = uuid.uuid4().hex[:12]
        head = {"kind": "stream", "batch": batch, "start": endpoint.start, **target.labels}
        finished: list[Json] = []

        def keep(records: list[Json]) -> None:
            if records:
                target.records.add(*(head | record for record in records))
                finished.extend(records)

        traffic = Traffic(endpoint, settings, streams, requests, keep)
        with metrics.watching(endpoint, target.gpu_memory) as seen:
            traffic.run()
        summary = summarise(finished)
        # If the last request to end failed, the server may be gone.
        last = max(finished, key=lambda r: r["sent_s"] + r["seconds"])
        state = {key: last[key] for key in ("outcome", "error", "http_status")}
        lag_ms = 1000 * percentile(sorted(traffic.lags_s) or [0], 90)
        client = {"client_cpu_share": traffic.cpu_share, "client_lag_ms": lag_ms}
        return {
            "batch": batch,
            "seconds": summary["duration"],
            **state,
            **summary,
            **seen,
            **client,
        }

    question = {"max_concurrency": streams, "num_prompts": requests, "repeat": repeat}
    return target.measure("load", question | settings.model_dump(include=SHAPE), run)
