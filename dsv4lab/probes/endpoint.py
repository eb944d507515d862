"""An OpenAI-compatible server, asked through the openai client as users' programs would."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import httpx2

from dsv4lab.errors import BadInput, Failed, suggest
from dsv4lab.files import Json
from dsv4lab.probes.reply import MAX_REPLY_BYTES, Reply, error_text, is_local
from dsv4lab.profile.fields import base_url

if TYPE_CHECKING:
    import openai

LISTING_TIMEOUT_S = 30


class TooLong(Failed):
    """The server refused a prompt, as it does one over its limit."""


class Unanswered(Failed):
    """A request that a probe depends on got no answer."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.reply = reply


class _Bounded(httpx2.SyncByteStream):
    """The client's own timeout is for each read, so a reply that trickles would never end."""

    def __init__(self, stream: Any, deadline: float, limit_bytes: int) -> None:
        self.stream, self.deadline, self.limit_bytes = stream, deadline, limit_bytes

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for chunk in self.stream:
            size += len(chunk)
            if size > self.limit_bytes:
                raise httpx2.ReadError(f"the reply is over the limit of {self.limit_bytes:,} bytes")
            if time.monotonic() > self.deadline:
                raise httpx2.ReadTimeout("the reply did not end in time")
            yield chunk

    def close(self) -> None:
        self.stream.close()


def _key() -> str:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInput(
            "VLLM_API_KEY holds a character that is not plain ASCII, such as a curly quote."
        )
    return key


def _start_clock(request: httpx2.Request) -> None:
    request.extensions["deadline"] = time.monotonic() + request.extensions["timeout"]["read"]


def _bound(response: httpx2.Response) -> None:
    request = response.request
    echo_bytes = 8 * len(request.content) if request.url.path.endswith("/tokenize") else 0
    limit_bytes = MAX_REPLY_BYTES + echo_bytes
    response.stream = _Bounded(response.stream, request.extensions["deadline"], limit_bytes)


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str = ""
    max_model_len: int | None = None
    timeout_s: float = 3600
    thinking: bool = False
    start: str = ""  # tells one start of a server from the next
    lacks: set[str] = field(default_factory=set, compare=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if (key := _key()) else {}

    @cached_property
    def http(self) -> httpx2.Client:
        return httpx2.Client(
            trust_env=not is_local(self.url),
            headers={**self.headers, "Accept-Encoding": "identity"},
            event_hooks={"request": [_start_clock], "response": [_bound]},
            # A connection that the server closes just as it is reused would lose a request.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    @cached_property
    def client(self) -> openai.OpenAI:
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=_key() or "none",
            max_retries=0,
            http_client=self.http,
        )

    def models(self) -> list[Json]:
        try:
            timeout_s = min(self.timeout_s, LISTING_TIMEOUT_S)
            response = self.http.get(f"{self.url}/v1/models", timeout=timeout_s)
        except httpx2.HTTPError as error:
            raise Failed(f"No answer from {self.url}/v1/models: {error}.") from None
        if response.status_code != 200:
            hint = " Export its key as VLLM_API_KEY." * (response.status_code in (401, 403))
            raise Failed(f"{self.url}/v1/models answered HTTP {response.status_code}.{hint}")
        try:
            return [{**card, "id": str(card["id"])} for card in response.json()["data"]]
        except (ValueError, KeyError, TypeError):
            raise Failed(f"{self.url}/v1/models did not answer with a list of models.") from None

    def body(self, prompt: str | list[Json], style: str) -> Json:
        """The part of a request that decides what the model sees."""
        if style == "completion":
            return {"model": self.model, "prompt": prompt}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # Whether DeepSeek-V4 thinks by default differs between vLLM versions, so we always say.
        kwargs = {"thinking": self.thinking}
        return {"model": self.model, "messages": messages, "chat_template_kwargs": kwargs}

    def ask(
        self, prompt: str | list[Json], max_tokens: int, style: str = "chat", **more: Any
    ) -> Reply:
        """One greedy request. A failure is a reply too."""
        import openai

        body = self.body(prompt, style)
        extra = dict(more.pop("extra_body", {}))
        if style == "chat":
            extra["chat_template_kwargs"] = body.pop("chat_template_kwargs")
        api = self.client.chat.completions if style == "chat" else self.client.completions
        create: Any = api.with_raw_response.create
        started = time.perf_counter()
        try:
            options = {"max_tokens": max_tokens, "temperature": 0, "timeout": self.timeout_s}
            response = create(**body, **options | more, extra_body=extra)
            reply = Reply.from_body(response.http_response.content)
            reply = reply.after_thinking() if self.thinking and style == "chat" else reply
        except (openai.APITimeoutError, httpx2.TimeoutException):
            reply = Reply(failure="timeout", error=f"no answer within {self.timeout_s:g} s")
        except openai.APIStatusError as error:
            message = error_text(error.response.content)
            reply = Reply(failure="error", status=error.status_code, error=message)
        except (openai.APIError, httpx2.HTTPError) as error:
            reply = Reply(failure="error", error=str(error.__cause__ or error))
        return replace(reply, seconds=round(time.perf_counter() - started, 4))

    def count(self, prompt: str, style: str) -> int:
        """The prompt's tokens as the server counts them: /tokenize, or else a one-token request."""
        if "tokenize" not in self.lacks:
            try:
                url, body = f"{self.url}/tokenize", self.body(prompt, style)
                response = self.http.post(url, json=body, timeout=min(self.timeout_s, 120))
                return int(response.raise_for_status().json()["count"])
            except (httpx2.HTTPError, ValueError, KeyError, TypeError):
                self.lacks.add("tokenize")
        reply = self.ask(prompt, 1, style)
        if reply.prompt_tokens is None:
            cause = reply.problem or "it has no /tokenize and reports no usage"
            message = f"Cannot count tokens through {self.url}: {cause}"
            if reply.status in (400, 413):
                raise TooLong(message)
            raise Unanswered(message, reply) if reply.failure else Failed(message)
        return reply.prompt_tokens

    def unhealthy(self, deadline_s: float) -> str | None:
        """Why no token came within the deadline. A dead engine's server still lists its model."""
        patient = replace(self, timeout_s=deadline_s)
        reply = patient.ask("What is the capital of France?", 1)
        if reply.status == 400:  # a base model has no chat template
            reply = patient.ask("The capital of France is", 1, "completion")
        generated = reply.completion_tokens or reply.text or reply.reasoning
        return reply.problem or (None if generated else "the reply held no token")


def connect(url: str, model: str | None = None, **settings: Any) -> Endpoint:
    """The server at `url`, with or without /v1. Its model and limit come from /v1/models."""
    try:
        endpoint = Endpoint(base_url(url), **settings)
    except ValueError as error:
        raise BadInput(f"{str(error)[0].upper()}{str(error)[1:]}.") from None
    cards = {card["id"]: card for card in endpoint.models()}
    if not cards:
        raise Failed(f"{endpoint.url} lists no model.")
    if model and model not in cards:
        listed = ", ".join(cards)
        raise BadInput(f"{endpoint.url} serves {listed}, not '{model}'.{suggest(model, cards)}")
    card = cards[model or next(iter(cards))]
    limit = card.get("max_model_len")
    limit = limit if isinstance(limit, int) else endpoint.max_model_len
    return replace(endpoint, model=card["id"], max_model_len=limit)
