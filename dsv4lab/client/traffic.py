"""A steady load of many requests, each of them timed.

    traffic = Traffic(endpoint, workload, streams=8, requests=16, keep=records.extend)
    traffic.run()

Each of these 8 streams sends its next request when its last one ends. With `plan_s`, the requests
arrive at the planned times instead, whatever the server does.
"""

import asyncio
import contextlib
import itertools
import re
import resource
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from random import Random
from typing import cast

import aiohttp
from typing_extensions import TypedDict

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import form, stream
from dsv4lab.client.endpoint import PATHS, Endpoint
from dsv4lab.client.filler import PHRASES, WORDS
from dsv4lab.client.latency import TimedRequest
from dsv4lab.client.reply import Reply
from dsv4lab.errors import BadInput
from dsv4lab.profile.schema import Workload

# Requests sent in one instant would queue in the server's accept loop, and that wait is no part
# of the engine's time to a first token.
STAGGER_S = 0.0008
SENT_TOGETHER = 8  # so few streams make no such queue
TICK_S = 0.004
LEAD_S = 0.05  # a planned request is made and connected this long before its time
WORDS_MADE_AHEAD = 4_000_000  # of planned prompts, before the clock starts
KEPT_ANSWER_CHARS = 200
KEPT_PROMPT_CHARS = 4000  # enough to notice an echo
FEWEST_WORDS = 3  # of a reply that a model may have meant as whole
OPENING = "\n\nIt was"  # without it, a completion may end at once
SENTENCE_END = re.compile(r"[.!?。！？]")


class FlawedReply(TypedDict):
    flaw: str  # its kind
    text: str  # the part that shows it
    late: bool  # ignore_eos was on, and the model may have wanted to end before the flaw


def prompts(words: int) -> Iterator[str]:
    """Make prompts without end. They are natural text, as speculation needs, and never cached."""
    rng = Random(secrets.randbits(64))
    while True:
        sentences = []
        count = 0
        while count < words:
            sentences.append("".join(map(rng.choice, PHRASES["en"])))
            count += sentences[-1].count(" ")
        notes = " ".join("".join(sentences).split(" ")[: words + 1])
        yield f"{rng.randrange(10**9)}.{notes}\n\n{rng.choice(WORDS['load_asks'])}"


def arrivals_s(rate: float, count: int, kind: str, seed: object) -> list[float]:
    """When each request arrives, from 0. A Poisson process is held to the mean rate, as in vLLM."""
    if kind == "constant":
        return [index / rate for index in range(count)]
    rng = Random(str(seed))
    times = list(itertools.accumulate((rng.expovariate(1) for _ in range(count - 1)), initial=0.0))
    return [each / (times[-1] or 1) * (count - 1) / rate for each in times]


def _as_record(reply: stream.Streamed, began: float) -> TimedRequest:
    times = reply.token_times
    ttft_s = reply.ttft_s
    if not reply.failure and not (reply.completion_tokens or reply.text or reply.reasoning):
        reply = replace(reply, failure="error", error="the reply held no token")
    answer = reply.text[:KEPT_ANSWER_CHARS]
    record = {
        "sent_s": round(reply.sent - began, 6),
        "ttft_s": ttft_s,
        "last_token_s": times[-1] if times else None,
        # Rounded to 0.01 ms, in a way that is quicker than `round`.
        "gaps_ms": [int(1e5 * (b - a) + 0.5) / 100 for a, b in itertools.pairwise(times)],
        **reply.record(),
        "answer": answer if answer == reply.text else f"{answer}…",
        "reasoning": "",
    }
    return cast(TimedRequest, record)


