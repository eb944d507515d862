"""The HTTP client for whole replies. It limits a reply's size and time, and waits if told to."""

import contextlib
import ipaddress
import time
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx2

MAX_REPLY_BYTES = 16 << 20
BUSY = (429, 503)
# For one request to a busy server
MOST_RETRIES = 5
LONGEST_WAIT_S = 120


def client(url: str, headers: dict[str, str]) -> httpx2.Client:
    return _PatientClient(
        trust_env=not is_local(url),
        headers={**headers, "Accept-Encoding": "identity"},
        event_hooks={"request": [_start_clock], "response": [_read_within_limits]},
        # A connection that the server closes just as it is reused would lose a request.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
    )


def sent_at(response: httpx2.Response) -> float:
    """When the request was last sent, by perf_counter. Waits for a busy server came before."""
    return float(response.request.extensions["sent"])


def is_local(url: str) -> bool:
    """Whether the address is this machine's. A request to it must not go through a proxy."""
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def pause_s(
    status: int | None, retry_after: str, earlier_pauses_s: list[float], timeout_s: float
) -> float | None:
    """How long to wait before a busy server is asked again. None if it is not to be asked again."""
    retry_after = retry_after.strip()
    if status not in BUSY or not retry_after or len(earlier_pauses_s) >= MOST_RETRIES:
        return None
    wanted_s = _seconds(retry_after)
    fits = sum(earlier_pauses_s) + wanted_s <= min(timeout_s, LONGEST_WAIT_S)
    return max(wanted_s, 0.0) if fits else None


def _seconds(retry_after: str) -> float:
    """The header Retry-After holds seconds or a date. Anything else counts as one second."""
    try:
        if retry_after[0].isalpha():
            return parsedate_to_datetime(retry_after).timestamp() - time.time()
        return float(retry_after)
    except (ValueError, OverflowError):
        return 1.0


class _PatientClient(httpx2.Client):
    """Waits when the server says that it is busy, and asks again."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        timeout_s = request.extensions["timeout"]["read"]
        pauses_s: list[float] = []
        while True:
            response = super().send(request, **options)
            retry_after = response.headers.get("Retry-After", "")
            pause = pause_s(response.status_code, retry_after, pauses_s, timeout_s)
            if pause is None:
                return response
            response.close()
            pauses_s.append(pause)
            time.sleep(pause)


def _start_clock(request: httpx2.Request) -> None:
    request.extensions["sent"] = time.perf_counter()


def _read_within_limits(response: Any) -> None:
    """Read the whole reply, with a deadline and a size limit. httpx only times each single read."""
    request = response.request
    deadline = sent_at(response) + request.extensions["timeout"]["read"]
    limit_bytes = MAX_REPLY_BYTES
    if request.url.path.endswith("/tokenize"):  # its reply lists every token of the prompt
        limit_bytes += 8 * len(request.content)
    content = bytearray()
    with contextlib.closing(response.stream) as chunks:
        for chunk in chunks:
            content += chunk
            if len(content) > limit_bytes:
                raise httpx2.ReadError(f"the reply is over the limit of {limit_bytes:,} bytes")
            if time.perf_counter() > deadline:
                raise httpx2.ReadTimeout("the reply did not end in time")
    response.stream = httpx2.ByteStream(bytes(content))
