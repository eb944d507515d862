"""What came back from one request, whole or streamed."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from dsv4lab.files import Json

MAX_REPLY_BYTES = 16 << 20
MAX_STORED_CHARS = 4000
ABORTED = ("abort", "error")


@dataclass(frozen=True)
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: Json | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    status: int | None = None
    failure: Literal["error", "timeout"] | None = None
    error: str | None = None
    seconds: float = 0.0

    @classmethod
    def from_body(cls, content: bytes) -> Reply:
        try:
            body = json.loads(content)
            choice = body["choices"][0]
            if choice.get("finish_reason") in ABORTED:
                return cls(
                    failure="error",
                    status=200,
                    error=f"the server ended it with {choice['finish_reason']!r}",
                )
            message = choice.get("message") or {"content": choice["text"]}
            text, reasoning = split_thinking(str(message.get("content") or ""))
            return cls(
                text=text,
                reasoning=reasoning_of(message) or reasoning,
                tool_calls=list(message.get("tool_calls") or ()),
                logprobs=choice.get("logprobs"),
                finish_reason=choice.get("finish_reason"),
                status=200,
                **usage_of(body),
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return cls(
                failure="error", status=200, error=f"not a completion: {error_text(content)}"
            )

    def after_thinking(self) -> Reply:
        """A template may open the thinking itself. Cut off before its end, it is all thought."""
        unfinished = self.finish_reason == "length" and not self.reasoning
        return replace(self, text="", reasoning=self.text) if unfinished else self

    @property
    def problem(self) -> str | None:
        if self.failure is None:
            return None
        return f"HTTP {self.status}: {self.error}" if self.status else self.error

    def record(self) -> Json:
        return {
            "answer": self.text[:MAX_STORED_CHARS],
            "reasoning": self.reasoning[-MAX_STORED_CHARS:],
            "finish_reason": self.finish_reason,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "cached_tokens": self.cached_tokens,
            "http_status": self.status,
            "error": self.error,
            "seconds": self.seconds,
        }


def reasoning_of(message: Json) -> str:
    """The field's name depends on vLLM's version."""
    return str(message.get("reasoning") or message.get("reasoning_content") or "")


def split_thinking(content: str) -> tuple[str, str]:
    """The answer and the reasoning, where the server has no parser that parts them."""
    thought, closed, answer = content.rpartition("</think>")
    if closed:
        return answer, thought.replace("<think>", "")
    answer, _, thought = content.partition("<think>")
    return answer, thought


def usage_of(body: Json) -> dict[str, Any]:
    usage = body.get("usage") or {}
    counts = {
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
    }
    return {name: count if isinstance(count, int) else None for name, count in counts.items()}


def error_text(content: bytes) -> str:
    """The message inside an error's body, however the server wraps it."""
    found: Any = content[:20_000].decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(found)
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return re.sub(r"\s+", " ", str(found)).strip()[:1000]


def is_local(url: str) -> bool:
    """Whether a proxy variable must be ignored for this address."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
