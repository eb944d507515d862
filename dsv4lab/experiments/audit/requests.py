"""One request of the audit as it is sent and stored, and how its reply is judged."""

import json
from dataclasses import replace
from typing import Any, Literal

import pydantic

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import form, stream
from dsv4lab.client.dialect import TEMPLATE, THINKING_ROOM
from dsv4lab.client.endpoint import Endpoint, Prompt
from dsv4lab.client.reply import Reply, content_of, flaw_in_arguments
from dsv4lab.conclusion import say
from dsv4lab.experiments import needle
from dsv4lab.lab import Lab

# The flaws that only the audit looks for
BROKEN_JSON = say("broken JSON")
BROKEN_CALL = say("a broken tool call")
FOREIGN = say("the key of another request")
NO_CALL = say("text in place of a tool call")
OWN_FLAWS = {str(flaw): flaw for flaw in (BROKEN_JSON, BROKEN_CALL, FOREIGN, NO_CALL)}

OPTIONAL = ("seed", "top_k", TEMPLATE)  # a server that refuses one is asked without it
SHORT_ANSWER_TOKENS = 48
LONGEST_BARE_ANSWER = 300  # characters, of an answer that a thinking model gives without thinking


def json_object(text: str) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class Request(pydantic.BaseModel):
    """A request, and what its reply is judged by."""

    path: Literal["/v1/chat/completions", "/v1/completions"]
    body: Json
    key: str | None = None  # the passkey
    prompt_tokens: int = 0
    streamed: bool | None = None  # by default, only among other requests
    room: int = THINKING_ROOM  # more tokens, for a server that thinks although told not to
    reasons: bool = False  # the server is known to reason before it answers this
    held_to_format: bool = False  # the server is known to enforce response_format
    must_call: bool = False  # the model is known to call the tool for this

    @pydantic.field_validator("body")
    @classmethod
    def _can_be_sent(cls, body: Json) -> Json:
        match body:
            case {"max_tokens": int(), "prompt": str()}:
                return body
            case {"max_tokens": int(), "messages": [_, *_] as messages}:
                if all(isinstance(message, dict) for message in messages):
                    return body
        raise ValueError("it needs max_tokens, and a prompt or messages")

    @property
    def style(self) -> str:
        return next(style for style, path in stream.PATHS.items() if path == self.path)

    @property
    def prompt(self) -> str:
        """The text of the prompt, or of all the messages."""
        texts = (content_of(message)[0] for message in self.body.get("messages", ()))
        return str(self.body.get("prompt") or "\n".join(texts))

    def _parts(self) -> tuple[Prompt, Json]:
        """The prompt or the messages, and the client's keywords for the rest."""
        left_out = ("model", "prompt", "messages", *OPTIONAL)
        rest = {name: value for name, value in self.body.items() if name not in left_out}
        optional = {name: self.body[name] for name in OPTIONAL if name in self.body}
        prompt = self.body.get("messages") or self.body["prompt"]
        return prompt, rest | {"style": self.style, "optional": optional, "room": self.room}

    def payload(self, endpoint: Endpoint) -> stream.Payload:
        prompt, options = self._parts()
        return stream.encode(endpoint, prompt, **options)

    def send(self, endpoint: Endpoint) -> Reply:
        if self.streamed:
            return stream.send(endpoint, [self.payload(endpoint)], self.style)[0]
        prompt, options = self._parts()
        return endpoint.ask(prompt, **options)

    def ask(self, lab: Lab, endpoint: Endpoint) -> Json:
        """Send it alone, and judge the reply."""
        return self.judged(lab, self.send(endpoint))

    def judged(self, lab: Lab, reply: Reply, known_flaw: form.Flaw | None = None) -> Json:
        """The keys of its record. Without a passkey, a reply passes by its form alone.

        `known_flaw` is one that shows only beside other requests.
        """
        if self.key:
            reply = self._inspect_needle(lab, reply, self.key, known_flaw)
            outcome = needle.judge(reply, [self.key])
        elif "tools" in self.body or "response_format" in self.body:
            reply = self._inspect_json_or_call(lab, reply)
            outcome = "wrong" if reply.flaw else self._outcome_without_flaw(reply)
        else:
            reply = self._inspect_story(reply)
            outcome = "wrong" if reply.flaw else "pass"
        record = reply.record(outcome) | {"key": self.key}
        if reply.tool_calls:
            record["called"] = True
        if reply.flaw:
            record |= _about_flaw(reply, reply.flaw)
        return record

    def _outcome_without_flaw(self, reply: Reply) -> Literal["pass", "cut_off"]:
        # A model may talk at length in place of a call. That has a form to judge too.
        has_talked = "tools" in self.body and reply.text.strip()
        return "cut_off" if reply.finish_reason == "length" and not has_talked else "pass"

    def _inspect_needle(
        self, lab: Lab, reply: Reply, passkey: str, known_flaw: form.Flaw | None
    ) -> Reply:
        reply = reply.unless_truncated(self.prompt_tokens)
        reply = needle.inspected(lab, reply, self.prompt, passkey, self.style)
        if known_flaw:
            return replace(reply, flaw=known_flaw)
        # With no reasoning parser, reasoning that lacks its end comes back as the answer.
        is_answer = passkey in reply.text and len(reply.text) <= LONGEST_BARE_ANSWER
        if self.reasons and not (reply.failure or reply.flaw or reply.thought or is_answer):
            return replace(reply, flaw=form.Flaw(form.UNFINISHED, len(reply.text)))
        return reply

    def _inspect_story(self, reply: Reply) -> Reply:
        model: form.Model = "any" if self.body.get("temperature") else "weak"
        reply = reply.inspected(self.prompt, model, copies=True)
        text = reply.text or reply.reasoning
        if reply.failure:
            return reply
        # Past its natural end a model may write anything, so only the place of a flaw can tell.
        flaws = [form.first_loop(text) if self.body.get("ignore_eos") else reply.flaw]
        if self.body["max_tokens"] > SHORT_ANSWER_TOKENS:
            flaws.append(form.debris(reply.text))
        first = min(filter(None, flaws), key=lambda flaw: flaw.at, default=None)
        return replace(reply, flaw=first)

    def _inspect_json_or_call(self, lab: Lab, reply: Reply) -> Reply:
        """Inspect a reply that a program is to read: JSON, or one that may call a tool."""
        reply = reply.inspected(self.prompt, "weak", copies=True)
        is_cut = reply.finish_reason == "length"
        is_weak = lab.strength == "weak"
        if reply.flaw:
            # A call that is cut off, or that a weak model wrote badly, stays text.
            has_call = "tools" in self.body and reply.flaw.kind == form.MARKUP
            if has_call and (is_weak or (is_cut and reply.flaw.at >= len(reply.text) - 200)):
                return replace(reply, flaw=None)
        has_json_begun = reply.text.lstrip()[:1] in ("", "{")
        if reply.flaw or reply.failure or (is_cut and has_json_begun):
            return reply
        if "response_format" in self.body and not self._is_in_format(reply.text, is_weak):
            return replace(reply, flaw=form.Flaw(BROKEN_JSON, 0))
        if self.must_call and not (reply.tool_calls or is_cut):
            return replace(reply, flaw=form.Flaw(NO_CALL, 0))
        broken = [call for call in reply.tool_calls if not self._is_sound_call(call)]
        if broken and not (is_weak or is_cut):
            text = json.dumps(broken[0], ensure_ascii=False)
            return replace(reply, text=text, flaw=form.Flaw(BROKEN_CALL, len(text) - 80))
        return reply

    def _is_in_format(self, text: str, is_weak: bool) -> bool:
        parsed = json_object(text)
        if not self.held_to_format:  # a model that is left alone may write prose
            return parsed is not None or is_weak or not text.lstrip().startswith("{")
        schema = files.section(self.body["response_format"], "json_schema", "schema")
        return parsed is not None and parsed.keys() >= set(schema.get("required", ()))

    def _is_sound_call(self, call: Any) -> bool:
        function = files.section(call, "function")
        tools = self.body.get("tools", ())
        offered = [files.section(tool, "function").get("name") for tool in tools]
        arguments = str(function.get("arguments") or "{}")
        flaw = flaw_in_arguments([call], self.prompt)
        is_json = json_object(arguments) is not None
        return function.get("name") in offered and is_json and not flaw


def _about_flaw(reply: Reply, flaw: form.Flaw) -> Json:
    text = reply.text if reply.text.strip() else reply.reasoning
    share = flaw.at / max(len(reply.text + reply.reasoning), 1)
    is_long_loop = flaw.kind == form.LOOP and not form.first_loop(text, "weak")
    return {
        "flaw_token": round(share * (reply.completion_tokens or len(text) / 4)),
        "rambles": is_long_loop or flaw.kind == form.DEBRIS,  # as a weak model may by itself
        "flaw_text": form.around(text, flaw),
    }
