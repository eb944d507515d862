"""The audit's probes: how each becomes a request, and is asked only once."""

import contextlib
import itertools
import re
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from random import Random
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import background, form, stream
from dsv4lab.client.dialect import TEMPLATE, THINKING_ROOM
from dsv4lab.client.endpoint import Endpoint, Unanswered
from dsv4lab.client.reply import REFUSED, Reply, server_fault
from dsv4lab.conclusion import clip, say
from dsv4lab.errors import TooLong
from dsv4lab.experiments import needle
from dsv4lab.experiments.audit import chats
from dsv4lab.experiments.audit.chats import Chat
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.requests import SHORT_ANSWER_TOKENS, Request
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.lab import Lab
from dsv4lab.runs.records import UNANSWERED

TEXT = files.data_beside(__file__, "sentences.yaml")
WORDS = files.data_beside(__file__, "prompts.yaml")
MIDDLE = 0.5  # a needle here moves with the prompt's length, so it meets every alignment
FOREIGN = "the key of another request"
TEMPERATURE, TOP_P, TOP_K = 1.0, 0.95, 20
OVERLAPPING_SHARE = 0.75  # of a round's requests must be in flight at one moment
LOAD_TRIES = 3
NO_OVERLAP = say("The requests were not in flight together. Run it again, or with fewer streams.")


@dataclass(frozen=True)
class Probe:
    """All that decides a request: a needle in so many `tokens`, or with none a story."""

    style: str
    tokens: int = 0
    depth: float = MIDDLE
    words: int = 0  # chooses the words of the key, or the story's topic
    serial: int = 0  # another one gives a prompt that is in no cache, and other digits
    extra: int = 0  # corrects a prompt whose count came out wrong
    output_tokens: int = SHORT_ANSWER_TOKENS
    sampled: bool = False
    narrow: bool = False  # sample from the likeliest tokens only
    forced: bool = False  # go on past the end token


Probes = Sequence[Probe | Chat]


class NoAnswer(Exception):
    """One of these requests, which were sent together, got no answer."""

    def __init__(self, probes: Probes, record: AuditRecord) -> None:
        self.probes, self.record = probes, record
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
    return NoAnswer(probes, record) if server_fault(record) else Declined(probes, record)


