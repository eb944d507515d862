"""Other requests that keep a server busy, and proof that they did.

    with background.load(endpoint, settings, streams=8) as load:
        began = load.ready()
        reply = endpoint.ask("Hello.", 16)
        load.held_since(began)  # False if the server refused or dropped the other streams

A record stores that as `load_held`. One whose load did not hold says nothing about load.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from dsv4lab.client import stream, traffic
from dsv4lab.client.endpoint import PATHS, Endpoint
from dsv4lab.client.transport import MAX_REPLY_BYTES
from dsv4lab.conclusion import say
from dsv4lab.profile.schema import Workload

SPARE_SHARE = 0.1  # so many of the streams may fail, and the load has still held
PAUSE_S = 0.5  # after a failure, so that a server which refuses is not flooded
NOT_HELD = say(
    "The server refused or dropped the other streams, so the load did not hold. "
    "Run it again, or with fewer streams."
)


def held(record: Mapping[str, Any]) -> bool:
    """Whether a record's load held. One that needed none, or an old one, lacks the key."""
    return record.get("load_held") is not False


@dataclass
class Background(traffic.Traffic):
    """Traffic that knows, at each moment, which of its streams the server is serving.

    A stream is served from the first bytes of its first reply. After a failure, it is served again
    only once it has had a whole reply. So nobody has to wait for a slow reply to end.
    """

    served_since: dict[int, float] = field(default_factory=dict)  # infinite after a failure

    def ready(self) -> float:
        """Wait until the server has answered or refused every stream, and return the time."""
        self.started.wait()
        return time.perf_counter()

    def held_since(self, moment: float) -> bool:
        """Whether the streams have been served from that moment until now."""
        served = sum(since <= moment for since in list(self.served_since.values()))
        return not self.stop.is_set() and served >= (1 - SPARE_SHARE) * self.streams

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.stop.set()
            self.started.set()

    async def _work(self, client: aiohttp.ClientSession, index: int, texts: Iterator[str]) -> None:
        await asyncio.sleep(index * traffic.STAGGER_S)
        for text in texts:
            if await self._is_answered(client, index, text):
                now = time.perf_counter()
                self._mark(index, min(self.served_since.get(index, now), now))
            else:
                self._mark(index, math.inf)
                await asyncio.sleep(PAUSE_S)

    async def _is_answered(self, client: aiohttp.ClientSession, index: int, text: str) -> bool:
        """Send one request. Unlike a timed one, it does not wait and retry on a busy server."""
        url = self.endpoint.url + PATHS[self.settings.style]
        payload = self._payload(text)
        body = aiohttp.BytesPayload(payload, content_type="application/json")
        content = bytearray()
        try:
            async with client.post(url, data=body, allow_redirects=False) as response:
                while response.status == 200 and len(content) <= MAX_REPLY_BYTES:
                    piece = await response.content.readany()
                    if not piece:
                        break
                    content += piece
                    if index not in self.served_since:
                        self._mark(index, time.perf_counter())
        except (aiohttp.ClientError, OSError):
            return False
        if response.status in (400, 422):  # `capture` learns which fields the server refuses
            return not stream.parse(await stream.capture(client, url, payload)).failure
        whole = stream.Capture(status=response.status, times=[0], pieces=[bytes(content)])
        return not stream.parse(whole).failure

    def _mark(self, index: int, since: float) -> None:
        self.served_since[index] = since
        if len(self.served_since) == self.streams:
            self.started.set()


@contextlib.contextmanager
def load(endpoint: Endpoint, settings: Workload, streams: int) -> Iterator[Background]:
    """Keep so many streams going while the block runs."""
    # A stream asks again as soon as its reply ends, so it needs no field that a server may refuse.
    plain = settings.model_copy(update={"ignore_eos": False})
    others = Background(endpoint, plain, streams, None)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(others.run)
        try:
            others.ready()
            if others.stop.is_set():
                running.result()  # such as too few open files
            yield others
        finally:
            others.stop.set()
