"""An OpenAI-compatible server, and one request to it.

    endpoint = connect("http://localhost:8000")
    reply = endpoint.ask("What is the capital of France?", max_tokens=16)
    reply.text  # "Paris." If no answer came, `reply.failure` and `reply.error` say why

The reply is read whole. For one that is streamed and timed, see stream.py.
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import httpx2

from dsv4lab.base.files import Json, section
from dsv4lab.base.typed.values import MAX_SECONDS
from dsv4lab.client import transport
from dsv4lab.client.dialect import TEMPLATE, THINKING_ROOM, Attempt, Dialect
from dsv4lab.client.reply import Reply, error_text
from dsv4lab.errors import BadInput, Failed, TooLong, suggest
from dsv4lab.profile.fields import base_url

Prompt = str | list[Json]  # text, or messages
PATHS = {"chat": "/v1/chat/completions", "completion": "/v1/completions"}  # by style
LISTING_TIMEOUT_S = 30
TOKENIZE_TIMEOUT_S = 120
METRICS_TIMEOUT_S = 10
NO_SUCH_ROUTE = (404, 405, 501)  # after any other failure, the route is tried again


class Unanswered(Failed):
    """A request that an experiment depends on got no answer."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.record = reply.record()


def _secret() -> str:
    secret = os.environ.get("VLLM_API_KEY", "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise BadInput(
            "VLLM_API_KEY holds a character that is not plain ASCII, such as a curly quote."
        )
    return secret


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str = ""
    max_model_len: int | None = None
    timeout_s: float = 3600
    thinking: bool = False
    start: str = ""  # tells one start of a server from the next
    other_models: tuple[str, ...] = ()  # that the server lists too, where none was named
    dialect: Dialect = field(default_factory=Dialect, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.timeout_s <= MAX_SECONDS:
            limits = f"over 0 and at most {MAX_SECONDS:,.0f} seconds"
            raise BadInput(f"A timeout must be {limits}, not {self.timeout_s}.")

    @property
    def headers(self) -> dict[str, str]:
        secret = _secret()
        return {"Authorization": f"Bearer {secret}"} if secret else {}

    @cached_property
    def http(self) -> httpx2.Client:
        return transport.client(self.url, self.headers)

    def models(self) -> list[Json]:
        try:
            timeout_s = min(self.timeout_s, LISTING_TIMEOUT_S)
            response = self.http.get(f"{self.url}/v1/models", timeout=timeout_s)
        except httpx2.HTTPError as error:
            raise Failed(f"No answer from {self.url}/v1/models: {error}.") from None
        if response.status_code != 200:
            hint = " Export its key as VLLM_API_KEY." if response.status_code in (401, 403) else ""
            raise Failed(f"{self.url}/v1/models answered HTTP {response.status_code}.{hint}")
        try:
            return [{**card, "id": str(card["id"])} for card in response.json()["data"]]
        except (ValueError, KeyError, TypeError):
            raise Failed(f"{self.url}/v1/models did not answer with a list of models.") from None

    def body(self, prompt: Prompt, style: str) -> Json:
        """The part of a request that decides what the model sees."""
        if style == "completion":
            return {"model": self.model, "prompt": prompt}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # Whether DeepSeek-V4 thinks by default differs between vLLM versions, so we always say.
        kwargs = {"thinking": self.thinking}
        return {"model": self.model, "messages": messages, TEMPLATE: kwargs}

    def attempt(
        self, prompt: Prompt, style: str, fields: Json, optional: Json, room: int
    ) -> Attempt:
        """A request with these `fields`, and with the `optional` ones if the server takes them.

        `room` is added to max_tokens on a server that thinks although it is told not to.
        """
        base = self.body(prompt, style)
        body = base | optional | fields
        if TEMPLATE in base:
            body[TEMPLATE] = base[TEMPLATE] | optional.get(TEMPLATE, {}) | fields.get(TEMPLATE, {})
        droppable = dict.fromkeys(name for name in (TEMPLATE, *optional) if name not in fields)
        return Attempt(self.dialect, body, droppable, room)

    def ask(
        self,
        prompt: Prompt,
        max_tokens: int,
        style: str = "chat",
        *,
        extra_body: Json | None = None,
        optional: Json | None = None,
        room: int = THINKING_ROOM,
        **more: Any,
    ) -> Reply:
        """Send one request, greedy by default. A failure is returned as a reply, not raised.

        `attempt` explains `optional` and `room`. Every other field is sent as it is given.
        """
        fields = {"max_tokens": max_tokens, "temperature": 0} | more | (extra_body or {})
        attempt = self.attempt(prompt, style, fields, optional or {}, room)
        reply = self.send(attempt.body())
        while attempt.again(reply, self.send):
            reply = self.send(attempt.body()).in_place_of(reply)
        return reply.after_thinking() if attempt.thinks else reply

    def send(self, body: Json) -> Reply:
        """Send a request's body as it is."""
        url = self.url + PATHS["chat" if "messages" in body else "completion"]
        # Like OpenAI's own client, it always names a secret.
        headers = {"Accept": "application/json", "Authorization": "Bearer none", **self.headers}
        started = time.perf_counter()
        try:
            response = self.http.post(url, json=body, headers=headers, timeout=self.timeout_s)
        except httpx2.TimeoutException:
            reply = Reply(failure="timeout", error=f"no answer within {self.timeout_s:g} s")
        except (httpx2.HTTPError, OSError) as error:
            reply = Reply(failure="error", error=str(error) or type(error).__name__)
        else:
            if response.is_success:
                reply = Reply.from_body(response.content, quotes_tags=self._asks_about_tags(body))
                started = transport.sent_at(response)
            else:
                message = error_text(response.content)
                reply = Reply(failure="error", status=response.status_code, error=message)
        return replace(reply, seconds=round(time.perf_counter() - started, 4))

    def _asks_about_tags(self, body: Json) -> bool:
        """Whether a </think> in the reply would be a quote from the question, and end nothing."""
        thinks = section(body, TEMPLATE).get("thinking") or self.dialect.thinks_anyway
        last_turn = body["messages"][-1] if body.get("messages") else ""
        return not thinks and "think>" in str(last_turn)

    def _route(self, path: str, timeout_s: float, body: Json | None = None) -> str:
        """The answer of a route that not every server has. Empty if it gives none."""
        if path in self.dialect.missing_routes:
            return ""
        method = "POST" if body else "GET"
        try:
            response = self.http.request(method, self.url + path, json=body, timeout=timeout_s)
        except httpx2.HTTPError:
            return ""
        if response.status_code in NO_SUCH_ROUTE:
            self.dialect.missing_routes.add(path)
        return response.text if response.status_code == 200 else ""

    def count(self, prompt: str, style: str) -> int:
        """The prompt's tokens as the server counts them: /tokenize, or else a one-token request."""
        body = self.attempt(prompt, style, {}, {}, room=0).body()
        with contextlib.suppress(ValueError, KeyError, TypeError):
            answer = self._route("/tokenize", min(self.timeout_s, TOKENIZE_TIMEOUT_S), body)
            return int(json.loads(answer)["count"])
        reply = self.ask(prompt, 1, style)
        if reply.prompt_tokens is None:
            cause = reply.problem or "it has no /tokenize and reports no usage"
            message = f"Cannot count tokens through {self.url}: {cause}"
            if reply.status in (400, 413):
                raise TooLong(message)
            raise Unanswered(message, reply) if reply.failure else Failed(message)
        return reply.prompt_tokens

    def metrics(self) -> str:
        """The text of /metrics. Empty where the server has none."""
        return self._route("/metrics", METRICS_TIMEOUT_S)

    def unhealthy(self, deadline_s: float) -> str | None:
        """Ask for one token, and say why none came. A dead engine still lists its model."""
        probe = replace(self, timeout_s=deadline_s)
        reply = probe.ask("What is the capital of France?", 1)
        if reply.status == 400:  # a base model has no chat template
            reply = probe.ask("The capital of France is", 1, "completion")
        generated = reply.completion_tokens or reply.text or reply.reasoning
        if reply.problem:
            return reply.problem
        return None if generated else "the reply held no token"


def connect(url: str, model: str | None = None, **settings: Any) -> Endpoint:
    """Connect to `url`, with or without /v1. The model and its limit come from /v1/models."""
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
    others = () if model else tuple(cards)[1:]
    return replace(endpoint, model=card["id"], max_model_len=limit, other_models=others)
