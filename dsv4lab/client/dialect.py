"""How a server differs from an ordinary vLLM, learnt from its replies.

Every request first goes out as vLLM wants it. If the server refuses a field that we can do
without, or thinks although it was told not to, the request is changed and sent again:

    attempt = Attempt(dialect, body, optional=["stream_options"])
    reply = send(attempt.body())
    while attempt.again(reply, send):
        reply = send(attempt.body())

The dialect remembers what worked, so later requests are right the first time.
"""

import itertools
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dsv4lab.base.files import Json, section
from dsv4lab.client import form
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import Sentence, say

Send = Callable[[Json], Reply]
TEMPLATE = "chat_template_kwargs"
INVALID = (400, 413, 422)
THINKING_ROOM = 2048  # tokens, on top of those for the answer
QUESTION = "What is the capital of France?"
QUESTION_TOKENS = 512
TOO_LONG = re.compile("context|too long|too large|max_tokens|max_model_len", re.IGNORECASE)
THINKS = say("The server thinks although it was told not to, so its answers get room for that.")
SWITCHED = say("The server ignores chat_template_kwargs, so a top-level `thinking` is sent too.")


@dataclass
class Dialect:
    """What the client has learnt of one server."""

    missing_routes: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)  # fields
    accepted: set[str] = field(default_factory=set)
    has_chatted: bool = False  # it has answered a chat in which it was told not to think
    has_ended: bool = False  # one of those answers came to its end
    was_questioned: bool = False  # by `learn_thinking`
    thinks_anyway: bool = False
    has_switch: bool = False  # it obeys a top-level `thinking`, as DeepSeek's API does
    notes: list[Sentence] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def note(self, sentence: Sentence) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
            print(sentence)

    def learn_thinking(self, body: Json, send: Send) -> None:
        """Find out with a short question whether the server always thinks, and how to stop it."""
        question = {name: body[name] for name in ("model", TEMPLATE) if name in body}
        question["messages"] = [{"role": "user", "content": QUESTION}]
        question |= {"max_tokens": QUESTION_TOKENS, "temperature": 0}
        with self._lock:
            if self.was_questioned:
                return
            plain = send(question)
            self.was_questioned = not plain.failure or plain.status in INVALID
            if not plain.thought:
                return
            switched = send(question | {"thinking": {"type": "disabled"}})
            has_answered = switched.text.strip() and switched.finish_reason != "length"
            self.has_switch = bool(has_answered and not switched.thought)
            self.thinks_anyway = not self.has_switch
            self.note(SWITCHED if self.has_switch else THINKS)


class Attempt:
    """One request, and the ways to change it that are left."""

    def __init__(
        self, dialect: Dialect, body: Json, optional: Iterable[str] = (), room: int = 0
    ) -> None:
        self.dialect = dialect
        self.plain = body
        self.optional = [name for name in optional if name in body]
        self.is_chat = "messages" in body
        self.wants_thinking = bool(section(body, TEMPLATE).get("thinking"))
        # One token is asked for to count or to time a prefill, and not for an answer.
        self.room = room if body.get("max_tokens", 0) > 1 else 0
        self._is_first_chat = self._told_not_to_think and not dialect.has_chatted
        self._ran_out_thinking = False
        self._left_out: tuple[str, ...] = ()
        self._untried: list[tuple[str, ...]] | None = None
        self._sent: Json = {}

    @property
    def _told_not_to_think(self) -> bool:
        return self.is_chat and not self.wants_thinking and "thinking" not in self.plain

    @property
    def thinks(self) -> bool:
        """Whether the reply starts with reasoning."""
        return self.is_chat and (self.wants_thinking or self.dialect.thinks_anyway)

    def body(self) -> Json:
        """What to send now."""
        dropped = {*self._left_out, *self.dialect.refused.intersection(self.optional)}
        body = {name: value for name, value in self.plain.items() if name not in dropped}
        if self.is_chat and self.dialect.has_switch:
            body.setdefault("thinking", {"type": "enabled" if self.wants_thinking else "disabled"})
        needs_room = self.dialect.thinks_anyway or self._ran_out_thinking
        if self._told_not_to_think and needs_room and self.room:
            body["max_tokens"] += self.room
        self._sent = body
        return body

    def may_learn(self, status: int | None) -> bool:
        """Whether a timed reply is worth reading at once. Most are read when the timing is over."""
        is_new = self._is_first_chat or bool(self._left_out)
        return status in INVALID or (status == 200 and (is_new or bool(self.room)))

    def again(self, reply: Reply, send: Send) -> bool:
        """Learn from the reply, and say whether to send `body()` once more."""
        if reply.status in INVALID:
            return self._after_refusal(reply)
        if reply.failure:
            return False
        self._after_success()
        return self._told_not_to_think and self._after_chat(reply, send)

    def _after_chat(self, reply: Reply, send: Send) -> bool:
        """Learn whether the server thinks anyway, and say whether that changes the request."""
        dialect = self.dialect
        sent = self._sent
        is_cut = reply.finish_reason == "length"
        dialect.has_chatted = True
        dialect.has_ended = dialect.has_ended or not is_cut
        if is_cut and form.first_loop(reply.text or reply.reasoning):
            return False
        # With no reasoning parser, unfinished thinking looks like any other text.
        may_be_thinking = self.room and not dialect.has_ended
        if reply.thought or may_be_thinking:
            dialect.learn_thinking(sent, send)
        if dialect.has_switch:  # while it thinks, such a server ignores the temperature
            return "thinking" not in sent
        if reply.thought and is_cut and not reply.text.strip():
            self._ran_out_thinking = True
            dialect.note(THINKS)
        return is_cut and self.body().get("max_tokens") != sent.get("max_tokens")

    def _after_success(self) -> None:
        self.dialect.accepted.update(name for name in self.optional if name in self._sent)
        for name in self._left_out:
            self.dialect.refused.add(name)
            self.dialect.note(say("The server refuses {field}, so it is left out.", field=name))
        self._left_out = ()

    def _after_refusal(self, reply: Reply) -> bool:
        """Try less room, or else fewer fields: first those that the error names."""
        error = reply.error or ""
        if self._sent.get("max_tokens") != self.plain.get("max_tokens"):
            self.room = self.room // 2 if self.room > 64 else 0
            return True
        if self._untried is None:
            self._untried = self._fields_to_leave_out(error)
        self._left_out = self._untried.pop(0) if self._untried else ()
        return bool(self._left_out)

    def _fields_to_leave_out(self, error: str) -> list[tuple[str, ...]]:
        """Each set of optional fields that the server may have refused, the likeliest first."""
        suspects = {name for name in self.optional if name in self._sent} - self.dialect.accepted
        if TOO_LONG.search(error):
            suspects = {name for name in suspects if name in error}
        names = sorted(suspects, key=lambda name: (name not in error, name))
        choices: list[tuple[str, ...]] = []
        for size in range(1, len(names) + 1):
            choices += itertools.combinations(names, size)
        return choices
