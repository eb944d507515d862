"""Tool calls under every condition that production sees, and what their outcomes show."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from dsv4lab import display
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import background, prompts, stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import Conclusion, clip, say, tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments import Verdict, needle, stats
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.tool_calls import cases, reading
from dsv4lab.experiments.tool_calls.reading import CONDITIONS, PLAIN, Condition, conclude
from dsv4lab.experiments.tool_calls.records import ToolCall
from dsv4lab.experiments.tool_calls.stage import ToolCallSettings
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.report.presentation import PUBLISHED

__all__ = [
    "CONDITIONS",
    "PLAIN",
    "Condition",
    "ask",
    "conclude",
    "measure",
    "rates",
    "show",
]


class _Load:
    """The background load of some calls. It starts with the first one that is really sent."""

    def __init__(self, lab: Lab, stack: contextlib.ExitStack) -> None:
        self.lab, self.stack = lab, stack
        self.running: dict[tuple[str, int], background.Background] = {}

    def on(self, endpoint: Endpoint, streams: int) -> background.Background:
        key = (endpoint.start, streams)  # each start of the server needs its own load
        if key not in self.running:
            self.stack.close()
            load = background.load(endpoint, LoadSettings.of(self.lab.profile), streams)
            self.running = {key: self.stack.enter_context(load)}
        return self.running[key]


def _turns(example: Json) -> list[Json]:
    call = json.dumps({key: example[key] for key in ("name", "arguments")})
    turns = [{"role": "user", "content": example["ask"]}]
    turns.append({"role": "assistant", "content": f"<tool_call>{call}</tool_call>"})
    if result := example.get("result"):
        turns.append({"role": "tool", "content": result, "tool_call_id": "0"})
        turns.append({"role": "assistant", "content": f"It is {result}."})
    return turns


def messages_of(lab: Lab, case: cases.Case, condition: Condition = PLAIN) -> list[Json]:
    """The messages that the model gets in this case. The tools are sent beside them."""
    messages = list(case.messages)
    if condition.padding_tokens:
        text = prompts.generated_filler("en", 0)
        sample = text.piece(0, text.word_start(2000))
        density = len(sample) / (lab.count(sample) - lab.count("."))
        notes = text.piece(0, text.word_start(int(condition.padding_tokens * density)))
        serial = files.digest(case.name, asdict(condition), lab.run.seed)  # defeats the cache
        asked = f"Unrelated notes {serial[:6]}:{notes} ...\n\n{messages[-1]['content']}"
        messages[-1] = {"role": "user", "content": asked}
    if ToolCallSettings.of(lab.profile).tools_in_prompt:
        words = cases.SPELT_OUT
        listed = "\n".join(json.dumps(tool["function"]) for tool in case.tools)
        system = {"role": "system", "content": words["system"].format(tools=listed)}
        shown = [turn for example in case.examples or words["examples"] for turn in _turns(example)]
        return [system, *shown, *messages]
    return messages


def _drops_tools(lab: Lab, case: cases.Case) -> bool:
    """Whether the chat template ignores `tools`, which leaves the token count as it was."""

    def request(endpoint: Endpoint) -> Json:
        bare, offered = endpoint.ask("Hello.", 1), endpoint.ask("Hello.", 1, tools=case.tools[:1])
        same = offered.prompt_tokens is not None and offered.prompt_tokens == bare.prompt_tokens
        return offered.record() | {"dropped": same}

    record = lab.stored("tools_seen", {}) or lab.measure("tools_seen", {}, request)
    return bool(record["dropped"])


def _settings(lab: Lab) -> Json:
    return ToolCallSettings.of(lab.profile).model_dump(include={"max_tokens", "tools_in_prompt"})


def _converse(
    lab: Lab, endpoint: Endpoint, case: cases.Case, condition: Condition, messages: list[Json]
) -> Json:
    """Ask for the call. If it is right and the case has a result, ask for the answer too."""

    def chat(messages: list[Json]) -> Reply:
        options: Json = {
            "max_tokens": ToolCallSettings.of(lab.profile).max_tokens,
            "tools": case.tools,
        }
        if condition.streamed:
            reply: Reply = stream.ask(endpoint, [messages], "chat", **options)[0]
        else:
            reply = endpoint.ask(messages, **options)
        given = "\n".join(str(message["content"]) for message in messages)
        given += json.dumps([case.tools, case.expected], ensure_ascii=False)
        reply = reply.unless_truncated(int(0.9 * condition.padding_tokens))
        return cases.inspected(reply, given, lab.strength)

    reply = chat(messages)
    outcome, detail = cases.judge(reply, case)
    calls, turns = reply.tool_calls, 1
    if outcome == "pass" and case.result:
        made = {"role": "assistant", "content": reply.text, "tool_calls": calls}
        if reply.reasoning:  # DeepSeek's hosted API refuses the turn without it
            made["reasoning_content"] = reply.reasoning
        given = {"role": "tool", "tool_call_id": calls[0].get("id") or "0"}
        second = chat([*messages, made, given | {"content": case.result}])
        outcome, detail = cases.judge(second, case, second_turn=True)
        reply, turns = replace(second, seconds=reply.seconds + second.seconds), 2
    text = json.dumps([call.get("function") for call in calls if isinstance(call, dict)])
    return reply.record(outcome) | {"detail": detail, "turns": turns, "calls": clip(text, 4000)}


def _ask(lab: Lab, case: cases.Case, condition: Condition, load: _Load) -> ToolCall:
    def request(endpoint: Endpoint) -> Json:
        unseen = _drops_tools(lab, case) and not ToolCallSettings.of(lab.profile).tools_in_prompt
        messages = messages_of(lab, case, condition)
        if condition.load_streams:
            others = load.on(endpoint, condition.load_streams)
            began = others.ready()
            record = _converse(lab, endpoint, case, condition, messages)
            record["load_held"] = others.held_since(began)
        else:
            record = _converse(lab, endpoint, case, condition, messages)
        is_wrong = record["outcome"] not in ("pass", "garbled") and not record["error"]
        if unseen and is_wrong and record["turns"] == 1:
            record.update(outcome="tools_dropped", detail="the chat template leaves the tools out")
        return record

    question = {"suite": case.suite, "case": case.name, **asdict(condition), **_settings(lab)}
    question["content"] = files.digest(asdict(case))
    line = "  {suite} {case}: {outcome}".format_map
    record = lab.measure("tool_call", question, request, line=line, valid=background.held)
    return cast(ToolCall, record)


def ask(lab: Lab, case: cases.Case, condition: Condition = PLAIN) -> ToolCall:
    """Ask one case, and return its record."""
    with contextlib.ExitStack() as stack:
        return _ask(lab, case, condition, _Load(lab, stack))


def own_suites(lab: Lab) -> list[ToolCall]:
    """Ask our own cases and the user's under each of the profile's conditions."""
    settings = ToolCallSettings.of(lab.profile)
    chosen = [case for suite in settings.suites for case in cases.own(suite)]
    chosen += [case for path in settings.files for case in cases.from_file(Path(path))]
    with contextlib.ExitStack() as stack:
        load = _Load(lab, stack)
        every = itertools.product(reading.conditions(settings), chosen)
        return [_ask(lab, case, condition, load) for condition, case in every]


def bfcl_subset(lab: Lab) -> list[ToolCall]:
    count = ToolCallSettings.of(lab.profile).bfcl_cases
    return [ask(lab, case) for case in cases.bfcl(count)] if count else []


def measure(lab: Lab) -> Frame:
    """Ask every case. The frame has a row a call, with those that this stage asked before."""
    asked = {(record["suite"], record["content"]) for record in own_suites(lab)}
    bfcl_subset(lab)
    names, edited = ("suite", "case", "content", *CONDITIONS), {suite for suite, _ in asked}

    def question(record: Any) -> Json:
        return {name: record[name] for name in names} | _settings(lab)

    def still_counts(record: Any) -> bool:
        """False for a case that has since been changed, or taken out of its file."""
        return (record["suite"], record["content"]) in asked or record["suite"] not in edited

    return to_frame(lab.answers("tool_call", question, valid=still_counts))


def rates(calls: Rows) -> Frame:
    """The share of right calls, for each suite and condition."""
    rows, names = [], ("suite", *CONDITIONS)
    for place, cell in stats.cells(reading.counted(calls), *names).items():
        row = dict(zip(names, place, strict=True)) | cell.row()
        rows.append(row | {"judged": cell.judged, "other": reading.faults(cell.trials)})
    return to_frame(rows, *names, "asked", "pass", "judged", "low_95", "high_95", "other")


def listing(calls: Rows) -> Frame:
    names = ("case", "outcome", "detail", "calls", "prompt_tokens", "seconds")
    return to_frame(to_rows(calls), "suite", *CONDITIONS, *names)


@display.drawing
def rates_figure(rates: Rows) -> Figure | None:
    if not (rows := [row for row in to_rows(rates) if row["judged"]]):
        return None
    figure, (axes,) = display.panels(1, 6.5, 0.3 * len(rows) + 1.0)
    labels = []
    for y, row in enumerate(rows):
        words = ("streamed", f"after {tokens_label(row['padding_tokens'])}", "under load")
        said = [word for word, name in zip(words, CONDITIONS, strict=True) if row[name]]
        asked = row.get("asked") or row["judged"]  # an old table lacks it
        labels.append(f"{', '.join([row['suite'], *said])}: {row['pass']}/{asked}")
        rate = row["pass"] / row["judged"]
        bar = [[abs(row[end] - rate)] for end in ("low_95", "high_95")]
        axes.errorbar(rate, y, xerr=bar, capsize=3, **display.line_style(0))
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("right calls, with 95% interval")
    axes.xaxis.set_major_formatter("{x:.0%}")
    return figure


def show(lab: Lab, calls: Rows) -> None:
    """Show the rates and every call, and keep them for the report."""
    lab.figure("rates", "Right calls", rates_figure(rates(calls)))
    lab.table("manners", "Calls by condition", rates(calls))
    lab.table("calls", "Every call", listing(calls), folded=True)


def published(lab: Lab, study: Json) -> Conclusion | None:
    if "bfcl" not in study:
        return None
    return Conclusion(
        [
            say(
                "Exact calls on the study's own BFCL subset: {low} to {high} of {total}.",
                **study["bfcl"],
            )
        ],
        checks=[PUBLISHED],
    )


def verdicts(records: list[Any]) -> Iterator[Verdict]:
    yield from needle.verdicts(records)  # those with and without speculation
    for r in (r for r in records if r["kind"] == "tool_call"):
        cell = (r["case"], str(r.get("settings")), *(r[name] for name in CONDITIONS))
        total, right = f"tool calls, {r['suite']}", stats.is_right(r)
        if not background.held(r):
            right = None
        yield Verdict(total, None, cell, right)
        for when in [CONDITIONS[name] for name in CONDITIONS if r[name]] or ["plain"]:
            yield Verdict(None, f"tool calls, {when}", (r["suite"], *cell), right)
