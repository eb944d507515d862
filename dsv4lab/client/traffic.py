"""Many streams at once, and what the server's /metrics saw of them.

Each stream sends its next request when its last one ends, or requests arrive by a plan, whatever
the server does.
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

import aiohttp

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import form, stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.prompts import PHRASES, WORDS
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
SAMPLE_EVERY_S = 1.0
KEPT_PROMPT_CHARS = 4000  # enough to notice an echo
FEWEST_WORDS = 3  # of a reply that a model may have meant as whole
OPENING = "\n\nIt was"  # without it, a completion may end at once
SENTENCE_END = re.compile(r"[.!?。！？]")
METRIC = re.compile(r"^vllm:(\w+?)(?:_total)?(?:\{.*\})? +([-+\d.eE]+)(?: \d+)?\r?$", re.MULTILINE)
GAUGES = ("kv_cache_usage_perc", "gpu_cache_usage_perc")
GpuMemory = Callable[[], list[tuple[int, int]]]  # each card's used and total bytes


def prompts(words: int) -> Iterator[str]:
    """Make prompts without end. They are natural text, as speculation needs, and never cached."""
    rng = Random(secrets.randbits(64))
    while True:
        sentences, count = [], 0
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


def as_record(reply: stream.Streamed, began: float) -> Json:
    times, ttft_s = reply.token_times, reply.ttft_s
    if not reply.failure and not (reply.completion_tokens or reply.text or reply.reasoning):
        reply = replace(reply, failure="error", error="the reply held no token")
    return {
        "sent_s": round(reply.sent - began, 6),
        "ttft_s": ttft_s,
        "last_token_s": times[-1] if times else None,
        "gaps_ms": [int(1e5 * (b - a) + 0.5) / 100 for a, b in itertools.pairwise(times)],
        **reply.record(),
        "answer": reply.text[:200] + ("…" if reply.text[200:] else ""),
        "reasoning": "",
    }


@dataclass
class Traffic:
    """One level of load. `keep` gets finished requests, a few at a time, and may block."""

    endpoint: Endpoint
    settings: Workload
    streams: int
    requests: int | None  # None goes on until `stop` is set
    keep: Callable[[list[Json]], object] = lambda records: None
    plan_s: list[float] | None = None  # when each request arrives. `streams` then has no say
    stop: threading.Event = field(default_factory=threading.Event)
    started: threading.Event = field(default_factory=threading.Event)
    lags_s: list[float] = field(default_factory=list)
    cpu_share: float = 0.0
    _captured: deque[tuple[str, stream.Capture, float]] = field(default_factory=deque)
    _said: list[tuple[str, stream.Streamed]] = field(default_factory=list)  # prompts and replies
    _parsed: list[Json] = field(default_factory=list)
    _one_ended: asyncio.Event = field(default_factory=asyncio.Event)
    _began: float = 0.0

    def run(self) -> None:
        _allow_files(self.streams + 256, len(self.plan_s or ()))
        self._began, cpu = time.perf_counter(), time.process_time()
        try:
            with _punctual() if self.plan_s else contextlib.nullcontext():
                stream.run(self._run)
            self.cpu_share = (time.process_time() - cpu) / (time.perf_counter() - self._began)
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
        texts, self._began = itertools.chain(ahead, texts), time.perf_counter() + LEAD_S
        async with asyncio.TaskGroup() as requests:
            for text, offset_s in zip(texts, self.plan_s or (), strict=True):
                await stream.until(self._began + offset_s - LEAD_S)
                requests.create_task(self._send(client, text, self._began + offset_s))

    async def _send(self, client: aiohttp.ClientSession, text: str, planned: float = 0) -> None:
        url = self.endpoint.url + stream.PATHS[self.settings.style]
        self.started.set()
        captured = await stream.capture(client, url, self._payload(text), planned)
        self._captured.append((text[:KEPT_PROMPT_CHARS], captured, planned))

    @property
    def _forces(self) -> bool:
        return self.settings.ignore_eos and "ignore_eos" not in self.endpoint.dialect.refused

    def _payload(self, text: str) -> bytes:
        load = self.settings
        options: Json = {"max_tokens": load.output_tokens, "temperature": load.temperature}
        if self._forces:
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
                batch, self._parsed = self._parsed[:32], self._parsed[32:]
                stored = stored if self._parsed else now
                await asyncio.to_thread(self.keep, batch)

    def _parse(self, deadline: float) -> None:
        while self._captured and time.perf_counter() < deadline:
            prompt, captured, planned = self._captured.popleft()
            captured.sent -= captured.waited_s  # its user waited too
            more = {"waited_s": captured.waited_s} if captured.waited_s else {}
            if planned:  # and was there at the planned time, however late we were
                more["late_s"] = round(max(captured.sent - planned, 0), 6)
                captured.sent = min(planned, captured.ended)
            reply = stream.parse(captured)
            captured.times, captured.pieces = [], []  # the collector may be off
            self._parsed.append(as_record(reply, self._began) | more)
            if self.requests and self._parsed[-1]["outcome"] == "pass":
                self._said.append((prompt, replace(reply, token_times=[])))

    def flaws(self, model: form.Model) -> Iterator[Json]:
        """Judge the form of the replies. It takes time, so it is done after the level."""
        return flaws(self._said, model, self.settings.style, self._forces)


def flaws(
    said: Iterable[tuple[str, Reply]], model: form.Model, style: str, forced: bool
) -> Iterator[Json]:
    """The flaw of each reply that has one, given with its prompt.

    `forced` says that ignore_eos was on. A flaw is `late` if the model may have ended before it.
    """
    if style != "chat":
        model = "weak"  # a completion has no natural end, and may go on with its prompt
    for prompt, reply in said:
        flaw = reply.inspected(prompt, model, copies=model == "weak").flaw
        if not flaw and style == "chat":
            flaw = form.debris(reply.text)
        if flaw:
            text = reply.text if reply.text.strip() else reply.reasoning
            late = forced and _may_have_ended(text, flaw)
            yield {"flaw": flaw.kind, "text": form.around(text, flaw), "late": late}


def _may_have_ended(text: str, flaw: form.Flaw) -> bool:
    """An end token leaves no trace in the text. It may follow a sentence, or a title of words."""
    before = text[: flaw.at]
    if SENTENCE_END.search(before) and any(map(str.isalpha, before)):
        return True
    loops_on_words = flaw.kind == form.LOOP and any(map(str.isalpha, text[flaw.at :][:40]))
    return loops_on_words and len(before.split()) >= FEWEST_WORDS


def _allow_files(needed: int, more_if_possible: int) -> None:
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


def parse_metrics(text: str) -> dict[str, float]:
    """Read /metrics. A counter is summed over its labels, and a gauge takes the highest value."""
    found: dict[str, float] = {}
    for name, number in METRIC.findall(text):
        with contextlib.suppress(ValueError):
            both = found.get(name, 0.0), float(number)
            found[name] = max(both) if name in GAUGES else sum(both)
    return found


def metric_changes(before: dict[str, float], after: dict[str, float]) -> Json:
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
    """Watch /metrics and the GPUs while the block runs. What it yields is filled in at the end."""
    seen: Json = {}
    before, done = parse_metrics(endpoint.metrics()), threading.Event()
    shares: list[float] = []
    cards: list[tuple[int, int]] = []

    def sample() -> None:
        while not done.wait(SAMPLE_EVERY_S):
            now = parse_metrics(endpoint.metrics()) if before else {}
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
    seen |= metric_changes(before, parse_metrics(endpoint.metrics()) if before else {})
    seen.update(peak_kv_use=max(shares, default=None), gpu_used_bytes=used, gpu_total_bytes=total)
