"""Measuring a level. Each request is stored as it ends, and the level's own record comes last."""

import uuid
from collections.abc import Callable, Iterable
from operator import itemgetter
from statistics import median

from dsv4lab.base.files import Json
from dsv4lab.client import latency, metrics, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.latency import TimedRequest
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import Sentence
from dsv4lab.experiments.load import concluding, judging
from dsv4lab.experiments.load.records import SHAPE, FormCounts, Level, Punctuality, Stream
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.lab import Hook, Lab
from dsv4lab.server import launcher
from dsv4lab.verdicts import NOT_JUDGED, decide

WARM_UP_TOKENS = 16
MINIATURES = ("mini-sound", "mini-weak")


def measure_planned(lab: Lab) -> list[Level]:
    """Measure the profile's levels. Repeats take turns, so that a drift favours no level."""
    settings = LoadSettings.of(lab.profile)
    levels = []
    for repeat in range(settings.repeats):
        for streams in settings.streams:
            levels.append(level(lab, streams, repeat))
    return levels


def level(lab: Lab, streams: int, repeat: int = 0, requests: int | None = None) -> Level:
    """Measure one level of so many streams. An interrupted level starts over."""
    question = _question(lab, streams, repeat, requests)
    return measure_level(lab, "load", question, line=concluding.describe)


def warm_up(lab: Lab, streams: int) -> None:
    """Send one short batch to this start of the server. The first of a size compiles kernels."""
    question = _question(lab, streams, repeat=0, requests=streams)
    question["output_tokens"] = WARM_UP_TOKENS
    question["warms"] = lab.endpoint.start
    if not lab.stored("warm_load", question):
        measure_level(lab, "warm_load", question)


def _question(lab: Lab, streams: int, repeat: int, requests: int | None = None) -> Json:
    """All that decides a level, the server aside. It is hashed into the record's id."""
    settings = LoadSettings.of(lab.profile)
    return {
        "max_concurrency": streams,
        "num_prompts": requests or streams * settings.rounds,
        "repeat": repeat,
        **settings.model_dump(include=SHAPE),
        "output_tokens": settings.output_tokens_at.get(streams, settings.output_tokens),
    }


def question_today(lab: Lab, stored: Level) -> Json:
    """How a stored level's streams and repeat would be asked with today's settings."""
    return _question(lab, stored["max_concurrency"], stored["repeat"])


def measure_level(
    lab: Lab,
    kind: str,
    question: Json,
    *,
    line: Callable[[Level], Sentence] | None = None,
    plan_s: list[float] | None = None,
    prepare: Hook = None,
) -> Level:
    """The record of a level, stored or new. With `plan_s`, its requests arrive at those times."""

    def request(endpoint: Endpoint) -> Json:
        return _send(lab, endpoint, question, plan_s)

    def measure() -> Level:
        record: Level = lab.measure(
            kind, question, request, line=line, prepare=prepare, valid=judging.may_be_reused
        )
        return record

    record = measure()
    if record.get("adapted"):  # the dialect is known now, so a second try is clean
        record = measure()
    return up_to_date(lab, record)


def _send(lab: Lab, endpoint: Endpoint, question: Json, plan_s: list[float] | None) -> Json:
    """Send a level's requests, store each, and return the measured keys of its `Level`."""
    settings = LoadSettings.of(lab.profile)
    settings = settings.model_copy(update={"output_tokens": question["output_tokens"]})
    batch = uuid.uuid4().hex[:12]
    head = {"kind": "stream", "batch": batch, "start": endpoint.start, **lab.labels}
    requests: list[TimedRequest] = []

    def keep(finished: list[TimedRequest]) -> None:
        if finished:
            lab.backend.store(*({**head, **request} for request in finished))
            requests.extend(finished)

    streams = question.get("max_concurrency", 1)
    sender = traffic.Traffic(endpoint, settings, streams, question["num_prompts"], keep, plan_s)
    dialect_before = _dialect(endpoint)
    with metrics.watching(endpoint, lab.backend.gpu_memory) as server_figures:
        sender.run()

    summary = latency.summarise(requests)
    flawed = sender.flawed_replies(lab.strength)
    last = max(requests, key=latency.ended_s)  # if this one failed, the server may be gone
    return {
        "batch": batch,
        "seconds": summary["duration"],
        "outcome": last["outcome"],
        "error": last["error"],
        "http_status": last["http_status"],
        **summary,
        **server_figures,
        "client_cpu_share": sender.cpu_share,
        "client_lag_ms": 1000 * latency.percentile(sender.lags_s or [0], 90),
        **_form_counts(lab, flawed, summary["completed"], settings.temperature),
        **_punctuality(requests),
        **latency.goodput(requests, settings.goodput),
        "adapted": _dialect(endpoint) != dialect_before,
    }


