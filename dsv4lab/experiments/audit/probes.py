"""The audit's requests: how each is made, sent and judged."""

import contextlib
import re
import uuid
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from random import Random
from typing import Any, Literal

import pydantic

from dsv4lab import files
from dsv4lab.client import form, stream
from dsv4lab.client.endpoint import Unanswered
from dsv4lab.client.reply import REFUSED, Reply
from dsv4lab.conclusion import clip
from dsv4lab.errors import TooLong
from dsv4lab.experiments import Endpoint, Json, Lab, needle
from dsv4lab.records import UNANSWERED, AuditRecord

TEXT = files.data_beside(__file__, "sentences.yaml")
WORDS = files.data_beside(__file__, "prompts.yaml")
MIDDLE = 0.5  # a needle here moves with the prompt's length, so it meets every alignment
FOREIGN = "the key of another request"
TEMPERATURE, TOP_P, TOP_K = 1.0, 0.95, 20
SHORT_ANSWER_TOKENS = 48
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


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


class Request(pydantic.BaseModel):
    """A request as it is sent, and what its reply is judged by."""

    path: Literal["/v1/chat/completions", "/v1/completions"]
    body: Json
    key: str | None = None
    prompt_tokens: int = 0

    @property
    def style(self) -> str:
        return next(style for style, path in stream.PATHS.items() if path == self.path)

    @property
    def prompt(self) -> str:
        return str(self.body.get("prompt") or self.body["messages"][0]["content"])

    @pydantic.field_validator("body")
    @classmethod
    def _can_be_sent(cls, body: Json) -> Json:
        match body:
            case {"max_tokens": int(), "prompt": str()}:
                return body
            case {"max_tokens": int(), "messages": [{"content": str()}]}:
                return body
        raise ValueError("it needs max_tokens, and a prompt or one message")

    def fitted(self, endpoint: Endpoint) -> Endpoint:
        """The endpoint, set to read a reply as thinking only if this request asks for that."""
        thinks = bool(files.section(self.body, "chat_template_kwargs").get("thinking"))
        return endpoint if endpoint.thinking == thinks else replace(endpoint, thinking=thinks)

    def ask(self, lab: Lab, endpoint: Endpoint) -> Json:
        """Send it alone, and judge the reply."""
        rest = {k: v for k, v in self.body.items() if k not in ("model", "prompt", "messages")}
        endpoint = self.fitted(endpoint)
        reply = endpoint.ask(self.prompt, rest["max_tokens"], self.style, extra_body=rest)
        return self.judged(lab, reply, set())

    def judged(self, lab: Lab, reply: Reply, other_keys: set[str | None]) -> Json:
        """The keys of its record. A story passes by its form alone."""
        if self.key:
            reply = reply.unless_truncated(self.prompt_tokens)
            reply = needle.inspected(lab, reply, self.prompt, self.key, self.style)
            if any(key in reply.text for key in other_keys - {self.key} if key):
                reply = replace(reply, flaw=form.Flaw(FOREIGN, 0))
            outcome = needle.judge(reply, [self.key])
        else:
            model: form.Model = "any" if self.body.get("temperature") else "weak"
            reply = reply.inspected(self.prompt, model, copies=True)
            if self.body.get("ignore_eos") and not reply.failure:  # only a loop can tell anything
                reply = replace(reply, flaw=form.first_loop(reply.text or reply.reasoning))
            outcome = "wrong" if reply.flaw else "pass"
        record = reply.record(outcome) | {"key": self.key}
        if flaw := reply.flaw:
            text = reply.text if reply.text.strip() else reply.reasoning
            share = flaw.at / max(len(text), 1)
            record["flaw_token"] = round(share * (reply.completion_tokens or len(text) / 4))
            record["rambles"] = flaw.kind == form.LOOP and not form.first_loop(text, "weak")
            record["flaw_text"] = form.around(text, flaw)
        return record


class NoAnswer(Exception):
    """One of these requests, which were sent together, got no answer."""

    def __init__(self, probes: list[Probe], record: AuditRecord) -> None:
        self.probes, self.record = probes, record
        self.reason = clip(str(record["error"]), 200)


class Refused(NoAnswer):
    """The server does not offer what was asked."""


def _require_answer(probes: list[Probe], record: AuditRecord) -> None:
    if record["outcome"] in UNANSWERED:
        raise (Refused if record["http_status"] in REFUSED else NoAnswer)(probes, record)


