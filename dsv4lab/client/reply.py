"""What came back from a request: how it is read, and what it says of the server."""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json, section
from dsv4lab.client import form
from dsv4lab.conclusion import clip
from dsv4lab.runs.records import UNANSWERED, Request

MAX_STORED_CHARS = 4000
# Why a reply ends: it is whole or out of tokens, or else the server gave up on it.
FINISHED = (None, "stop", "length", "tool_calls", "function_call", "eos", "eos_token")
ABORTED = ("abort", "error", "cancelled", "content_filter", "insufficient_system_resource")
THINKING_PARTS = ("thinking", "reasoning")
REFUSED = (400, 404, 405, 413, 422, 501)  # the server does not do what was asked
PASSING = (401, 403, 408, 429)  # temporary refusals, which say nothing of the request itself
CACHED_SHARE = 0.1  # a chat template's fixed opening may be cached without making a prompt warm


@dataclass(frozen=True)
class Reply:
    """What came back from one request, whole or streamed."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: Json | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    status: int | None = None
    failure: Literal["error", "timeout", "truncated"] | None = None
    error: str | None = None
    seconds: float = 0.0
    flaw: form.Flaw | None = None  # set by `inspected`

    @classmethod
    def from_body(cls, content: bytes, *, quotes_tags: bool = False) -> Self:
        """With `quotes_tags`, the question was about </think>, so that is a part of the answer."""
        try:
            body = json.loads(content)
            choice = body["choices"][0]
            if not choice.keys() & {"message", "text", "finish_reason"}:
                raise KeyError("message")
            message = choice.get("message") or {"content": choice.get("text")}
            text, reasoning = content_of(message)
            if not quotes_tags:
                text, reasoning = split_thinking(text, reasoning)
            reply = cls(
                text=text,
                reasoning=reasoning,
                tool_calls=list(message.get("tool_calls") or ()),
                logprobs=choice.get("logprobs"),
                finish_reason=choice.get("finish_reason"),
                status=200,
                **usage_of(body),
            )
            return reply.unless_aborted()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            why = f"not a completion: {error_text(content)}"
            return cls(failure="error", status=200, error=why)

    def unless_aborted(self) -> Self:
        """This reply as a failure, if the server gave up on it."""
        if self.failure or self.finish_reason in FINISHED:
            return self
        if self._has_content and self.finish_reason not in ABORTED:
            return self  # an unknown reason may be this server's word for "stop"
        error = f"the server ended it with {self.finish_reason!r}"
        return replace(self, failure="error", error=error)

    def unless_truncated(self, sent_tokens: int) -> Self:
        """This reply as a failure, if its usage shows that the server cut the prompt short."""
        if self.failure or self.prompt_tokens is None:
            return self
        read_tokens = self.prompt_tokens
        cached_tokens = self.cached_tokens or 0
        if cached_tokens > read_tokens:  # then the server counts these apart from the others
            read_tokens += cached_tokens
        if not read_tokens or read_tokens >= 0.98 * sent_tokens - 64:
            return self
        error = f"the server read {self.prompt_tokens:,} of about {sent_tokens:,} tokens"
        return replace(self, failure="truncated", error=error)

    def inspected(self, prompt: str, model: form.Model = "any", *, copies: bool = False) -> Self:
        """This reply, marked with its first flaw. `form.find` explains the arguments."""
        if self.failure:
            return self
        cut = self.finish_reason == "length"
        flaw = form.find(self.text, prompt, cut=cut, model=model, copies=copies)
        if not flaw and self.reasoning:
            flaw = form.in_reasoning(self.reasoning, prompt, cut)
        if self._has_content:
            return replace(self, flaw=flaw)

        # It gave no answer. That is a flaw, unless the tokens ran out before one could begin.
        was_cut_at_once = cut and 0 < (self.completion_tokens or 0) < 4
        if self.thought and not (cut or flaw):
            flaw = form.Flaw(form.UNFINISHED, len(self.reasoning))
        elif not (self.thought or was_cut_at_once):
            flaw = form.Flaw(form.EMPTY, 0)
        return replace(self, flaw=flaw)

    @property
    def _has_content(self) -> bool:
        return bool(self.text.strip() or self.tool_calls)

    @property
    def thought(self) -> bool:
        """Whether the model reasoned first. Some servers only count that, and do not show it."""
        return bool(self.reasoning.strip() or self.reasoning_tokens)

    def in_place_of(self, first: "Reply") -> Self:
        """This reply to a request that was sent again. Its own first try is no cache hit."""
        return self if first.failure else replace(self, cached_tokens=first.cached_tokens)

    @property
    def garbled(self) -> bool:
        """Whether a flaw makes the answer wrong. A reply cut off while thinking has no answer."""
        thinking = self.finish_reason == "length" and self.reasoning and not self.text.strip()
        return bool(self.flaw and not thinking)

    def after_thinking(self) -> Self:
        """Count unfinished text as thinking, since a template may open the thinking itself."""
        unfinished = self.finish_reason == "length" and not self.reasoning
        return replace(self, text="", reasoning=self.text) if unfinished else self

    @property
    def problem(self) -> str | None:
        """The error with its HTTP status, or None for a reply that did not fail."""
        if self.failure in UNANSWERED and self.status:
            return f"HTTP {self.status}: {self.error}"
        return self.error

    def record(self, outcome: str = "pass") -> Json:
        """The keys that a record gets from its reply. A failure overrides `outcome`."""
        record = {
            "outcome": self.failure or outcome,
            "answer": masked_for_a_cut(self.text)[:MAX_STORED_CHARS],
            "reasoning": masked_for_a_cut(self.reasoning)[-MAX_STORED_CHARS:],
            "finish_reason": self.finish_reason,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "cached_tokens": self.cached_tokens,
            "http_status": self.status,
            "error": self.error,
            "seconds": self.seconds,
        }
        if self.flaw:
            record["flaw"] = self.flaw.kind
        return record


def masked_for_a_cut(text: str) -> str:
    """Mask a text that is about to be cut, since half a secret would not be recognised."""
    return privacy.mask(text) if len(text) > MAX_STORED_CHARS else text


def content_of(message: Json) -> tuple[str, str]:
    """A message's text and its reasoning, whose field depends on vLLM's version."""
    content = message.get("content") or ""
    thought = message.get("reasoning") or message.get("reasoning_content") or ""
    if isinstance(content, list | dict):
        parts = content if isinstance(content, list) else [content]
        texts = [(section(part).get("type") in THINKING_PARTS, _text_of(part)) for part in parts]
        content = "".join(text for thinks, text in texts if not thinks)
        thought = thought or "".join(text for thinks, text in texts if thinks)
    return str(content), str(thought)


def _text_of(part: Any) -> str:
    if isinstance(part, dict):
        return _text_of(part.get("text") or part.get("thinking") or "")
    return "".join(map(_text_of, part)) if isinstance(part, list) else str(part)


def split_thinking(content: str, reasoning: str = "") -> tuple[str, str]:
    """The answer and the reasoning. If the server has split them, a tag in the text is a leak."""
    if reasoning:
        return content.removeprefix(f"<think>{reasoning}</think>"), reasoning
    thought, closed, answer = content.partition("</think>")
    if closed and thought.strip() and thought.strip() == answer.strip():
        return content, ""  # the answer twice, around a leaked tag
    if closed:
        return answer, thought.replace("<think>", "")
    answer, _, thought = content.partition("<think>")
    return answer, thought


def flaw_in_arguments(
    calls: Iterable[Json], prompt: str, *, cut: bool = False, ignore_markup: bool = False
) -> form.Flaw | None:
    """The first flaw in the arguments of some tool calls. `cut` says that the tokens ran out.

    Arguments may copy the prompt and repeat a sentence, so only gross flaws count.
    """
    for call in calls:
        text = _arguments_text(call)
        if ignore_markup:
            text = form.without_markup(text)
        if flaw := form.find(text, prompt, cut=cut, model="weak", copies=True):
            return flaw
    return None


def _arguments_text(call: Json) -> str:
    """A tool call's arguments without their escapes, which would hide a flaw."""
    text = str(section(call, "function").get("arguments"))
    with contextlib.suppress(ValueError, RecursionError):
        return json.dumps(json.loads(text), ensure_ascii=False)
    return text


