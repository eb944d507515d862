"""What `compare` gets from the levels of a run: each reply's verdict, and each request's times."""

from collections.abc import Iterator
from operator import itemgetter
from statistics import geometric_mean
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client import latency
from dsv4lab.experiments import Duration, Verdict, prefill, stats
from dsv4lab.experiments.load import judging

SHAPE = {"prompt_words", "output_tokens", "temperature", "top_p", "ignore_eos", "style"}


def levels_of(records: list[Any]) -> list[Json]:
    """The levels that were measured here. Those of a published study have no requests."""
    return [r for r in records if r["kind"] in ("load", "rate") and "batch" in r]


def _label(level: Json) -> str:
    if level["kind"] == "rate":
        return "{request_rate:g} requests a second ({arrivals})".format_map(level)
    return f"{level['max_concurrency']} streams"


def verdicts(records: list[Any]) -> Iterator[Verdict]:
    for level in levels_of(records):
        part = f"load, sound replies at {_label(level)}"
        cell = (part, str(level.get("settings")), *map(level.get, sorted(SHAPE)))
        bad = level.get("sure") or 0
        doubtful = judging.num_flawed([level]) - bad
        sound = judging.in_form([level]).count(True)
        for passed in [True] * sound + [False] * bad + [None] * (doubtful + level["failed"]):
            yield Verdict("load, sound replies", part, cell, passed)


def _name(level: Json) -> str:
    name = "{}, {} words in, {} out".format(
        _label(level), level["prompt_words"], level["output_tokens"]
    )
    varied = [f"{key}={value}" for key, value in (level.get("settings") or {}).items()]
    return ", ".join([name, *varied])


def _of_level(level: Json, requests: list[Json]) -> Iterator[Duration]:
    """The times of a level's completed requests, in the order in which they were sent.

    Throughput is one figure for the level. Its noise is that of each request's seconds a token, so
    those are scaled to have the level's own seconds a token as their mean.
    """
    name = _name(level)
    paces_s = [r["last_token_s"] / latency.num_tokens(r) for r in requests]
    scale = 1 / (level["output_throughput"] * geometric_mean(paces_s))
    for place, request in enumerate(requests):
        where = level.get("start"), level["batch"], place
        yield Duration(f"{name}: output tok/s", scale * paces_s[place], *where, per_second=True)
        if request["completion_tokens"] and (tpot_s := latency.tpot_s(request)) > 0:
            yield Duration(f"{name}: TPOT s", tpot_s, *where)
        yield Duration(f"{name}: TTFT s", request["ttft_s"], *where)


def durations(records: list[Any]) -> Iterator[Duration]:
    timed = [r for r in records if r["kind"] == "stream" and r["outcome"] == "pass" and r["ttft_s"]]
    batches = stats.grouped(sorted(timed, key=itemgetter("sent_s")), "batch")
    for level in levels_of(records):
        if requests := batches.get((level["batch"],)):
            yield from _of_level(level, requests)
    for r in records:
        if r["kind"] == "load" and "batch" not in r:
            name = f"{_label(r)}, as published: output tok/s"
            yield Duration(name, 1 / r["output_throughput"], per_second=True)
    yield from prefill.durations(records)
