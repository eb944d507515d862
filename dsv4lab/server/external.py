"""Whether someone else's server is still the one that gave a run's answers.

vLLM's /metrics says when its process started. Another time, or another model in /v1/models, shows
that the server has changed. Without that time, nothing shows that it is the same.
"""

import contextlib
import re
import time
from dataclasses import dataclass, field
from functools import cached_property

from dsv4lab.client.endpoint import Endpoint
from dsv4lab.errors import Failed
from dsv4lab.runs import Run

STARTED = re.compile(r"^process_start_time_seconds(?:\{.*\})? +([-+\d.eE]+)", re.MULTILINE)
STARTED_KEY = "the start of the server's process"  # among a run's surroundings
FRESH_S = 1.0  # a look at /metrics holds for at least this long
IDLE_RATIO = 20  # and for this many times as long as it took
LOOKS = 8  # that must agree, before another time is taken for a restart
TIMEOUT_S = 10


@dataclass
class Process:
    """The process that answers at a URL."""

    url: str
    last: str | None = None  # when it started, as last seen
    _is_one_of_several: bool = False  # a load balancer shows us one process, and then another
    _holds_until: float = field(default=0.0, repr=False)

    @cached_property
    def _endpoint(self) -> Endpoint:
        return Endpoint(self.url, timeout_s=TIMEOUT_S)

    def started(self, *, look_again: bool = False) -> str | None:
        """When the process started. None if that is not known."""
        began = time.monotonic()
        if self._is_one_of_several:
            return None
        if began < self._holds_until and not look_again:
            return self.last
        seen = self._look()
        if seen and self.last and seen != self.last:
            others = {self._look() for _ in range(LOOKS)} - {seen, None}
            self._is_one_of_several = bool(others)
        self.last = None if self._is_one_of_several else seen
        ended = time.monotonic()
        self._holds_until = ended + max(FRESH_S, IDLE_RATIO * (ended - began))
        return self.last

    def models(self) -> list[str]:
        """The names that it serves. Empty if it does not answer."""
        with contextlib.suppress(Failed):
            return [card["id"] for card in self._endpoint.models()]
        return []

    def _look(self) -> str | None:
        return " ".join(sorted(STARTED.findall(self._endpoint.metrics()))) or None


def process_of(run: Run, url: str) -> Process:
    is_the_runs = url == run.profile.engine.url
    pinned = run.read().get("surroundings", {}).get(STARTED_KEY)
    return Process(url, pinned if is_the_runs else None)


def changed(run: Run) -> str | None:
    """How the run's server is known to have changed since its first answer."""
    info = run.read()
    url, model = run.profile.engine.url, info.get("served_model")
    if not (url and model):
        return None
    process = process_of(run, url)
    names = process.models()
    if names and model not in names:
        return f"that address served {model}, and now serves {names[0]}"
    before = process.last
    if names and before and process.started() not in (None, before):
        return "the server has been restarted"
    return None


def is_the_same(run: Run) -> bool:
    """Whether the run's server is known to be the process that gave its first answer."""
    process = process_of(run, str(run.profile.engine.url))
    before = process.last
    return before is not None and process.started() == before
