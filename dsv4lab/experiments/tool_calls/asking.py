"""Asking cases. Each call gives a record, and one that the run has stored is not asked again."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import background, prompts, stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import clip
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.tool_calls import cases, judging
from dsv4lab.experiments.tool_calls.cases import Case
from dsv4lab.experiments.tool_calls.conditions import (
    CONDITIONS,
    PLAIN,
    Condition,
    planned_conditions,
)
from dsv4lab.experiments.tool_calls.records import ToolCall
from dsv4lab.experiments.tool_calls.stage import ToolCallSettings
from dsv4lab.lab import Lab
from dsv4lab.runs import kept_prompts

SPELT_OUT = files.data_beside(__file__, "spelt_out.yaml")  # for tool_calls.tools_in_prompt


def ask_planned(lab: Lab) -> list[ToolCall]:
    """Ask our cases and the user's under each planned condition, and then BFCL's plainly."""
    settings = ToolCallSettings.of(lab.profile)
    chosen = [case for suite in settings.suites for case in cases.own(suite)]
    chosen += [case for path in settings.files for case in cases.from_file(Path(path))]
    records = []
    with contextlib.closing(_SharedLoad(lab)) as load:
        for condition in planned_conditions(settings):
            records += [_ask(lab, case, condition, load) for case in chosen]
    if settings.bfcl_cases:
        records += [ask(lab, case) for case in cases.bfcl(settings.bfcl_cases)]
    return records


def ask(lab: Lab, case: Case, condition: Condition = PLAIN) -> ToolCall:
    """Ask one case, and return its record."""
    with contextlib.closing(_SharedLoad(lab)) as load:
        return _ask(lab, case, condition, load)


def answered(lab: Lab, planned: list[ToolCall]) -> list[ToolCall]:
    """Every call of this stage with this server: those just planned, and those asked before.

    A case that has since been changed, or taken out of its file, is left out.
    """
    current_cases = {(call["suite"], call["content"]) for call in planned}
    # Asking for fewer of BFCL's cases takes none of them back.
    reread_suites = {call["suite"] for call in planned} - {cases.BFCL}

    def question_of(call: ToolCall) -> Json:
        names = ("suite", "case", "content", *CONDITIONS)
        return {name: call.get(name) for name in names} | _hashed_settings(lab)

    def still_counts(call: ToolCall) -> bool:
        is_current = (call["suite"], call["content"]) in current_cases
        return is_current or call["suite"] not in reread_suites

    return lab.answers("tool_call", question_of, valid=still_counts)


class _SharedLoad:
    """The background load of some calls. It starts with the first one that is really sent."""

    def __init__(self, lab: Lab) -> None:
        self._workload = LoadSettings.of(lab.profile)
        self._stack = contextlib.ExitStack()
        self._running: dict[tuple[str, int], background.Background] = {}

    def on(self, endpoint: Endpoint, streams: int) -> background.Background:
        key = (endpoint.start, streams)  # each start of the server needs its own load
        if key not in self._running:
            self.close()
            load = background.load(endpoint, self._workload, streams)
            self._running = {key: self._stack.enter_context(load)}
        return self._running[key]

    def close(self) -> None:
        self._stack.close()


def _ask(lab: Lab, case: Case, condition: Condition, load: _SharedLoad) -> ToolCall:
    tools_in_prompt = ToolCallSettings.of(lab.profile).tools_in_prompt

    def request(endpoint: Endpoint) -> Json:
        sees_no_tools = _template_drops_tools(lab, case) and not tools_in_prompt
        messages = messages_of(lab, case, condition)
        if condition.load_streams:
            others = load.on(endpoint, condition.load_streams)
            began = others.ready()
            result = _converse(lab, endpoint, case, condition, messages)
            result["load_held"] = others.held_since(began)
        else:
            result = _converse(lab, endpoint, case, condition, messages)
        is_wrong = result["outcome"] not in ("pass", "garbled") and not result["error"]
        if sees_no_tools and is_wrong and result["turns"] == 1:
            result["outcome"] = "tools_dropped"
            result["detail"] = "the chat template leaves the tools out"
        return result

    question = _question(lab, case, condition)
    line = "  {suite} {case}: {outcome}".format_map
    record: ToolCall = lab.measure("tool_call", question, request, line=line, valid=background.held)
    return record


def _question(lab: Lab, case: Case, condition: Condition) -> Json:
    """All that decides a call, the server aside. It is hashed into the record's id."""
    return {
        "suite": case.suite,
        "case": case.name,
        **_hashed_condition(condition),
        **_hashed_settings(lab),
        "content": case.digest(),
    }


def _hashed_condition(condition: Condition) -> Json:
    return {name: getattr(condition, name) for name in CONDITIONS}


def _hashed_settings(lab: Lab) -> Json:
    return ToolCallSettings.of(lab.profile).model_dump(include={"max_tokens", "tools_in_prompt"})


