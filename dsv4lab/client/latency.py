"""The figures of a level of load, by vLLM's definitions and under `vllm bench serve`'s keys.

Take a reply of 9 tokens, whose first token comes after 1 s and whose last comes after 3 s:

    TTFT  the time to the first token                1 s
    TPOT  the time per output token after the first  (3 - 1) / (9 - 1) = 0.25 s
    ITL   the latency between two chunks             one figure for each gap
    E2EL  the latency from end to end                3 s
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

from typing_extensions import TypedDict

from dsv4lab.client.reply import PASSING, hit_cache, server_fault
from dsv4lab.client.transport import BUSY
from dsv4lab.runs.records import Request

BUFFERED_TPOT_MS = 0.1  # no model decodes so fast
MOST_ERRORS = 5  # that a summary quotes


class _Sent(Request, total=False):
    sent_s: float  # after the start of its level. The other times count from this one
    gaps_ms: list[float]  # between its chunks
    waited_s: float  # for a busy server. It is part of the other times
    late_s: float  # after its planned arrival. It is part of the other times


class TimedRequest(_Sent, total=False):
    """One streamed request of a level."""

    ttft_s: float | None
    last_token_s: float | None


class CompletedRequest(_Sent, total=False):
    """A timed request that got its whole reply, and so has both of these times."""

    ttft_s: float
    last_token_s: float


class Failures(TypedDict, total=False):
    """Of a level's failed requests, how many were of each kind. The kinds overlap."""

    lost: int  # by the server's fault
    turned_away: int  # refused for now, such as for a missing secret
    overloaded: int  # a timeout, or a busy server


class Goodput(TypedDict, total=False):
    """The completed requests that met every target. None where there are no targets."""

    request_goodput: float | None  # a second
    good_share: float | None  # of all that were sent
    targets_ms: dict[str, float]


class Summary(Failures, total=False):
    duration: float  # seconds
    completed: int
    failed: int
    total_input_tokens: int
    total_output_tokens: int
    request_throughput: float
    output_throughput: float
    total_token_throughput: float
    # Each of these five has a mean, std, median, p10, p90 and p99, or None with no reply.
    median_ttft_ms: float | None
    median_tpot_ms: float | None
    median_itl_ms: float | None
    median_e2el_ms: float | None
    median_decode_tok_s: float | None
    p99_ttft_ms: float | None
    peak_streams: int  # the most requests that were open at once
    peak_decoding: int  # the most that were between their first and last token at once
    without_usage: int
    asked_again: int  # since the server was busy
    cached_requests: int
    errors: list[str]


def summarise(requests: Sequence[TimedRequest]) -> Summary:
    """A level's figures. Only completed requests add tokens and latencies, but all add time."""
    done = completed(requests)
    duration_s = _duration_s(requests)
    per_second = 1 / duration_s if duration_s > 0 else 0.0
    input_tokens = sum(request["prompt_tokens"] or 0 for request in done)
    output_tokens = sum(map(num_tokens, done))
    tpots_s = [tpot_s(request) for request in done if num_tokens(request) > 1]
    accepted = [request for request in requests if request["http_status"] == 200]
    errors = dict.fromkeys(request["error"] for request in requests if request["error"])
    summary = {
        "duration": duration_s,
        "completed": len(done),
        "failed": len(requests) - len(done),
        **failures(requests),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) * per_second,
        "output_throughput": output_tokens * per_second,
        "total_token_throughput": (input_tokens + output_tokens) * per_second,
        **_spread("ttft_ms", (1000 * request["ttft_s"] for request in done)),
        **_spread("tpot_ms", (1000 * tpot for tpot in tpots_s)),
        **_spread("itl_ms", (gap for request in done for gap in request["gaps_ms"])),
        **_spread("e2el_ms", (1000 * request["last_token_s"] for request in done)),
        **_spread("decode_tok_s", (1 / tpot for tpot in tpots_s if tpot > 0)),
        "peak_streams": _peak((request["sent_s"], ended_s(request)) for request in accepted),
        "peak_decoding": _peak(map(_decoding_span, done)),
        "without_usage": sum(not request["completion_tokens"] for request in done),
        "asked_again": sum("waited_s" in request for request in requests),
        "cached_requests": sum(bool(hit_cache(request)) for request in done),
        "errors": list(errors)[:MOST_ERRORS],
    }
    return cast(Summary, summary)


