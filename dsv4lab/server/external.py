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
    _gave_no_time: bool = False
    _models: list[str] | None = None
    _holds_until: float = field(default=0.0, repr=False)

    @cached_property
    def _endpoint(self) -> Endpoint:
        return Endpoint(self.url, timeout_s=TIMEOUT_S)

    def started(self, *, look_again: bool = False) -> str | None:
        """When the process started. None if that is not known."""
        began = time.monotonic()
        if began < self._holds_until and not look_again:
            return self.last
        self._models = None
        if look_again:
            self._endpoint.dialect.missing_routes.clear()
        seen = None if self._is_one_of_several else self._look()
        if seen and self.last and seen != self.last:
            others = {self._look() for _ in range(LOOKS)} - {seen, None}
            self._is_one_of_several = bool(others)
        self.last = None if self._is_one_of_several else seen
        ended = time.monotonic()
        self._holds_until = ended + max(FRESH_S, IDLE_RATIO * (ended - began))
        return self.last

    def began_after(self, moment: float) -> bool:
        """Whether the process is known to be younger than this moment."""
        started = self.started()
        if not started:
            return False
        try:
            return min(map(float, started.split())) > moment  # a server may give several times
        except ValueError:
            return False

    @property
    def gives_no_time(self) -> bool:
        """Whether it answered the last look without a time. A process never loses its own."""
        return self._gave_no_time and not self._is_one_of_several

    def models(self) -> list[str]:
        """The names that it serves, as of the last look. Empty if it does not answer."""
        if self._models is None:
            self._models = []
            with contextlib.suppress(Failed):
                self._models = [card["id"] for card in self._endpoint.models()]
        return self._models

    def _look(self) -> str | None:
        text = self._endpoint.metrics()
        started = " ".join(sorted(STARTED.findall(text)))
        has_answered = text or "/metrics" in self._endpoint.dialect.missing_routes
        self._gave_no_time = bool(has_answered and not started)
        return started or None


def process_of(run: Run, url: str) -> Process:
    """The process at a URL. At the run's own address, it was last seen at the first answer."""
    if url != run.profile.engine.url:
        return Process(url)
    return Process(url, last=run.read().get("surroundings", {}).get(STARTED_KEY))


def changed(run: Run) -> str | None:
    """How the run's server is known to have changed since its first answer."""
    url = run.profile.engine.url
    model = run.read().get("served_model")
    if not (url and model):
        return None
    process = process_of(run, url)
    before = process.last
    started = process.started()
    names = process.models()
    if names and model not in names:
        return f"that address served {model}, and now serves {names[0]}"
    if before:
        is_another = started not in (None, before) or process.gives_no_time
    else:
        times = [record["time"] for record in run.requests()]
        is_another = bool(times) and process.began_after(min(times))
    return "the server has been restarted" if is_another else None


def is_the_same(run: Run) -> bool:
    """Whether the run's server is known to be the process that gave its first answer."""
    process = process_of(run, str(run.profile.engine.url))
    before = process.last
    return before is not None and process.started() == before
