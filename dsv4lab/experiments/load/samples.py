"""What `compare` gets from the levels of a run: each reply's verdict, and each request's times."""

from collections.abc import Iterator
from operator import itemgetter
from statistics import geometric_mean
from typing import Any

from dsv4lab.client import latency
from dsv4lab.client.latency import CompletedRequest
from dsv4lab.experiments import Duration, Verdict, prefill, stats
from dsv4lab.experiments.load import judging
from dsv4lab.experiments.load.records import SHAPE, Level, measured_levels


def verdicts(records: list[Any]) -> Iterator[Verdict]:
    """For each request of each level, whether its reply was sound. None if that is not known."""
    for level in measured_levels(records):
        part = f"load, sound replies at {_label(level)}"
        cell = (part, str(level.get("settings")), *map(level.get, sorted(SHAPE)))
        counts = {
            True: judging.in_form([level]).count(True),
            False: judging.total([level], "sure"),
            None: judging.num_doubtful([level]) + level["failed"],
        }
        for passed, count in counts.items():
            for _ in range(count):
                yield Verdict("load, sound replies", part, cell, passed)


def durations(records: list[Any]) -> Iterator[Duration]:
    """The times of each completed request, of a published study's levels, and of the prefills."""
    requests = latency.completed(record for record in records if record["kind"] == "stream")
    timed = sorted((request for request in requests if request["ttft_s"]), key=itemgetter("sent_s"))
    batches = stats.grouped(timed, "batch")
    for level in measured_levels(records):
        if batch := batches.get((level["batch"],)):
            yield from _durations_of(level, batch)
    for record in records:
        if record["kind"] == "load" and "batch" not in record:
            name = f"{_label(record)}, as published: output tok/s"
            yield Duration(name, 1 / record["output_throughput"], per_second=True)
    yield from prefill.durations(records)


def _durations_of(level: Level, requests: list[CompletedRequest]) -> Iterator[Duration]:
    """The times of a level's completed requests, in the order in which they were sent.

    Throughput is one figure for the level. Its noise is that of each request's seconds a token, so
    those are scaled to have the level's own seconds a token as their mean.
    """
    name = _full_name(level)
    paces_s = [request["last_token_s"] / latency.num_tokens(request) for request in requests]
    scale = 1 / (level["output_throughput"] * geometric_mean(paces_s))
    for place, request in enumerate(requests):
        where = level.get("start"), level["batch"], place
        yield Duration(f"{name}: output tok/s", scale * paces_s[place], *where, per_second=True)
        tpot_s = latency.tpot_s(request)
        if request["completion_tokens"] and tpot_s > 0:
            yield Duration(f"{name}: TPOT s", tpot_s, *where)
        yield Duration(f"{name}: TTFT s", request["ttft_s"], *where)


def _label(level: Level) -> str:
    if level["kind"] == "rate":
        return f"{level['request_rate']:g} requests a second ({level['arrivals']})"
    return f"{level['max_concurrency']} streams"


def _full_name(level: Level) -> str:
    parts = [_label(level), f"{level['prompt_words']} words in", f"{level['output_tokens']} out"]
    parts += [f"{key}={value}" for key, value in (level.get("settings") or {}).items()]
    return ", ".join(parts)