class Asker:
    """Asks probes, each only once, and keeps their records in the order of asking."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.check = lab, ""  # a record names the check that first asked for it
        self.records: dict[object, AuditRecord] = {}
        # A seed of its own keeps these prompts apart from the needle stage's, which are cached.
        own = {"task": "single", "seed": lab.run.seed + 1}
        self.labs = {style: lab.at({"needle": own | {"style": style}}) for style in stream.PATHS}

    @cached_property
    def _wording(self) -> str:
        settings = self.lab.profile.needle
        return files.digest(settings.language, needle.filler_of(settings, 0)[1])

    def ask(self, probe: Probe, again: int = 0) -> AuditRecord:
        """Ask one probe alone. With another `again`, the same prompt is sent once more."""

        def send(endpoint: Endpoint) -> Json:
            return self.request(probe).ask(self.lab, endpoint) | self._about(probe, 1)

        if (probe, again) not in self.records:
            question = {"probe": asdict(probe), "again": again, "wording": self._wording}
            self.records[probe, again] = self.lab.measure("audit", question, send, recover=False)
        _require_answer([probe], self.records[probe, again])
        return self.records[probe, again]

    def together(self, probes: list[Probe]) -> list[AuditRecord]:
        """Stream these probes at once. If that is interrupted, all are asked again."""

        def send(endpoint: Endpoint) -> Json:
            head = {"kind": "audit", "batch": uuid.uuid4().hex[:12], "start": endpoint.start}
            heads = [head | self.lab.labels | self._about(probe, len(probes)) for probe in probes]
            records = send_together(self.lab, endpoint, list(map(self.request, probes)), heads)
            worst = max(records, key=lambda r: (r["outcome"] in UNANSWERED, r["seconds"]))
            state = {name: worst.get(name) for name in ("error", "http_status", "seconds")}
            outcome = worst["outcome"] if worst["outcome"] in UNANSWERED else "done"
            return {"batch": head["batch"], "outcome": outcome, **state}

        question = {"probes": files.digest(list(map(asdict, probes)), self._wording)}
        whole = self.lab.measure("audit_round", question, send, recover=False)
        records = [r for r in self.lab.run.records.of("audit") if r.get("batch") == whole["batch"]]
        records.sort(key=lambda record: record["index"])
        self.records |= {(whole["batch"], record["index"]): record for record in records}
        _require_answer(probes, whole)
        return records

    def _about(self, probe: Probe, streams: int) -> Json:
        about = {"check": self.check, "streams": streams, "target_tokens": probe.tokens}
        return about | {"probe": asdict(probe)}

    def request(self, probe: Probe) -> Request:
        """Make the request. The same probe always gives the same one."""
        rng = Random(f"{self.lab.run.seed} {probe}")
        options: Json = {"temperature": 0, "max_tokens": probe.output_tokens}
        if probe.tokens:
            prompt, key = self._needle(probe, rng)
        else:
            asks = WORDS["long" if probe.output_tokens > SHORT_ANSWER_TOKENS else "short"]
            topic = WORDS["topics"][probe.words % len(WORDS["topics"])]
            prompt, key = f"{rng.randrange(10**6)}. {asks[probe.style].format(topic)}", None
        if probe.sampled:
            options |= {"temperature": TEMPERATURE, "top_p": TOP_P}
            # A seed lets a reply be replayed. But it takes vLLM off its usual sampling kernel.
            options |= {} if probe.serial % 2 else {"seed": rng.randrange(10**9)}
        options |= {"top_k": TOP_K} if probe.narrow else {}
        options |= {"ignore_eos": True} if probe.forced else {}
        # Thinking would use up a story's tokens, and leave no text to judge.
        blank = Endpoint("", thinking=self.lab.profile.requests.thinking and bool(key))
        body = {k: v for k, v in blank.body(prompt, probe.style).items() if k != "model"}
        path: Any = stream.PATHS[probe.style]
        return Request(path=path, body=body | options, key=key, prompt_tokens=probe.tokens)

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
) -> list[AuditRecord]:
    """Stream requests of one style at once. Each record is stored as it ends, with its head."""
    keys, records = {request.key for request in requests}, dict[int, AuditRecord]()

    def keep(index: int, reply: Reply) -> None:
        judged = requests[index].judged(lab, reply, keys)
        records[index] = lab.backend.store(heads[index] | {"index": index} | judged)

    payloads = [
        stream.encode(
            r.fitted(endpoint),
            r.prompt,
            r.style,
            **{k: v for k, v in r.body.items() if k != "prompt"},
        )
        for r in requests
    ]
    stream.send(requests[0].fitted(endpoint), payloads, requests[0].style, keep=keep)
    return [records[index] for index in range(len(requests))]
