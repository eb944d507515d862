"""An OpenAI-compatible server, asked through the openai client as users' programs would."""

import contextlib
import ipaddress
import json
import os
import time
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import httpx2

from dsv4lab.base.files import Json, section
from dsv4lab.base.typed.values import MAX_SECONDS
from dsv4lab.client.dialect import TEMPLATE, THINKING_ROOM, Attempt, Dialect
from dsv4lab.client.reply import Reply, error_text
from dsv4lab.errors import BadInput, Failed, TooLong, suggest
from dsv4lab.profile.fields import base_url

Prompt = str | list[Json]  # text, or messages
MAX_REPLY_BYTES = 16 << 20
MOST_RETRIES, LONGEST_WAIT_S = 5, 120  # for one request to a busy server
LISTING_TIMEOUT_S = 30
NO_SUCH_ROUTE = (404, 405, 501)  # any other failure may pass


def is_local(url: str) -> bool:
    """Whether the address is this machine's. A request to it must not go through a proxy."""
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def pause_s(
    status: int | None, retry_after: str, earlier: list[float], limit_s: float
) -> float | None:
    """How long a busy server wants us to wait, after these earlier pauses. None is to give up."""
    given = retry_after.strip()
    if status not in (429, 503) or not given or len(earlier) >= MOST_RETRIES:
        return None
    wanted = 1.0
    with contextlib.suppress(ValueError, OverflowError):
        is_date = given[:1].isalpha()
        wanted = parsedate_to_datetime(given).timestamp() - time.time() if is_date else float(given)
    return max(wanted, 0.0) if sum(earlier) + wanted <= min(limit_s, LONGEST_WAIT_S) else None


class Unanswered(Failed):
    """A request that an experiment depends on got no answer."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.record = reply.record()


def _api_key() -> str:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        fault = "a character that is not plain ASCII, such as a curly quote"
        raise BadInput(f"VLLM_API_KEY holds {fault}.")
    return key


def _start_clock(request: httpx2.Request) -> None:
    request.extensions["sent"] = time.perf_counter()


def _read_within_limits(response: Any) -> None:
    """Read the whole reply, with a deadline and a size limit. httpx only times each single read."""
    request, content = response.request, bytearray()
    echo_bytes = 8 * len(request.content) if request.url.path.endswith("/tokenize") else 0
    limit_bytes = MAX_REPLY_BYTES + echo_bytes
    deadline = request.extensions["sent"] + request.extensions["timeout"]["read"]
    with contextlib.closing(response.stream) as chunks:
        for chunk in chunks:
            content += chunk
            if len(content) > limit_bytes:
                raise httpx2.ReadError(f"the reply is over the limit of {limit_bytes:,} bytes")
            if time.perf_counter() > deadline:
                raise httpx2.ReadTimeout("the reply did not end in time")
    response.stream = httpx2.ByteStream(bytes(content))


class _PatientClient(httpx2.Client):
    """Waits when the server says that it is busy, and asks again."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        pauses, limit_s = list[float](), request.extensions["timeout"]["read"]
        while True:
            response = super().send(request, **options)
            after = response.headers.get("Retry-After", "")
            if (pause := pause_s(response.status_code, after, pauses, limit_s)) is None:
                return response
            response.close()
            pauses.append(pause)
            time.sleep(pause)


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
        return {"Authorization": f"Bearer {key}"} if (key := _api_key()) else {}

    @cached_property
    def http(self) -> httpx2.Client:
        hooks: Json = {"request": [_start_clock], "response": [_read_within_limits]}
        return _PatientClient(
            trust_env=not is_local(self.url),
            headers={**self.headers, "Accept-Encoding": "identity"},
            event_hooks=hooks,
            # A connection that the server closes just as it is reused would lose a request.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    @cached_property
    def client(self) -> Any:
        import openai

        url, key = f"{self.url}/v1", _api_key() or "none"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=self.http)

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
        ours = self.body(prompt, style)
        body = ours | optional | fields
        if TEMPLATE in ours:
            body[TEMPLATE] = ours[TEMPLATE] | optional.get(TEMPLATE, {}) | fields.get(TEMPLATE, {})
        names = dict.fromkeys(name for name in (TEMPLATE, *optional) if name not in fields)
        return Attempt(self.dialect, body, names, room)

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
        import openai

        api = self.client.chat.completions if "messages" in body else self.client.completions
        main = {name: body[name] for name in ("model", "messages", "prompt") if name in body}
        rest = {name: value for name, value in body.items() if name not in main}
        thinks = section(body, "chat_template_kwargs").get("thinking") or self.dialect.thinks_anyway
        last_turn = body["messages"][-1] if body.get("messages") else ""
        quotes_tags = not thinks and "think>" in str(last_turn)
        started = time.perf_counter()
        try:
            response = api.with_raw_response.create(**main, extra_body=rest, timeout=self.timeout_s)
            reply = Reply.from_body(response.http_response.content, quotes_tags=quotes_tags)
            started = response.http_request.extensions["sent"]  # a wait is no part of its time
        except (openai.APITimeoutError, httpx2.TimeoutException):
            reply = Reply(failure="timeout", error=f"no answer within {self.timeout_s:g} s")
        except openai.APIStatusError as error:
            message = error_text(error.response.content)
            reply = Reply(failure="error", status=error.status_code, error=message)
        except (openai.APIError, httpx2.HTTPError) as error:
            reply = Reply(failure="error", error=str(error.__cause__ or error))
        return replace(reply, seconds=round(time.perf_counter() - started, 4))

    def _route(self, path: str, timeout_s: float, body: Json | None = None) -> str:
        """What a route answers that not every server has. Empty if it does not answer."""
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
            return int(
                json.loads(self._route("/tokenize", min(self.timeout_s, 120), body))["count"]
            )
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
        return self._route("/metrics", 10)

    def unhealthy(self, deadline_s: float) -> str | None:
        """Ask for one token, and say why none came. A dead engine still lists its model."""
        probe = replace(self, timeout_s=deadline_s)
        reply = probe.ask("What is the capital of France?", 1)
        if reply.status == 400:  # a base model has no chat template
            reply = probe.ask("The capital of France is", 1, "completion")
        generated = reply.completion_tokens or reply.text or reply.reasoning
        return reply.problem or (None if generated else "the reply held no token")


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
