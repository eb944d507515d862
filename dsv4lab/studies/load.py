"""A server under load: the concurrency sweep, and what its levels show."""

from __future__ import annotations

from collections import defaultdict

from dsv4lab.conclusion import Conclusion, Sentence, bytes_label, say
from dsv4lab.files import Json
from dsv4lab.probes import throughput
from dsv4lab.probes.target import Target
from dsv4lab.profile.schema import Load

BUSY_CPU_SHARE = 0.85
LAG_MS = 10
THIN_HEADROOM_BYTES = 1e9
LATENCIES = (
    "median_ttft_ms",
    "p99_ttft_ms",
    "median_tpot_ms",
    "p99_tpot_ms",
    "median_itl_ms",
    "p99_itl_ms",
)
SERVER = ("draft_acceptance", "prefix_hit_rate", "peak_kv_use", "preemptions", "gpu_used_bytes")


def sweep(target: Target, settings: Load) -> list[Json]:
    """Repeats go round all the levels in turn, so that a drift does not favour one."""
    levels = []
    for repeat in range(settings.repeats):
        for streams in settings.streams:
            tokens = settings.output_tokens_at.get(streams, settings.output_tokens)
            shaped = settings.model_copy(update={"output_tokens": tokens})
            levels.append(
                throughput.level(target, shaped, streams, streams * settings.rounds, repeat)
            )
            print(line(levels[-1]))
    return levels


def line(level: Json) -> Sentence:
    if not level["output_throughput"]:
        return say("Streams {streams}: every request failed.", streams=level["max_concurrency"])
    return say(
        "Streams {streams}: {total:.1f} tok/s in all; "
        "medians of {each:.1f} tok/s a stream and {ttft:.2f} s TTFT.",
        streams=level["max_concurrency"],
        total=level["output_throughput"],
        each=level["median_decode_tok_s"] or 0.0,
        ttft=level["median_ttft_ms"] / 1000,
    )


def by_streams(levels: list[Json]) -> dict[int, list[Json]]:
    groups = defaultdict(list)
    for level in levels:
        if level.get("output_throughput"):
            groups[level["max_concurrency"]].append(level)
    return dict(sorted(groups.items()))


def table(levels: list[Json]) -> list[Json]:
    names = (
        "completed",
        "failed",
        "peak_streams",
        "peak_decoding",
        "output_throughput",
        "median_decode_tok_s",
    )
    return _columns(levels, (*names, *LATENCIES))


def server_table(levels: list[Json]) -> list[Json]:
    return _columns(levels, SERVER)


def _columns(levels: list[Json], names: tuple[str, ...]) -> list[Json]:
    known = [name for name in names if any(level.get(name) is not None for level in levels)]
    return [
        {"streams": level["max_concurrency"], **{n: level.get(n) for n in known}}
        for level in levels
        if known
    ]


def warnings(level: Json) -> list[Sentence]:
    wanted = min(level["max_concurrency"], level["num_prompts"])
    headroom = (level["gpu_total_bytes"] or 1e18) - (level["gpu_used_bytes"] or 0)
    short = level["total_output_tokens"] < 0.9 * level["completed"] * level["output_tokens"]
    checks: list[tuple[object, Sentence]] = [
        (
            level["client_cpu_share"] > BUSY_CPU_SHARE or level["client_lag_ms"] > LAG_MS,
            say(
                "The client may be the bottleneck: it used {share:.0%} of a core and ran "
                "{lag:.0f} ms late.",
                share=level["client_cpu_share"],
                lag=level["client_lag_ms"],
            ),
        ),
        (
            level["failed"],
            say(
                "Failed requests: {count}. The first: {error}",
                count=level["failed"],
                error="".join(level["errors"][:1])[:300],
            ),
        ),
        (
            0 < level["peak_streams"] < wanted,
            say("Only {count} were ever open at once.", count=level["peak_streams"]),
        ),
        (
            0 < 2 * level["peak_decoding"] <= wanted,
            say(
                "At most {count} decoded at once; the rest were waiting.",
                count=level["peak_decoding"],
            ),
        ),
        (
            level["without_usage"],
            say("The server gave no usage, so chunks were counted as tokens."),
        ),
        (level["cached_requests"], say("Some prompts hit the prefix cache, which flatters TTFT.")),
        (short, say("Answers ended before the asked length.")),
        (level["preemptions"], say("Requests were preempted for lack of KV cache.")),
        (
            headroom < THIN_HEADROOM_BYTES,
            say(
                "GPU headroom fell to {size}. A first long request may fail.",
                size=bytes_label(headroom),
            ),
        ),
    ]
    return [
        say("Streams {streams}: {line}", streams=level["max_concurrency"], line=said)
        for found, said in checks
        if found
    ]


def headlines(levels: list[Json]) -> list[Sentence]:
    """The lowest and the highest level, each by its median repeat, and the best total."""
    typical = [
        sorted(group, key=lambda level: level["output_throughput"])[len(group) // 2]
        for group in by_streams(levels).values()
    ]
    lines = list(dict.fromkeys(map(line, typical[:1] + typical[-1:] or levels[:1])))
    if len(typical) > 1:
        best = max(typical, key=lambda level: level["output_throughput"])
        text = "The highest throughput observed is {total:.1f} tok/s, with streams = {streams}."
        lines.append(say(text, total=best["output_throughput"], streams=best["max_concurrency"]))
    return lines


def conclude(levels: list[Json]) -> Conclusion:
    said = dict.fromkeys(warning for level in levels for warning in warnings(level))
    return Conclusion(headlines(levels), list(said), not any(level["failed"] for level in levels))