def _dialect(endpoint: Endpoint) -> tuple[bool, int]:
    """What the client has learnt of the server. Each lesson costs a request that is sent twice."""
    return endpoint.dialect.has_switch, len(endpoint.dialect.refused)


def _punctuality(requests: list[TimedRequest]) -> Punctuality:
    planned = [request for request in requests if "late_s" in request]
    if not planned:
        return {}
    planned.sort(key=itemgetter("sent_s"))
    ttfts_ms = [1000 * request["ttft_s"] for request in latency.completed(planned)]
    third = len(ttfts_ms) // 3
    trend_ms = [median(ttfts_ms[:third]), median(ttfts_ms[-third:])] if third > 2 else None
    lates_ms = [1000 * request["late_s"] for request in planned]
    return {"p99_late_ms": latency.percentile(lates_ms, 99), "ttft_trend_ms": trend_ms}


def _form_counts(
    lab: Lab, flawed: Iterable[traffic.FlawedReply], completed: int, temperature: float
) -> FormCounts:
    if not _writes_prose(lab):
        return {"no_prose": True}
    return judging.count_flaws(list(flawed), completed, lab.strength, sampled=temperature > 0)


def _writes_prose(lab: Lab) -> bool:
    """False only where the server is known to hold the miniature or the canary."""
    if launcher.of(lab.profile).starts_server:
        return not lab.profile.model.is_ours
    served_by = lab.run.read().get("served_by", {})
    is_ours = lab.profile.model.is_ours or served_by.get("model") in MINIATURES
    return not (served_by.get("stand_in") and is_ours)


# Stored levels


def with_earlier(
    lab: Lab, planned: list[Level], kind: str, question_of: Callable[[Lab, Level], Json]
) -> list[Level]:
    """The planned levels, and the earlier ones that have a verdict. The others were given up."""

    def has_a_verdict(stored: Level) -> bool:
        return decide(judging.checks(up_to_date(lab, stored))) != NOT_JUDGED

    by_id = {each["id"]: each for each in planned}
    for stored in lab.answers(kind, lambda stored: question_of(lab, stored), valid=has_a_verdict):
        by_id.setdefault(stored["id"], up_to_date(lab, stored))
    return list(by_id.values())


def up_to_date(lab: Lab, stored: Level) -> Level:
    """A stored level with its goodput for today's targets. New targets need no new request."""
    if "lost" not in stored:
        stored = _with_newer_keys(lab, stored)
    targets_ms = LoadSettings.of(lab.profile).goodput
    if stored.get("targets_ms", {}) == targets_ms:
        return stored
    return {**stored, **latency.goodput(_requests_of(lab, stored), targets_ms)}


def _with_newer_keys(lab: Lab, stored: Level) -> Level:
    """A level of an earlier release, with the counts that it lacks taken from its requests."""
    requests = _requests_of(lab, stored)
    stored = {**stored, **latency.failures(requests)}
    if "bad" in stored:
        return stored
    # Only the start of each reply was stored, and no prompt.
    exchanges = [
        ("", Reply(text=request["answer"].removesuffix("…"), finish_reason="length"))
        for request in latency.completed(requests)
    ]
    flawed = traffic.flawed_replies(exchanges, lab.strength, stored["style"], stored["ignore_eos"])
    return {**stored, **_form_counts(lab, flawed, stored["completed"], stored["temperature"])}


def _requests_of(lab: Lab, stored: Level) -> list[Stream]:
    return [each for each in lab.run.records.of("stream") if each["batch"] == stored["batch"]]
