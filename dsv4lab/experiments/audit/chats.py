"""Short chats as programs send them: with earlier turns, thinking, a JSON schema or tools."""

import json
from dataclasses import dataclass
from random import Random

from dsv4lab.base.files import Json
from dsv4lab.client import prompts
from dsv4lab.conclusion import say

PLAIN = "plain"
# Each shape of a chat, with the condition that it gives a finding.
CONVERSATIONS = {
    "system": say("With a system message"),
    "earlier turn": say("With an earlier turn"),
    "many turns": say("With a system message and several earlier turns"),
    "parts": say("With content given in parts"),
}
# A small model was never trained on these.
RARE_CONVERSATIONS = {
    "two questions": say("With two user messages in a row"),
    "earlier reasoning": say("With an earlier turn that has reasoning"),
    "empty system": say("With an empty system message"),
    "system between": say("With a system message between two turns"),
    "system last": say("With a system message at the end"),
    "assistant last": say("With an assistant's message at the end"),
}
FORMATS = {
    "json_schema": say("With a JSON schema as response_format"),
    "json_object": say("With json_object as response_format"),
}
TOOL_USES = {
    "tools unused": say("With tools offered and none needed"),
    "tool call": say("With tools offered and one needed"),
    "tool result": say("After a tool's result"),
}
CONDITIONS = {PLAIN: say("In a chat of one message")}
CONDITIONS |= CONVERSATIONS | RARE_CONVERSATIONS | FORMATS | TOOL_USES
# After these, a model may rightly say something other than the passkey.
WITHOUT_PASSKEY = ("assistant last", *FORMATS, *TOOL_USES)
LOCKER = {
    "name": "get_locker_code",
    "description": "Look up the code of a locker.",
    "parameters": {
        "type": "object",
        "properties": {"locker": {"type": "integer"}},
        "required": ["locker"],
    },
}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Chat:
    """All that decides the request of a short chat. Like `Probe`'s, its names are in the ids."""

    shape: str
    thinking: bool
    streamed: bool
    output_tokens: int
    serial: int = 0  # another one gives another passkey
    sampled: bool = False
    reasons: bool = False  # these three are `Request`'s
    held_to_format: bool = False
    must_call: bool = False


def draw(chat: Chat, rng: Random) -> tuple[Json, str | None]:
    """The request's messages and further fields, and the passkey that its answer must hold."""
    first, last = rng.sample(prompts.WORDS["keys"].split(), 2)
    passkey = f"{first}_{rng.randrange(1000, 10000)}_{last}"
    needle, question, _ = prompts.WORDS["tasks"]["en"]["single"]
    note = f"Notes {rng.randrange(100)}:{needle.format(key=passkey)}"
    if chat.shape in FORMATS:
        fields = _formatted(chat.shape)
    elif chat.shape in TOOL_USES:
        fields = {"messages": _with_tools(chat, f"{note}\n\n{question}", rng)}
        fields["tools"] = [{"type": "function", "function": LOCKER}]
    else:
        fields = {"messages": _conversation(chat.shape, note, question)}
    return fields, None if chat.shape in WITHOUT_PASSKEY else passkey


def _turn(role: str, content: str | list[Json]) -> Json:
    return {"role": role, "content": content}


def _conversation(shape: str, note: str, question: str) -> list[Json]:
    whole = _turn("user", f"{note}\n\n{question}")
    system = _turn("system", "Answer briefly.")
    hello = _turn("user", "Hello.")
    greeting = _turn("assistant", "Hello. How can I help?")
    noted = [_turn("user", note), _turn("assistant", "I have read them.")]
    reasoned = greeting | {"reasoning_content": "The user greets me."}
    parts = [{"type": "text", "text": note}, {"type": "text", "text": question}]
    shapes = {
        PLAIN: [whole],
        "system": [system, whole],
        "earlier turn": [hello, greeting, whole],
        "many turns": [system, hello, greeting, *noted, _turn("user", question)],
        "parts": [_turn("user", parts)],
        "two questions": [hello, whole],
        "earlier reasoning": [hello, reasoned, whole],
        "empty system": [_turn("system", ""), whole],
        "system between": [hello, greeting, system, whole],
        "system last": [whole, system],
        "assistant last": [whole, _turn("assistant", "Let me see. It is")],
    }
    return shapes[shape]


def _formatted(kind: str) -> Json:
    """With a schema the question does not mention JSON, so JSON shows that the server holds it."""
    question = "What is the capital of France?"
    wanted: Json = {"type": kind}
    if kind == "json_schema":
        wanted[kind] = {"name": "capital", "schema": CITY}
    else:
        question += ' Answer in JSON, with the field "city".'
    return {"messages": [_turn("user", question)], "response_format": wanted}


def _with_tools(chat: Chat, needs_no_tool: str, rng: Random) -> list[Json]:
    if chat.shape == "tools unused":
        return [_turn("user", needs_no_tool)]
    question = _turn("user", f"Ticket {rng.randrange(1000)}: What is the code of locker 12?")
    if chat.shape == "tool call":
        return [question]
    function = {"name": LOCKER["name"], "arguments": json.dumps({"locker": 12})}
    called = _turn("assistant", "")
    called["tool_calls"] = [{"id": "call00001", "type": "function", "function": function}]
    if chat.thinking:
        called["reasoning_content"] = "I should look it up."
    return [question, called, _turn("tool", "4826") | {"tool_call_id": "call00001"}]
