"""A server together with the records of what it has been asked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from dsv4lab import files
from dsv4lab.files import Json
from dsv4lab.probes.endpoint import Endpoint, Unanswered
from dsv4lab.runs import Records


def unanswered(record: Json) -> bool:
    """Whether the fault may lie with the server, as opposed to a request that it refused."""
    refused = 400 <= (record.get("http_status") or 0) < 500
    return record.get("outcome") in ("error", "timeout") and not refused


@dataclass
class Target:
    """Asks each question once: the answer is stored at once, and a stored answer is reused.

    `connect` is called only when something has to be asked, so stored results need no server.
    After a failed request, `recover` says whether the server was replaced.
    """

    connect: Callable[[], Endpoint]
    records: Records = field(default_factory=Records)
    identity: str = ""  # the settings of the server
    tokenizer: str = ""  # the same for servers that count tokens alike
    labels: Json = field(default_factory=dict)
    seed: int = 0
    timeout_s: float = 0
    recover: Callable[[Json], bool] = lambda record: False
    observe: Callable[[Json, bool], None] = lambda record, reused: None
    gpu_memory: Callable[[], list[tuple[int, int]]] = list
    warm_up: Callable[[], object] | None = None  # called before each request that is really sent
    _endpoint: Endpoint | None = None

    @property
    def endpoint(self) -> Endpoint:
        self._endpoint = self._endpoint or self.connect()
        return self._endpoint

    def stored(self, kind: str, question: Json) -> Json | None:
        """The last attempt at a question, unless it deserves another."""
        attempts = self.records.with_id(self._id(kind, question))
        if not attempts:
            return None
        last = attempts[-1]
        if last.get("outcome") == "timeout":
            waited_as_long = last["seconds"] >= 0.99 * self.timeout_s
            restarted = self.records.with_id(f"after {last['id']} {last['attempt']}")
            return last if waited_as_long and not restarted else None
        return None if unanswered(last) else last

    def measure(self, kind: str, question: Json, ask: Callable[[Endpoint], Json]) -> Json:
        if record := self.stored(kind, question):
            self.observe(record, True)
            return record
        id = self._id(kind, question)
        while True:
            if self.warm_up and kind != "warmup":
                self.warm_up()
            endpoint = self.endpoint
            try:
                answer = ask(endpoint)
            except Unanswered as error:
                failed = {"outcome": error.reply.failure, **error.reply.record()}
                if not self.recover(self._add("counting", f"counting for {id}", endpoint, failed)):
                    raise
            else:
                record = self._add(kind, id, endpoint, question | answer)
                self.observe(record, False)
                if record["outcome"] not in ("error", "timeout") or not self.recover(record):
                    return record
            self._endpoint = None

    def _add(self, kind: str, id: str, endpoint: Endpoint, facts: Json) -> Json:
        head = {"kind": kind, "id": id, "attempt": len(self.records.with_id(id)) + 1}
        return self.records.add(head | {"start": endpoint.start} | self.labels | facts)

    def count(self, prompt: str, style: str) -> int:
        """Token counts are kept with the run, since without /tokenize each costs a prefill."""
        id = files.digest("count", self.tokenizer, style, prompt)
        if not self.records.with_id(id):
            tokens = self.endpoint.count(prompt, style)
            self.records.add({"kind": "count", "id": id, "tokens": tokens})
        return int(self.records.with_id(id)[-1]["tokens"])

    def _id(self, kind: str, question: Json) -> str:
        return files.digest(kind, self.identity, self.labels, question)
