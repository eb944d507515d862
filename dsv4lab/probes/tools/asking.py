"""Putting one tool-call case to a server."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from dsv4lab import files
from dsv4lab.files import Json
from dsv4lab.probes import filler, stream
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.reply import Reply
from dsv4lab.probes.target import Target
from dsv4lab.probes.tools import judging
from dsv4lab.probes.tools.cases import Case
from dsv4lab.profile.schema import ToolCalls

SPELT_OUT = """You can call these tools:
{tools}
To call one, answer only with <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>."""
EXAMPLE = {
    "ask": "How high is the tide in Dover?",
    "name": "get_tide",
    "arguments": {"harbour": "Dover"},
}


@dataclass(frozen=True)
class Manner:
    streamed: bool = False
    padding_tokens: int = 0  # other text before the request
    load_streams: int = 0


def _chat(
    endpoint: Endpoint, messages: list[Json], case: Case, limit: int, streamed: bool
) -> Reply:
    if not streamed:
        return endpoint.ask(messages, limit, tools=case.tools)
    body = endpoint.body(messages, "chat") | {
        "tools": case.tools,
        "max_tokens": limit,
        "temperature": 0,
    }
    return stream.once(endpoint.url, endpoint.headers, endpoint.timeout_s, "chat", body).reply


def dropped(target: Target, case: Case) -> bool:
    """A chat template that ignores `tools` leaves the prompt's token count where it was."""

    def request(endpoint: Endpoint) -> Json:
        bare, offered = endpoint.ask("Hello.", 1), endpoint.ask("Hello.", 1, tools=case.tools[:1])
        same = offered.prompt_tokens is not None and offered.prompt_tokens == bare.prompt_tokens
        return {"outcome": offered.failure or "pass", "dropped": same, **offered.record()}

    record = target.stored("tools_seen", {}) or target.measure("tools_seen", {}, request)
    return bool(record["dropped"])


def _turns(example: Json) -> list[Json]:
    call = json.dumps({key: example[key] for key in ("name", "arguments")})
    said = [("user", example["ask"]), ("assistant", f"<tool_call>{call}</tool_call>")]
    if result := example.get("result"):
        said += [("tool", result), ("assistant", f"It is {result}.")]
    return [
        {"role": role, "content": text} | ({"tool_call_id": "0"} if role == "tool" else {})
        for role, text in said
    ]


def _messages(target: Target, settings: ToolCalls, case: Case, manner: Manner) -> list[Json]:
    messages = list(case.messages)
    if manner.padding_tokens:
        text = filler.generated("en", 0)
        sample = text.piece(0, text.word_start(2000))
        density = len(sample) / (target.count(sample, "chat") - target.count(".", "chat"))
        notes = text.piece(0, text.word_start(int(manner.padding_tokens * density)))
        serial = files.digest(case.name, asdict(manner), target.seed)[
            :6
        ]  # keeps it out of the cache
        ask = f"Unrelated notes {serial}:{notes} ...\n\n{messages[-1]['content']}"
        messages[-1] = {"role": "user", "content": ask}
    if settings.tools_in_prompt:
        listed = "\n".join(json.dumps(tool["function"]) for tool in case.tools)
        messages = [
            {"role": "system", "content": SPELT_OUT.format(tools=listed)},
            *(turn for example in case.examples or [EXAMPLE] for turn in _turns(example)),
            *messages,
        ]
    return messages


def ask(
    target: Target,
    settings: ToolCalls,
    case: Case,
    manner: Manner,
    prepare: Callable[[Endpoint], None],
) -> Json:
    """`prepare` is called before a request that is really sent, and not for a stored one."""

    def request(endpoint: Endpoint) -> Json:
        unseen = dropped(target, case) and not settings.tools_in_prompt
        messages = _messages(target, settings, case, manner)
        prepare(endpoint)
        reply = _chat(endpoint, messages, case, settings.max_tokens, manner.streamed)
        outcome, detail = judging.judge(reply, case)
        calls, turns = reply.tool_calls, 1
        if unseen and outcome not in ("pass", "error", "timeout"):
            outcome, detail = "tools_dropped", "the chat template leaves the tools out"
        if outcome == "pass" and case.result:
            made = {"role": "assistant", "content": reply.text, "tool_calls": calls}
            given = {
                "role": "tool",
                "tool_call_id": calls[0].get("id") or "0",
                "content": case.result,
            }
            second = _chat(
                endpoint, [*messages, made, given], case, settings.max_tokens, manner.streamed
            )
            outcome, detail = judging.judge_answer(second, case.result)
            reply, turns = replace(second, seconds=reply.seconds + second.seconds), 2
        made_text = json.dumps([call.get("function") for call in calls if isinstance(call, dict)])
        return {
            "outcome": outcome,
            "detail": detail,
            "turns": turns,
            "calls": made_text[:4000],
            **reply.record(),
        }

    question = {"suite": case.suite, "case": case.name, **asdict(manner)}
    question |= settings.model_dump(include={"max_tokens", "tools_in_prompt"})
    return target.measure("tool_call", question | {"content": files.digest(asdict(case))}, request)
