"""Sends the audit's probes, alone or together, and stores their replies."""

import itertools
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import background, form, stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import REFUSED, Reply, server_fault
from dsv4lab.conclusion import clip, say
from dsv4lab.experiments import needle
from dsv4lab.experiments.audit.chats import Chat
from dsv4lab.experiments.audit.judging import is_garbled
from dsv4lab.experiments.audit.probes import Probe, Probes, RequestWriter
from dsv4lab.experiments.audit.records import AuditRecord, CheckName
from dsv4lab.experiments.audit.requests import FOREIGN, Request
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.lab import Lab
from dsv4lab.runs.records import UNANSWERED

OVERLAPPING_SHARE = 0.75  # of a round's requests must be in flight at one moment
LOAD_TRIES = 3
MOST_THREADS = 256
NO_OVERLAP = say("The requests were not in flight together. Run it again, or with fewer streams.")


class NoAnswer(Exception):
    """One of these requests, which were sent together, got no answer."""

    def __init__(self, probes: Probes, record: AuditRecord) -> None:
        self.probes = probes
        self.record = record
        self.reason = clip(str(record["error"]), 200)


class Refused(NoAnswer):
    """The server does not offer what was asked."""


class Declined(NoAnswer):
    """The server was too busy or did not let us in, which says nothing of its answers."""


class NoLoad(Exception):
    """The load that a request needed did not hold."""


def no_answer(probes: Probes, record: AuditRecord) -> NoAnswer:
    if record["http_status"] in REFUSED:
        return Refused(probes, record)
    if server_fault(record):
        return NoAnswer(probes, record)
    return Declined(probes, record)


class Asker:
    """Asks probes, each only once, and keeps their records in the order of asking."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.writer = RequestWriter(lab)
        self.check: CheckName = "short"  # the one under way, which new records name
        self.replies: list[AuditRecord] = []
        self.other_records: list[AuditRecord] = []  # of whole rounds, and of logprobs
        self.alone: dict[tuple[Probe | Chat, int], AuditRecord] = {}  # by probe and `again`
        self._batches: set[str] = set()

    @cached_property
    def _wording(self) -> str:
        """A digest of the needles' language and filler, which a probe does not hold."""
        settings = NeedleSettings.of(self.lab.profile)
        return files.digest(settings.language, needle.filler_of(settings, 0)[1])

    def request(self, probe: Probe | Chat) -> Request:
        return self.writer.request(probe)

    def ask(self, probe: Probe | Chat, again: int = 0) -> AuditRecord:
        """Ask one probe alone. With another `again`, the same prompt is sent once more."""

        def send(endpoint: Endpoint) -> Json:
            return self.request(probe).ask(self.lab, endpoint) | self._about(probe, streams=1)

        if (probe, again) not in self.alone:
            question = {"probe": asdict(probe), "again": again, "wording": self._wording}
            self.alone[probe, again] = self.lab.measure("audit", question, send, recover=False)
            self.replies.append(self.alone[probe, again])
        record = self.alone[probe, again]
        if record["outcome"] in UNANSWERED:
            raise no_answer([probe], record)
        return record

    def together(self, probes: Probes, *, overlapping: bool = False) -> list[AuditRecord]:
        """Send these probes at once, as one round. If that is interrupted, all are asked again.

        With `overlapping` they must have been in flight together, or `NoLoad` is raised.
        """

        def send(endpoint: Endpoint) -> Json:
            return self._send_round(endpoint, probes, overlapping)

        question = {"probes": files.digest(list(map(asdict, probes)), self._wording)}
        whole_round = self.under_load("audit_round", question, send)
        batch = whole_round["batch"]
        records = [r for r in self.lab.run.records.of("audit") if r.get("batch") == batch]
        records.sort(key=lambda record: record["index"])
        if batch not in self._batches:
            self._batches.add(batch)
            self.replies += records
        if whole_round["outcome"] in UNANSWERED:
            raise no_answer(probes, whole_round)
        if not background.held(whole_round):
            raise NoLoad
        return records

    def under_load(
        self, kind: str, question: Json, send: Callable[[Endpoint], Json]
    ) -> AuditRecord:
        """A question's record. It is asked a few times more while its load does not hold."""
        for _ in range(LOAD_TRIES):
            record: AuditRecord = self.lab.measure(
                kind, question, send, valid=background.held, recover=False
            )
            if background.held(record) or record["outcome"] in UNANSWERED:
                break
        self.other_records.append(record | {"check": self.check})
        return record

    def _send_round(self, endpoint: Endpoint, probes: Probes, overlapping: bool) -> Json:
        """Send a round, and sum it up in one record, which has the state of its worst request."""
        batch = uuid.uuid4().hex[:12]
        head = {"kind": "audit", "batch": batch, "start": endpoint.start} | self.lab.labels
        heads = [head | self._about(probe, streams=len(probes)) for probe in probes]
        requests = [self.request(probe) for probe in probes]
        records, overlapped = send_together(self.lab, endpoint, requests, heads)
        worst = max(records, key=lambda r: (server_fault(r), bool(r["error"]), r["seconds"]))
        return {
            "batch": batch,
            "outcome": worst["outcome"] if worst["outcome"] in UNANSWERED else "done",
            # A garbled reply is evidence whether or not the requests met.
            "load_held": overlapped or not overlapping or any(map(is_garbled, records)),
            "error": worst.get("error"),
            "http_status": worst.get("http_status"),
            "seconds": worst.get("seconds"),
        }

    def _about(self, probe: Probe | Chat, streams: int) -> Json:
        return {
            "check": self.check,
            "streams": streams,
            "target_tokens": probe.tokens if isinstance(probe, Probe) else 0,
            "probe": asdict(probe),
        }


def send_together(
    lab: Lab, endpoint: Endpoint, requests: list[Request], heads: list[Json]
) -> tuple[list[AuditRecord], bool]:
    """Send requests of one style at once, and say whether they were in flight together.

    They are streamed unless they say otherwise. Each record is stored as it ends, with its head.
    """
    passkeys = {request.key for request in requests if request.key}
    records: dict[int, AuditRecord] = {}

    def keep(index: int, reply: Reply) -> None:
        request = requests[index]
        has_foreign_passkey = any(passkey in reply.text for passkey in passkeys - {request.key})
        flaw = form.Flaw(FOREIGN, 0) if has_foreign_passkey else None
        judged = request.judged(lab, reply, flaw)
        records[index] = lab.backend.store(heads[index] | {"index": index} | judged)

    def ask_unstreamed(index: int) -> tuple[float, float]:
        reply = requests[index].send(endpoint)
        ended = time.perf_counter()
        keep(index, reply)
        return ended - reply.seconds, ended

    if requests[0].streamed is False:
        with ThreadPoolExecutor(min(len(requests), MOST_THREADS)) as pool:
            spans = list(pool.map(ask_unstreamed, range(len(requests))))
    else:
        payloads = [request.payload(endpoint) for request in requests]
        replies = stream.send(endpoint, payloads, requests[0].style, keep=keep)
        spans = [(reply.opened, reply.sent + reply.seconds) for reply in replies]
    overlapped = most_at_once(spans) >= OVERLAPPING_SHARE * len(requests)
    return [records[index] for index in range(len(requests))], overlapped


def most_at_once(spans: list[tuple[float, float]]) -> int:
    """The most of these spans of time that share a moment."""
    events = [(start, +1) for start, _ in spans] + [(end, -1) for _, end in spans]
    events.sort(key=lambda event: (event[0], -event[1]))  # at one moment, the starts come first
    return max(itertools.accumulate(change for _, change in events))
