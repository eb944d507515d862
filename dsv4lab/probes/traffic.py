"""Many streams at once. Each sends its next request when its last one ends."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from random import Random

import aiohttp

from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.probes import filler, stream
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.profile.schema import Load

# Requests sent in one instant would queue in the server's accept loop, and that wait is no part
# of the engine's time to a first token.
STAGGER_S = 0.0008
TICK_S = 0.004
ASKS = (
    "Write a long story that continues these notes.",
    "Describe the place in these notes at length, as a travel guide would.",
    "Write a long letter to a friend about these events.",
    "Explain in detail what a day here might look like.",
)


def prompts(words: int) -> Iterator[str]:
    """Natural text, which drafters need. Each differs from its first token, so none is cached."""
    rng = Random(secrets.randbits(64))
    columns = filler.PHRASES["en"]
    while True:
        text = ""
        while text.count(" ") < words:
            text += "".join(rng.choice(column) for column in columns)
        yield (
            f"{rng.randrange(10**9)}.{' '.join(text.split(' ')[: words + 1])}\n\n{rng.choice(ASKS)}"
        )


def as_record(streamed: stream.Streamed, began: float) -> Json:
    reply, times = streamed.reply, streamed.token_times
    if not reply.failure and not (reply.completion_tokens or reply.text or reply.reasoning):
        reply = replace(reply, failure="error", error="the reply held no token")
    return {
        "outcome": reply.failure or "pass",
        "sent_s": round(streamed.sent - began, 6),
        "ttft_s": streamed.ttft_s,
        "last_token_s": times[-1] if times else None,
        "gaps_ms": [int(1e5 * (b - a) + 0.5) / 100 for a, b in itertools.pairwise(times)],
        **reply.record(),
        "answer": reply.text[:200],
        "reasoning": "",
    }


@dataclass
class Traffic:
    """`keep` gets finished requests, a few at a time, in a thread where it may block."""

    endpoint: Endpoint
    settings: Load
    streams: int
    requests: int | None  # None goes on until `stop` is set
    keep: Callable[[list[Json]], object] = lambda records: None
    stop: threading.Event = field(default_factory=threading.Event)
    flowing: threading.Event = field(default_factory=threading.Event)
    lags_s: list[float] = field(default_factory=list)
    cpu_share: float = 0.0
    _captured: deque[stream.Capture] = field(default_factory=deque)
    _parsed: list[Json] = field(default_factory=list)
    _began: float = 0.0

    def run(self) -> None:
        _allow_files(self.streams + 256)
        self._began, cpu = time.perf_counter(), time.process_time()
        try:
            stream.run(self._run)
            self.cpu_share = (time.process_time() - cpu) / (time.perf_counter() - self._began)
        finally:
            self._parse(float("inf"))
            self.keep(self._parsed)

    async def _run(self) -> None:
        endpoint = self.endpoint
        texts = itertools.islice(prompts(self.settings.prompt_words), self.requests)
        firsts = list(itertools.islice(texts, self.streams))
        async with stream.session(endpoint.url, endpoint.headers, endpoint.timeout_s) as client:
            await asyncio.gather(*(self._connect(client) for _ in firsts))
            workers = asyncio.gather(
                *(
                    self._work(client, n, itertools.chain([first], texts))
                    for n, first in enumerate(firsts)
                )
            )
            try:
                await self._tend(workers)
            finally:
                workers.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await workers

    async def _connect(self, client: aiohttp.ClientSession) -> None:
        with contextlib.suppress(aiohttp.ClientError, OSError):  # the request itself will say
            async with client.get(f"{self.endpoint.url}/v1/models") as response:
                await response.content.read(1 << 20)

    async def _work(self, client: aiohttp.ClientSession, index: int, texts: Iterator[str]) -> None:
        await asyncio.sleep(index * STAGGER_S)
        url, lacks = self.endpoint.url + stream.PATHS[self.settings.style], self.endpoint.lacks
        for text in texts:
            self.flowing.set()
            captured = await stream.capture(client, url, self._payload(text))
            if captured.status in (400, 422) and b"ignore_eos" in b"".join(captured.pieces):
                lacks.add("ignore_eos")
                captured = await stream.capture(client, url, self._payload(text))
            self._captured.append(captured)

    def _payload(self, text: str) -> bytes:
        settings = self.settings
        body = self.endpoint.body(text, settings.style) | settings.model_dump(
            include={"temperature", "top_p"}
        )
        forced = (
            {"ignore_eos": True}
            if settings.ignore_eos and "ignore_eos" not in self.endpoint.lacks
            else {}
        )
        return stream.encode(body | forced | {"max_tokens": settings.output_tokens})

    async def _tend(self, workers: asyncio.Future[list[None]]) -> None:
        """Parses and stores in turns too short to delay the stamps. Its lateness is the lag."""
        stored = time.perf_counter()
        while not workers.done() and not self.stop.is_set():
            pause_s = TICK_S if self._captured else 5 * TICK_S
            asked = time.perf_counter()
            await asyncio.sleep(pause_s)
            now = time.perf_counter()
            self.lags_s.append(now - asked - pause_s)
            self._parse(now + TICK_S / 8)
            if self._parsed and now - stored > 0.25:
                batch, self._parsed, stored = (
                    self._parsed[:32],
                    self._parsed[32:],
                    now - (len(self._parsed) > 32),
                )
                await asyncio.to_thread(self.keep, batch)
        if workers.done():
            workers.result()

    def _parse(self, deadline: float) -> None:
        while self._captured and time.perf_counter() < deadline:
            self._parsed.append(as_record(stream.parse(self._captured.popleft()), self._began))


def _allow_files(wanted: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < wanted:
        raise BadInput(
            f"So many streams need {wanted} open files, and the limit is {hard} (ulimit -n)."
        )
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def background(endpoint: Endpoint, settings: Load, streams: int) -> Iterator[None]:
    """Keeps the server busy while the block runs."""
    traffic = Traffic(endpoint, settings, streams, None)
    thread = threading.Thread(target=traffic.run, daemon=True)
    thread.start()
    try:
        traffic.flowing.wait(30)
        yield
    finally:
        traffic.stop.set()
        thread.join()