@dataclass
class Traffic:
    """One level of load. `keep` gets finished requests, a few at a time, and may block."""

    endpoint: Endpoint
    settings: Workload
    streams: int
    requests: int | None  # None goes on until `stop` is set
    keep: Callable[[list[TimedRequest]], object] = lambda records: None
    plan_s: list[float] | None = None  # when each request arrives. `streams` then has no say
    stop: threading.Event = field(default_factory=threading.Event)
    started: threading.Event = field(default_factory=threading.Event)
    lags_s: list[float] = field(default_factory=list)
    cpu_share: float = 0.0
    _captured: deque[tuple[str, stream.Capture, float]] = field(default_factory=deque)
    _exchanges: list[tuple[str, Reply]] = field(default_factory=list)  # prompts and replies
    _parsed: list[TimedRequest] = field(default_factory=list)
    _one_ended: asyncio.Event = field(default_factory=asyncio.Event)
    _began: float = 0.0

    def run(self) -> None:
        _allow_files(self.streams + 256, len(self.plan_s or ()))
        self._began = time.perf_counter()
        cpu_before_s = time.process_time()
        try:
            with _punctual() if self.plan_s else contextlib.nullcontext():
                stream.run(self._run)
            cpu_s = time.process_time() - cpu_before_s
            self.cpu_share = cpu_s / (time.perf_counter() - self._began)
        finally:
            self._parse(float("inf"))
            self.keep(self._parsed)

    async def _run(self) -> None:
        texts = itertools.islice(prompts(self.settings.prompt_words), self.requests)
        firsts = list(itertools.islice(texts, self.streams))
        async with stream.session(self.endpoint) as client:
            await asyncio.gather(*(self._connect(client) for _ in firsts))
            queues = [itertools.chain([first], texts) for first in firsts]
            work = self._arrive if self.plan_s else self._work
            workers = asyncio.gather(*(work(client, *each) for each in enumerate(queues)))
            try:
                await self._parse_and_store(workers)
            finally:
                workers.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await workers  # raises what a worker raised

    async def _connect(self, client: aiohttp.ClientSession) -> None:
        with contextlib.suppress(aiohttp.ClientError, OSError):  # the request itself will say
            async with client.get(f"{self.endpoint.url}/v1/models") as response:
                await response.content.read(1 << 20)

    async def _work(self, client: aiohttp.ClientSession, index: int, texts: Iterator[str]) -> None:
        if self.streams > SENT_TOGETHER:
            # Once a reply has ended, more waiting would keep the streams from overlapping.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._one_ended.wait(), index * STAGGER_S)
        for text in texts:
            await self._send(client, text)
            self._one_ended.set()

    async def _arrive(self, client: aiohttp.ClientSession, _: int, texts: Iterator[str]) -> None:
        ahead = list(itertools.islice(texts, WORDS_MADE_AHEAD // self.settings.prompt_words))
        texts = itertools.chain(ahead, texts)
        self._began = time.perf_counter() + LEAD_S
        async with asyncio.TaskGroup() as requests:
            for text, offset_s in zip(texts, self.plan_s or (), strict=True):
                await stream.until(self._began + offset_s - LEAD_S)
                requests.create_task(self._send(client, text, self._began + offset_s))

    async def _send(self, client: aiohttp.ClientSession, text: str, planned: float = 0) -> None:
        url = self.endpoint.url + PATHS[self.settings.style]
        self.started.set()
        captured = await stream.capture(client, url, self._payload(text), planned)
        self._captured.append((text[:KEPT_PROMPT_CHARS], captured, planned))

    @property
    def _ignores_eos(self) -> bool:
        return self.settings.ignore_eos and "ignore_eos" not in self.endpoint.dialect.refused

    def _payload(self, text: str) -> bytes:
        load = self.settings
        options: Json = {"max_tokens": load.output_tokens, "temperature": load.temperature}
        if self._ignores_eos:
            options["optional"] = {"ignore_eos": True}
        if load.style == "completion":
            text += OPENING
        return stream.encode(self.endpoint, text, load.style, top_p=load.top_p, **options)

    async def _parse_and_store(self, workers: asyncio.Future[list[None]]) -> None:
        """Parse and store the replies in short turns that delay no time stamp. Measure the lag."""
        stored = time.perf_counter()
        while not workers.done() and not self.stop.is_set():
            pause_s = TICK_S if self._captured else 5 * TICK_S
            asked = time.perf_counter()
            await asyncio.sleep(pause_s)
            now = time.perf_counter()
            self.lags_s.append(now - asked - pause_s)
            if self.plan_s and self.lags_s[-1] > TICK_S / 2 and now - stored < 1:
                continue  # the next arrival comes first
            self._parse(now + TICK_S / 8)
            if self._parsed and now - stored > 0.25:
                batch = self._parsed[:32]
                self._parsed = self._parsed[32:]
                if not self._parsed:
                    stored = now
                await asyncio.to_thread(self.keep, batch)

    def _parse(self, deadline: float) -> None:
        while self._captured and time.perf_counter() < deadline:
            prompt, captured, planned = self._captured.popleft()
            captured.sent -= captured.waited_s  # its user waited too
            late_s = max(captured.sent - planned, 0)
            if planned:  # and was there at the planned time, however late we were
                captured.sent = min(planned, captured.ended)
            reply = stream.parse(captured)
            captured.times = []  # free them now, since the garbage collector may be off
            captured.pieces = []

            record = _as_record(reply, self._began)
            if captured.waited_s:
                record["waited_s"] = captured.waited_s
            if planned:
                record["late_s"] = round(late_s, 6)
            self._parsed.append(record)
            if self.requests and record["outcome"] == "pass":
                self._exchanges.append((prompt, replace(reply, token_times=[])))

    def flawed_replies(self, model: form.Model) -> Iterator[FlawedReply]:
        """Judge the form of the replies. It takes time, so it is done after the level."""
        return flawed_replies(self._exchanges, model, self.settings.style, self._ignores_eos)


def flawed_replies(
    exchanges: Iterable[tuple[str, Reply]], model: form.Model, style: str, ignore_eos: bool
) -> Iterator[FlawedReply]:
    """Find the replies that have a flaw. Each exchange is a prompt and its reply."""
    if style != "chat":
        model = "weak"  # a completion has no natural end, and may go on with its prompt
    for prompt, reply in exchanges:
        flaw = reply.inspected(prompt, model, copies=model == "weak").flaw
        if not flaw and style == "chat":
            flaw = form.debris(reply.text)
        if flaw:
            text = reply.text if reply.text.strip() else reply.reasoning
            is_late = ignore_eos and _may_have_ended(text, flaw)
            yield FlawedReply(flaw=flaw.kind, text=form.around(text, flaw), late=is_late)


def _may_have_ended(text: str, flaw: form.Flaw) -> bool:
    """Whether an end token may have come before the flaw: after a sentence, or after a title."""
    before = text[: flaw.at]
    if SENTENCE_END.search(before) and any(map(str.isalpha, before)):
        return True
    loops_on_words = flaw.kind == form.LOOP and any(map(str.isalpha, text[flaw.at :][:40]))
    return loops_on_words and len(before.split()) >= FEWEST_WORDS


def _allow_files(needed: int, more_if_possible: int) -> None:
    """Raise this process's limit of open files. A negative limit means that there is none."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        limit = f"the limit is {hard} (ulimit -n)"
        raise BadInput(f"So many streams need {needed} open files, and {limit}.")
    wanted = needed + more_if_possible if hard < 0 else min(needed + more_if_possible, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def _punctual() -> Iterator[None]:
    """Keep the garbage collector and our other threads from holding up a planned request."""
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(0.0002)
    try:
        with files.without_collection():
            yield
    finally:
        sys.setswitchinterval(interval_s)