class Asker:
    """Asks probes, each only once, and keeps their records in the order of asking."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.check = lab, ""  # a record names the check that first asked for it
        # By the probe and its `again`, or by the batch and the place in it.
        self.records: dict[tuple[Probe | Chat | str, int], AuditRecord] = {}
        self.others: list[Any] = []  # the records of rounds and of logprobs, each with its check
        self.story_room = THINKING_ROOM  # for thinking, until a first story has shown its length
        # A seed of its own keeps these prompts apart from the needle stage's, which are cached.
        own = {"task": "single", "seed": lab.run.seed + 1}
        self.labs = {style: lab.at({"needle": own | {"style": style}}) for style in stream.PATHS}

    @cached_property
    def _wording(self) -> str:
        settings = NeedleSettings.of(self.lab.profile)
        return files.digest(settings.language, needle.filler_of(settings, 0)[1])

    def ask(self, probe: Probe | Chat, again: int = 0) -> AuditRecord:
        """Ask one probe alone. With another `again`, the same prompt is sent once more."""

        def send(endpoint: Endpoint) -> Json:
            return self.request(probe).ask(self.lab, endpoint) | self._about(probe, 1)

        if (probe, again) not in self.records:
            question = {"probe": asdict(probe), "again": again, "wording": self._wording}
            self.records[probe, again] = self.lab.measure("audit", question, send, recover=False)
        record = self.records[probe, again]
        if record["outcome"] in UNANSWERED:
            raise no_answer([probe], record)
        return record

    def together(self, probes: Probes, *, overlapping: bool = False) -> list[AuditRecord]:
        """Send these probes at once. If that is interrupted, all are asked again.

        With `overlapping` they must have been in flight together, or `NoLoad` is raised.
        """

        def send(endpoint: Endpoint) -> Json:
            head = {"kind": "audit", "batch": uuid.uuid4().hex[:12], "start": endpoint.start}
            heads = [head | self.lab.labels | self._about(probe, len(probes)) for probe in probes]
            requests = [self.request(probe) for probe in probes]
            records, held = send_together(self.lab, endpoint, requests, heads)
            worst = max(records, key=lambda r: (server_fault(r), bool(r["error"]), r["seconds"]))
            state = {name: worst.get(name) for name in ("error", "http_status", "seconds")}
            outcome = worst["outcome"] if worst["outcome"] in UNANSWERED else "done"
            # A garbled reply is evidence whether or not the requests met.
            held = held or not overlapping or any("flaw" in record for record in records)
            return {"batch": head["batch"], "outcome": outcome, "load_held": held, **state}

        question = {"probes": files.digest(list(map(asdict, probes)), self._wording)}
        whole = self.under_load("audit_round", question, send)
        records = [r for r in self.lab.run.records.of("audit") if r.get("batch") == whole["batch"]]
        records.sort(key=lambda record: record["index"])
        self.records |= {(whole["batch"], record["index"]): record for record in records}
        if whole["outcome"] in UNANSWERED:
            raise no_answer(probes, whole)
        if not background.held(whole):
            raise NoLoad
        return records

    def under_load(self, kind: str, question: Json, send: Callable[[Endpoint], Json]) -> Any:
        """A question's record. It is asked a few times more while its load does not hold."""
        for _ in range(LOAD_TRIES):
            record = self.lab.measure(kind, question, send, valid=background.held, recover=False)
            if background.held(record) or record["outcome"] in UNANSWERED:
                break
        self.others.append(record | {"check": self.check})
        return record

    def _about(self, probe: Probe | Chat, streams: int) -> Json:
        tokens = probe.tokens if isinstance(probe, Probe) else 0
        about = {"check": self.check, "streams": streams, "target_tokens": tokens}
        return about | {"probe": asdict(probe)}

    def request(self, probe: Probe | Chat) -> Request:
        """Make the request. The same probe always gives the same one."""
        rng = Random(f"{self.lab.run.seed} {probe}")
        options: Json = {"temperature": 0, "max_tokens": probe.output_tokens}
        if probe.sampled:
            options |= {"temperature": TEMPERATURE, "top_p": TOP_P}
        if isinstance(probe, Probe):
            return self._request(probe, options, rng)
        fields, key = chats.draw(probe, rng)
        return Request(
            path="/v1/chat/completions",
            body=fields | options | {TEMPLATE: {"thinking": probe.thinking}},
            key=key,
            streamed=probe.streamed,
            reasons=probe.reasons,
            held_to_format=probe.held_to_format,
            must_call=probe.must_call,
        )

    def _request(self, probe: Probe, options: Json, rng: Random) -> Request:
        if probe.tokens:
            prompt, key = self._needle(probe, rng)
        else:
            asks = WORDS["long" if probe.output_tokens > SHORT_ANSWER_TOKENS else "short"]
            topic = WORDS["topics"][probe.words % len(WORDS["topics"])]
            prompt, key = f"{rng.randrange(10**6)}. {asks[probe.style].format(topic)}", None
        # A seed lets a reply be replayed. But it takes vLLM off its usual sampling kernel.
        if probe.sampled and probe.serial % 2 == 0:
            options["seed"] = rng.randrange(10**9)
        options |= {"top_k": TOP_K} if probe.narrow else {}
        options |= {"ignore_eos": True} if probe.forced else {}
        # Thinking would use up a story's tokens, and leave no text to judge.
        blank = Endpoint("", thinking=self.lab.profile.requests.thinking and bool(key))
        body = {k: v for k, v in blank.body(prompt, probe.style).items() if k != "model"}
        path: Any = stream.PATHS[probe.style]
        is_short_story = not key and probe.output_tokens <= SHORT_ANSWER_TOKENS
        room = self.story_room if is_short_story else THINKING_ROOM
        return Request(
            path=path, body=body | options, key=key, prompt_tokens=probe.tokens, room=room
        )

    def _needle(self, probe: Probe, rng: Random) -> tuple[str, str]:
        """A needle's prompt and key. With the needle in the middle, its count is exact.

        Neighbouring counts pad one prompt, since without /tokenize each count costs a prefill.
        """
        lab = self.labs[probe.style]
        base_tokens = (probe.tokens + 2) // 8 * 8 - 2 + min(probe.extra, 0)
        trial = needle.Trial(base_tokens, probe.depth, base_tokens + probe.words)
        base, task, missing = needle.prompt(lab, trial), needle.task_of(lab, trial), 0
        if probe.depth == MIDDLE:
            with contextlib.suppress(Unanswered, TooLong):  # the request itself will say why
                missing = probe.tokens + probe.extra - lab.count(base, probe.style)
        is_truncated = missing >= 32 + base_tokens // 50  # the server counted only a part of it
        padding = rng.choices(self._padding(probe.style), k=0 if is_truncated else missing)
        number = 37 * probe.serial + 11 * probe.tokens + int(10 * probe.depth) + lab.run.seed
        key = re.sub(r"\d+", str(1000 + number % 9000), task.keys[0])
        heading = re.sub(r"\d+", str(rng.randrange(10**5, 10**6)), task.heading)
        rest = base.removeprefix(task.heading).replace(task.keys[0], key)
        return heading + "".join(padding) + rest, key

    def _padding(self, style: str) -> list[str]:
        """Pieces of text that each add one token."""

        def count(pieces: list[str]) -> int:
            return self.lab.count(f"Notes:{''.join(pieces)} Today", style)

        for pieces in WORDS["padding"]:
            if count(2 * pieces) - count([]) == 2 * len(pieces):
                return list(pieces)
        return list(WORDS["padding"][0])


def send_together(
    lab: Lab, endpoint: Endpoint, requests: list[Request], heads: list[Json]
) -> tuple[list[AuditRecord], bool]:
    """Send requests of one style at once, and say whether they were in flight together.

    They are streamed unless they say otherwise. Each record is stored as it ends, with its head.
    """
    keys, records = {request.key for request in requests}, dict[int, AuditRecord]()

    def keep(index: int, reply: Reply) -> None:
        is_foreign = any(key in reply.text for key in keys - {requests[index].key} if key)
        judged = requests[index].judged(lab, reply, form.Flaw(FOREIGN, 0) if is_foreign else None)
        records[index] = lab.backend.store(heads[index] | {"index": index} | judged)

    def ask_whole(index: int) -> tuple[float, float]:
        reply = requests[index].send(endpoint)
        ended = time.perf_counter()
        keep(index, reply)
        return ended - reply.seconds, ended

    if requests[0].streamed is False:
        with ThreadPoolExecutor(min(len(requests), 256)) as pool:
            spans = list(pool.map(ask_whole, range(len(requests))))
    else:
        payloads = [request.payload(endpoint) for request in requests]
        replies = stream.send(endpoint, payloads, requests[0].style, keep=keep)
        spans = [(reply.opened, reply.sent + reply.seconds) for reply in replies]
    held = most_at_once(spans) >= OVERLAPPING_SHARE * len(requests)
    return [records[index] for index in range(len(requests))], held


def most_at_once(spans: list[tuple[float, float]]) -> int:
    """The most of these spans of time that share a moment."""
    changes = [(start, -1) for start, _ in spans] + [(end, 1) for _, end in spans]
    return -min(itertools.accumulate(change for _, change in sorted(changes)))