def usage_of(body: Json) -> dict[str, Any]:
    """A reply's counts of tokens, under the names of `Reply`'s fields. None for a missing one."""
    usage = body.get("usage") or {}
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if cached_tokens is None:
        cached_tokens = usage.get("prompt_cache_hit_tokens")  # DeepSeek's API
    counts = {
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "cached_tokens": cached_tokens,
        "reasoning_tokens": section(usage, "completion_tokens_details").get("reasoning_tokens"),
    }
    return {name: count if _is_a_count(count) else None for name, count in counts.items()}


def _is_a_count(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 1 << 40


def error_text(content: bytes) -> str:
    """The message inside an error's body, however the server wraps it."""
    message: Any = files.as_text(content[:20_000])
    with contextlib.suppress(ValueError, RecursionError):
        message = json.loads(message)
    for key in ("error", "detail", "message"):
        if isinstance(message, dict):
            message = message.get(key, message)
    one_line = re.sub(r"\s+", " ", str(message)).strip()
    return clip(privacy.redact(one_line), 1000)


def server_fault(record: Request) -> bool:
    """Whether a request failed in a way that may be the server's fault, and was not refused."""
    refused = 400 <= (record.get("http_status") or 0) < 500
    return record.get("outcome") in UNANSWERED and not refused


def is_final(record: Request) -> bool:
    """Whether asking again would be no use: it was answered, or refused for what it asked."""
    return not server_fault(record) and record.get("http_status") not in PASSING


def hit_cache(record: Request) -> bool | None:
    """Whether the prefix cache served the prompt. None when the server does not say."""
    cached_tokens = record.get("cached_tokens")
    prompt_tokens = record.get("prompt_tokens")
    if cached_tokens is None or not prompt_tokens:
        return None
    return cached_tokens > CACHED_SHARE * prompt_tokens
