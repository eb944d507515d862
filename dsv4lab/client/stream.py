"""Timed, streamed requests.

    replies = stream.ask(endpoint, ["Hello.", "Name a colour."], "chat", max_tokens=16)
    replies[0].ttft_s

`ask`, `send` and `send_while` take a few requests, or a few hundred, and send them all at once. For
a load that goes on, see traffic.py.

They go through aiohttp, which takes the least CPU for a chunk. The clock starts when the request is
written. What arrives is only stamped with the time, and is parsed after its reply has ended.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import aiohttp
import uvloop
from pydantic_core import from_json

from dsv4lab.base.files import Json
from dsv4lab.client import transport
from dsv4lab.client.dialect import THINKING_ROOM, Attempt
from dsv4lab.client.endpoint import PATHS as PATHS
from dsv4lab.client.endpoint import Endpoint, Prompt
from dsv4lab.client.reply import Reply, content_of, error_text, split_thinking, usage_of
from dsv4lab.client.transport import MAX_REPLY_BYTES
from dsv4lab.conclusion import clip

T = TypeVar("T")


@dataclass
class Capture:
    """The bytes of one reply, each piece with the time at which it came."""

    sent: float = field(default_factory=time.perf_counter)
    opened: float = field(default_factory=time.perf_counter)  # before the connection was made
    ended: float = 0.0
    status: int | None = None
    times: list[float] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)
    timed_out: bool = False
    error: str | None = None
    waited_s: float = 0.0  # before `sent`, since the server said that it was busy

    def chunk_times(self) -> list[float]:
        """When each chunk so far came. It may be asked while the reply is still coming."""
        arrivals = zip(self.times, self.pieces, strict=False)
        return [arrived for arrived, piece in arrivals for _ in range(piece.count(b"data:"))]


@dataclass(frozen=True)
class Streamed(Reply):
    """A reply with the times at which its text came."""

    opened: float = 0.0  # of the last try, if the server was busy
    sent: float = 0.0
    token_times: list[float] = field(default_factory=list)  # for each chunk, seconds after `sent`

    @property
    def ttft_s(self) -> float | None:
        return self.token_times[0] if self.token_times and not self.failure else None


class _Body(aiohttp.BytesPayload):
    """Starts the clock at the write, after the connection is made."""

    capture: Capture
    not_before: float

    async def write(self, writer: Any) -> None:
        await until(self.not_before)
        self.capture.sent = time.perf_counter()
        await super().write(writer)

    async def write_with_length(self, writer: Any, content_length: int | None) -> None:
        await self.write(writer)


async def until(moment: float) -> None:
    """Wait for a time of perf_counter. The loop's timers count whole milliseconds."""
    while (left_s := moment - time.perf_counter()) > 0:
        await asyncio.sleep(max(left_s, 0.001))


def session(endpoint: Endpoint) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={**endpoint.headers, "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=endpoint.timeout_s, ceil_threshold=float("inf")),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=not transport.is_local(endpoint.url),
    )


class Payload(bytes):
    """A request's body, which knows how to change for a server that wants it otherwise."""

    attempt: Attempt
    endpoint: Endpoint


def encode(endpoint: Endpoint, prompt: Prompt, style: str, **options: Any) -> Payload:
    """A streamed request's body. It is greedy unless `options` give a temperature.

    The options `optional` and `room` are no fields: `Endpoint.attempt` explains them.
    """
    optional = {"stream_options": {"include_usage": True}} | options.pop("optional", {})
    room = options.pop("room", 0)
    fields = {"temperature": 0, "stream": True} | options
    attempt = endpoint.attempt(prompt, style, fields, optional, room)
    payload = Payload(json.dumps(attempt.body()).encode())
    payload.attempt = attempt
    payload.endpoint = endpoint
    return payload


async def capture(
    client: aiohttp.ClientSession, url: str, payload: bytes, not_before: float = 0
) -> Capture:
    """Send one request, and again in the server's dialect if its reply asks for that.

    It connects at once, and writes the request at the time `not_before`.
    """
    result = await _capture_patiently(client, url, payload, not_before)
    while isinstance(payload, Payload) and payload.attempt.may_learn(result.status):
        attempt = payload.attempt
        if not await asyncio.to_thread(attempt.again, parse(result), payload.endpoint.send):
            break
        result = await _capture_patiently(client, url, json.dumps(attempt.body()).encode(), 0)
    return result


async def _capture_patiently(
    client: aiohttp.ClientSession, url: str, payload: bytes, not_before: float
) -> Capture:
    """If the server says that it is busy, wait and send the request again."""
    pauses: list[float] = []
    while True:
        result = Capture()
        retry_after = await _capture_once(client, url, payload, result, not_before)
        pause = transport.pause_s(result.status, retry_after, pauses, client.timeout.total or 0)
        if pause is None:
            result.waited_s = sum(pauses)
            return result
        pauses.append(pause)
        await asyncio.sleep(pause)


async def _capture_once(
    client: aiohttp.ClientSession, url: str, payload: bytes, result: Capture, not_before: float = 0
) -> str:
    """Send the request once, and fill `result` as the reply comes. Returns its Retry-After."""
    body = _Body(payload, content_type="application/json")
    body.capture = result
    body.not_before = not_before
    clock = time.perf_counter
    retry_after = ""
    size = 0
    try:
        async with client.post(url, data=body, allow_redirects=False) as response:
            result.status = response.status
            retry_after = response.headers.get("Retry-After", "")
            read = response.content.readany
            while piece := await read():
                result.times.append(clock())
                result.pieces.append(piece)
                size += len(piece)
                if size > MAX_REPLY_BYTES:
                    result.error = f"the reply is over the limit of {MAX_REPLY_BYTES:,} bytes"
                    break
    except TimeoutError:
        result.timed_out = True
    except (aiohttp.ClientError, OSError) as error:
        result.error = str(error) or type(error).__name__
    finally:
        result.ended = clock()
    return retry_after