def failures(requests: Sequence[TimedRequest]) -> Failures:
    failed = [request for request in requests if request["outcome"] != "pass"]
    return Failures(
        lost=sum(map(server_fault, failed)),
        turned_away=sum(request["http_status"] in PASSING for request in failed),
        overloaded=sum(map(_met_overload, failed)),
    )


def goodput(requests: Sequence[TimedRequest], targets_ms: dict[str, float]) -> Goodput:
    """Count the requests that met targets such as {"ttft": 500, "tpot": 50}."""
    if not (targets_ms and requests):
        return Goodput(request_goodput=None, good_share=None, targets_ms={})
    num_good = sum(_meets(request, targets_ms) for request in completed(requests))
    return Goodput(
        request_goodput=num_good / (_duration_s(requests) or 1),
        good_share=num_good / len(requests),
        targets_ms=targets_ms,
    )


def completed(requests: Iterable[TimedRequest]) -> list[CompletedRequest]:
    return [cast(CompletedRequest, each) for each in requests if each["outcome"] == "pass"]


def num_tokens(request: CompletedRequest) -> int:
    """A reply's tokens. A chunk may hold several, so chunks are counted only with no usage."""
    return request["completion_tokens"] or len(request["gaps_ms"]) + 1


def tpot_s(request: CompletedRequest) -> float:
    tokens = num_tokens(request)
    if tokens <= 1:
        return 0.0
    return (request["last_token_s"] - request["ttft_s"]) / (tokens - 1)


def ended_s(request: TimedRequest) -> float:
    return request["sent_s"] + request["seconds"]


def percentile(values: Sequence[float], rank: float) -> float:
    import numpy as np

    return float(np.percentile(values, rank))


def _spread(name: str, values: Iterable[float]) -> dict[str, float | None]:
    import numpy as np

    keys = [f"{label}_{name}" for label in ("mean", "std", "median", "p10", "p90", "p99")]
    sample = list(values)
    if not sample:
        return dict.fromkeys(keys)
    figures = (np.mean(sample), np.std(sample), *np.percentile(sample, (50, 10, 90, 99)))
    return dict(zip(keys, map(float, figures), strict=True))


def _peak(spans: Iterable[tuple[float, float]]) -> int:
    """The most spans that overlap at one moment."""
    steps = []
    for start, end in spans:
        steps.append((start, 1))
        steps.append((max(end, start + 1e-9), -1))
    return max(itertools.accumulate(change for _, change in sorted(steps)), default=0)


def _decoding_span(request: CompletedRequest) -> tuple[float, float]:
    return request["sent_s"] + request["ttft_s"], request["sent_s"] + request["last_token_s"]


def _duration_s(requests: Sequence[TimedRequest]) -> float:
    return float(max(map(ended_s, requests)) - min(request["sent_s"] for request in requests))


def _met_overload(request: TimedRequest) -> bool:
    return request["outcome"] == "timeout" or request["http_status"] in BUSY


def _meets(request: CompletedRequest, targets_ms: dict[str, float]) -> bool:
    seconds = {
        "ttft": request["ttft_s"],
        "tpot": _tpot_at_most_s(request),
        "e2el": request["last_token_s"],
    }
    return all(seconds[name] <= target_ms / 1000 for name, target_ms in targets_ms.items())


def _tpot_at_most_s(request: CompletedRequest) -> float:
    """A reply that arrived whole, as behind a buffering proxy, may have decoded all along."""
    tokens = num_tokens(request)
    if tokens > 1 and 1000 * tpot_s(request) < BUFFERED_TPOT_MS:
        return request["last_token_s"] / (tokens - 1)
    return tpot_s(request)