def _template_drops_tools(lab: Lab, case: Case) -> bool:
    """Whether the chat template ignores `tools`, which leaves the token count as it was."""

    def request(endpoint: Endpoint) -> Json:
        bare = endpoint.ask("Hello.", 1)
        offered = endpoint.ask("Hello.", 1, tools=case.tools[:1])
        dropped = offered.prompt_tokens is not None and offered.prompt_tokens == bare.prompt_tokens
        return offered.record() | {"dropped": dropped}

    record = lab.stored("tools_seen", {}) or lab.measure("tools_seen", {}, request)
    return bool(record["dropped"])


def _converse(
    lab: Lab, endpoint: Endpoint, case: Case, condition: Condition, messages: list[Json]
) -> Json:
    """Ask for the call. If it is right and the case has a result, ask for the answer too."""
    first = _chat(lab, endpoint, case, condition, messages)
    outcome, detail = judging.judge(first, case)
    last = first
    turns = 1
    if outcome == "pass" and case.result:
        messages = [*messages, *_call_and_result(first, case.result)]
        second = _chat(lab, endpoint, case, condition, messages)
        outcome, detail = judging.judge(second, case, second_turn=True)
        last = replace(second, seconds=first.seconds + second.seconds)
        turns = 2
    functions = [call.get("function") for call in first.tool_calls if isinstance(call, dict)]
    calls = clip(json.dumps(functions), 4000)
    result = last.record(outcome) | {"detail": detail, "turns": turns, "calls": calls}
    if outcome not in ("pass", "cut_off"):
        asked = {
            "messages": messages,
            "tools": case.tools,
            "calls": case.expected,
            "exact": case.exact,
            "answer": case.answer if turns == 2 else None,
        }
        if file_name := kept_prompts.keep(lab.run, json.dumps(asked), ".json"):
            result["request_file"] = file_name
    return result


def _chat(
    lab: Lab, endpoint: Endpoint, case: Case, condition: Condition, messages: list[Json]
) -> Reply:
    """One turn's reply, marked with any flaw."""
    max_tokens = ToolCallSettings.of(lab.profile).max_tokens
    reply: Reply
    if condition.streamed:
        (reply,) = stream.ask(endpoint, [messages], "chat", max_tokens=max_tokens, tools=case.tools)
    else:
        reply = endpoint.ask(messages, max_tokens, tools=case.tools)
    reply = reply.unless_truncated(int(0.9 * condition.padding_tokens))
    quotable = "\n".join(str(message["content"]) for message in messages)
    quotable += json.dumps([case.tools, case.expected], ensure_ascii=False)
    return judging.inspected(reply, quotable, lab.strength)


def _call_and_result(reply: Reply, result: str) -> list[Json]:
    """The two messages that a second turn adds: the model's call, and the tool's result."""
    call = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
    if reply.reasoning:  # DeepSeek's hosted API refuses the turn without it
        call["reasoning_content"] = reply.reasoning
    call_id = reply.tool_calls[0].get("id") or "0"
    return [call, {"role": "tool", "tool_call_id": call_id, "content": result}]


# The prompt


def messages_of(lab: Lab, case: Case, condition: Condition = PLAIN) -> list[Json]:
    """The messages that the model gets in this case. The tools are sent beside them."""
    messages = list(case.messages)
    if condition.padding_tokens:
        content = f"{_padding(lab, case, condition)}\n\n{messages[-1]['content']}"
        messages[-1] = {"role": "user", "content": content}
    if ToolCallSettings.of(lab.profile).tools_in_prompt:
        messages = _spelt_out(case) + messages
    return messages


def _padding(lab: Lab, case: Case, condition: Condition) -> str:
    """About `padding_tokens` of filler, behind a serial that keeps it out of the prefix cache."""
    filler = prompts.generated_filler("en", 0)
    sample = filler.piece(0, filler.word_start(2000))
    chars_per_token = len(sample) / (lab.count(sample) - lab.count("."))
    notes = filler.piece(0, filler.word_start(int(condition.padding_tokens * chars_per_token)))
    serial = files.digest(case.name, _hashed_condition(condition), lab.run.seed)
    return f"Unrelated notes {serial[:6]}:{notes} ..."


def _spelt_out(case: Case) -> list[Json]:
    """Messages that list the tools and show how to call one, for a model that was not taught."""
    tools = "\n".join(json.dumps(tool["function"]) for tool in case.tools)
    messages = [{"role": "system", "content": SPELT_OUT["system"].format(tools=tools)}]
    for example in case.examples or SPELT_OUT["examples"]:
        call = json.dumps({"name": example["name"], "arguments": example["arguments"]})
        messages.append({"role": "user", "content": example["ask"]})
        messages.append({"role": "assistant", "content": f"<tool_call>{call}</tool_call>"})
        if result := example.get("result"):
            messages.append({"role": "tool", "content": result, "tool_call_id": "0"})
            messages.append({"role": "assistant", "content": f"It is {result}."})
    return messages