def _events(captured: Capture) -> Iterator[tuple[float, bytes]]:
    """Each event's data, with the time at which its last byte came."""
    pending: list[bytes] = []
    for arrived, piece in zip(captured.times, captured.pieces, strict=True):
        pending.append(piece)
        if b"\n" in piece:  # or a long line would be copied again for each of its pieces
            *lines, rest = b"".join(pending).split(b"\n")
            pending = [rest]
            yield from ((arrived, line[5:].strip()) for line in lines if line.startswith(b"data:"))
    rest = b"".join(pending)
    if rest.startswith(b"data:"):
        yield captured.times[-1], rest[5:].strip()


def parse(captured: Capture) -> Streamed:
    """Read the reply in a capture. It fails if it holds an error or has no finish reason."""
    content = _Content()
    seconds = round(captured.ended - captured.sent, 4)
    failure: Literal["error", "timeout"] = "error"
    error: str | None
    if captured.timed_out:
        failure = "timeout"
        error = f"no end of the reply within {seconds:.3g} s"
    elif captured.status not in (200, None):
        error = error_text(b"".join(captured.pieces)) or "no message"
    else:
        error = captured.error or _read_events(captured, content)
    if not error and content.finish_reason is None:
        error = "the stream ended with no finish reason"

    text, reasoning = split_thinking("".join(content.text), "".join(content.reasoning))
    return Streamed(
        text=text,
        reasoning=reasoning,
        tool_calls=list(content.calls.values()),
        finish_reason=content.finish_reason,
        status=captured.status,
        failure=failure if error else None,
        error=error,
        seconds=seconds,
        opened=captured.opened,
        sent=captured.sent,
        token_times=content.times,
        **content.usage,
    ).unless_aborted()


@dataclass(slots=True)
class _Content:
    """What the events of one reply hold."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, Json] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    finish_reason: str | None = None


def _read_events(captured: Capture, content: _Content) -> str | None:
    """Fill `content`, and return any error that ended the reply. The loop runs for every chunk."""
    for arrived, data in _events(captured):
        if data == b"[DONE]":
            break
        try:
            event = from_json(data)
            if event.get("error") or event.get("object") == "error":
                return error_text(data)
            if event.get("usage"):
                content.usage = usage_of(event)
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {"content": choice.get("text")}
                text, reasoning = content_of(delta)
                call_parts = delta.get("tool_calls")
                if text or reasoning or call_parts:
                    content.times.append(arrived - captured.sent)
                    content.text.append(text)
                    content.reasoning.append(reasoning)
                    for part in call_parts or ():
                        _extend_call(content.calls, part)
                if finish_reason := choice.get("finish_reason"):
                    content.finish_reason = finish_reason
                    if not content.times:  # the only token had no text, such as an end token
                        content.times.append(arrived - captured.sent)
        except (ValueError, AttributeError, TypeError, RecursionError):
            return f"not a completion chunk: {clip(error_text(data), 200)}"
    return None


def _extend_call(calls: dict[int, Json], part: Json) -> None:
    blank = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
    call = calls.setdefault(part.get("index", 0), blank)
    call["id"] = call["id"] or part.get("id")
    for key in ("name", "arguments"):
        call["function"][key] += (part.get("function") or {}).get(key) or ""


def run(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run async work in a thread of its own, because a notebook's thread already has a loop."""
    loop = uvloop.new_event_loop()
    task = loop.create_task(work())
    with contextlib.closing(loop), ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise


def ask(
    endpoint: Endpoint, prompts: list[Prompt], style: str, gap_s: float = 0, **options: Any
) -> list[Streamed]:
    """Send the prompts `gap_s` apart, and wait for all their replies."""
    payloads = [encode(endpoint, each, style, room=THINKING_ROOM, **options) for each in prompts]
    return send(endpoint, payloads, style, gap_s)


def send(
    endpoint: Endpoint,
    payloads: list[Payload],
    style: str,
    gap_s: float = 0,
    keep: Callable[[int, Streamed], object] | None = None,
) -> list[Streamed]:
    """Send encoded requests. `keep` gets each reply, with its index, as it ends, and may block."""
    url = endpoint.url + PATHS[style]

    def read(index: int, captured: Capture) -> Streamed:
        reply = parse(captured)
        return reply.after_thinking() if payloads[index].attempt.thinks else reply

    async def one(client: aiohttp.ClientSession, index: int) -> Capture:
        await asyncio.sleep(index * gap_s)
        captured = await capture(client, url, payloads[index])
        if keep:
            await asyncio.to_thread(keep, index, read(index, captured))
        return captured

    async def every() -> list[Capture]:
        async with session(endpoint) as client:
            return await asyncio.gather(*(one(client, index) for index in range(len(payloads))))

    return [read(index, captured) for index, captured in enumerate(run(every))]


def send_while(
    endpoint: Endpoint, payloads: list[Payload], style: str, work: Callable[[list[Capture]], T]
) -> T:
    """Send encoded requests, each only once, and run `work` while their replies come.

    `work` can watch the captures grow. When it returns, the unfinished replies are dropped.
    """
    url = endpoint.url + PATHS[style]
    captures = [Capture() for _ in payloads]

    async def send_and_work() -> T:
        async with session(endpoint) as client:
            requests = [
                asyncio.create_task(_capture_once(client, url, payload, captured))
                for payload, captured in zip(payloads, captures, strict=True)
            ]
            try:
                return await asyncio.to_thread(work, captures)
            finally:
                for request in requests:
                    request.cancel()
                await asyncio.gather(*requests, return_exceptions=True)

    return run(send_and_work)
