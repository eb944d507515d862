"""Tool calls under every condition that production sees, and what their outcomes show."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from dsv4lab import display, files
from dsv4lab.client import background, form, prompts, stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import Conclusion, Sentence, clip, say, tokens_label
from dsv4lab.experiments import Experiment, Figure, Hook, Json, Lab, Profile, Verdict, needle, stats
from dsv4lab.experiments.tool_calls import cases
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.records import UNJUDGED, ToolCall

CONDITIONS = {
    "streamed": "when streamed",
    "padding_tokens": "on a long prompt",
    "load_streams": "under load",
}


@dataclass(frozen=True)
class Condition:
    streamed: bool = False
    padding_tokens: int = 0  # other text before the request
    load_streams: int = 0


PLAIN = Condition()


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
    if lab.profile.tool_calls.tools_in_prompt:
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
    return lab.profile.tool_calls.model_dump(include={"max_tokens", "tools_in_prompt"})


def ask(lab: Lab, case: cases.Case, condition: Condition = PLAIN, prepare: Hook = None) -> ToolCall:
    """Ask one case, and return its record. `prepare` runs before a request that is really sent."""
    settings = lab.profile.tool_calls

    def request(endpoint: Endpoint) -> Json:
        def chat(messages: list[Json]) -> Reply:
            options: Json = {"max_tokens": settings.max_tokens, "tools": case.tools}
            if condition.streamed:
                reply: Reply = stream.ask(endpoint, [messages], "chat", **options)[0]
            else:
                reply = endpoint.ask(messages, **options)
            given = "\n".join(str(message["content"]) for message in messages)
            given += json.dumps([case.tools, case.expected], ensure_ascii=False)
            reply = reply.unless_truncated(int(0.9 * condition.padding_tokens))
            return cases.inspected(reply, given, lab.strength)

        unseen = _drops_tools(lab, case) and not settings.tools_in_prompt
        messages = messages_of(lab, case, condition)
        if prepare:
            prepare()
        reply = chat(messages)
        (outcome, detail), calls, turns = cases.judge(reply, case), reply.tool_calls, 1
        if unseen and outcome not in ("pass", "garbled") and not reply.failure:
            outcome, detail = "tools_dropped", "the chat template leaves the tools out"
        if outcome == "pass" and case.result:
            made = {"role": "assistant", "content": reply.text, "tool_calls": calls}
            given = {"role": "tool", "tool_call_id": calls[0].get("id") or "0"}
            second = chat([*messages, made, given | {"content": case.result}])
            outcome, detail = cases.judge(second, case, second_turn=True)
            reply, turns = replace(second, seconds=reply.seconds + second.seconds), 2
        text = json.dumps([call.get("function") for call in calls if isinstance(call, dict)])
        return reply.record(outcome) | {"detail": detail, "turns": turns, "calls": clip(text, 4000)}

    question = {"suite": case.suite, "case": case.name, **asdict(condition), **_settings(lab)}
    question["content"] = files.digest(asdict(case))
    line = "  {suite} {case}: {outcome}".format_map
    return cast(ToolCall, lab.measure("tool_call", question, request, line=line))


def own_suites(lab: Lab) -> list[ToolCall]:
    """Ask our own cases and the user's under each of the profile's conditions."""
    settings, records, loaded = lab.profile.tool_calls, [], set[str]()
    chosen = [case for suite in settings.suites for case in cases.own(suite)]
    chosen += [case for path in settings.files for case in cases.from_file(Path(path))]
    loads = sorted({0, settings.load_streams})
    paddings = sorted({0, settings.long_prompt_tokens or 0})

    def keep_busy() -> None:
        if lab.endpoint.start not in loaded:  # each start of the server needs its own load
            busy.close()
            busy.enter_context(background.load(lab.endpoint, lab.profile.load, loads[-1]))
            loaded.add(lab.endpoint.start)

    with contextlib.ExitStack() as busy:
        every = itertools.product(loads, paddings, (False, True), chosen)
        for streams, padding, streamed, case in every:
            condition = Condition(streamed, padding, streams)
            records.append(ask(lab, case, condition, keep_busy if streams else None))
    return records


def bfcl_subset(lab: Lab) -> list[ToolCall]:
    count = lab.profile.tool_calls.bfcl_cases
    return [ask(lab, case) for case in cases.bfcl(count)] if count else []


def measure(lab: Lab) -> Frame:
    """Ask every case. The frame has a row a call, with those that this stage asked before."""
    asked = {(record["suite"], record["content"]) for record in own_suites(lab)}
    bfcl_subset(lab)
    names, edited = ("suite", "case", "content", *CONDITIONS), {suite for suite, _ in asked}
    calls = lab.answers("tool_call", lambda r: {n: r[n] for n in names} | _settings(lab))
    # A case that has since been changed or taken out of its file no longer counts.
    return to_frame(
        r for r in calls if (r["suite"], r["content"]) in asked or r["suite"] not in edited
    )


def _faults(records: list[Json]) -> str:
    counts = Counter(record["outcome"] for record in records if record["outcome"] != "pass")
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def rates(calls: Rows) -> Frame:
    """The share of right calls, for each suite and condition."""
    rows, names = [], ("suite", *CONDITIONS)
    for place, cell in stats.cells(calls, *names).items():
        row = dict(zip(names, place, strict=True), judged=cell.judged, other=_faults(cell.trials))
        rows.append(row | cell.row())
    return to_frame(rows, *names, "pass", "judged", "low_95", "high_95", "other")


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
        labels.append(f"{', '.join([row['suite'], *said])}: {row['pass']}/{row['judged']}")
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


def _only_when(records: list[Json]) -> Iterator[Sentence]:
    """Warn of cases that fail under one condition and pass without it. The server is suspect."""

    def under(*names: str) -> list[Json]:
        return [r for r in records if tuple(name for name in CONDITIONS if r[name]) == names]

    plain = {(r["suite"], r["case"]) for r in under() if r["outcome"] == "pass"}
    for name, when in CONDITIONS.items():
        wrong = [r for r in under(name) if r["outcome"] not in ("pass", *UNJUDGED)]
        if faults := _faults([r for r in wrong if (r["suite"], r["case"]) in plain]):
            text = "Cases that otherwise pass fail {when}: {faults}."
            yield say(text, when=say(when), faults=faults)


def conclude(calls: Rows, profile: Profile) -> Conclusion:
    """Sum up the calls. It fails below a suite's pass mark, or on a garbled or missing reply."""
    records, settings = to_rows(calls), profile.tool_calls
    found = Conclusion([], list(_only_when(records)))
    text = "{suite}: {passed} of {judged} calls were right (95% interval {low:.0%} to {high:.0%})."
    for (suite,), cell in stats.cells(records, "suite").items():
        counts, (low, high) = {"passed": cell.passed, "judged": cell.judged}, cell.interval
        found.lines.append(say(text, suite=suite, low=low, high=high, **counts))
        if faults := _faults(cell.trials):
            found.lines.append(say("{suite}, the rest: {faults}.", suite=suite, faults=faults))
        mark = settings.bfcl_pass_mark if suite == "bfcl" else settings.pass_mark
        found += cell.against_mark(mark) if mark else Conclusion([])
    whole = stats.Cell(records)
    if records and found.passed and not profile.model.is_ours:  # our own models call no tools
        found += whole.against_mark(0)
    found += Conclusion(whole.unanswered(), passed=not whole.unanswered())
    # A stand-in copies the tools that are spelt out to it, or loops on them, on a sound server too.
    is_weak = profile.model.stand_in and settings.tools_in_prompt and whole.passed
    excused = (form.ECHO, form.LOOP) if is_weak else ()
    found += stats.Cell([r for r in records if r.get("flaw") not in excused]).in_form()
    found.warnings += stats.Cell([r for r in records if r.get("flaw") in excused]).in_form().lines
    if settings.tools_in_prompt and records:
        found.warnings.append(say("The tools were also spelt out in the prompt, with an example."))
    return replace(found, badges=[whole.badge("tool calls", found.passed)] if records else [])


def _published(lab: Lab, study: Json) -> Conclusion | None:
    text = "Exact calls on the study's own BFCL subset: {low} to {high} of {total}."
    return Conclusion([say(text, **study["bfcl"])]) if "bfcl" in study else None


def _verdicts(records: list[Any]) -> Iterator[Verdict]:
    yield from needle.verdicts(records)  # those with and without speculation
    for r in (r for r in records if r["kind"] == "tool_call"):
        cell = (r["case"], str(r.get("settings")), *(r[name] for name in CONDITIONS))
        total, right = f"tool calls, {r['suite']}", stats.is_right(r)
        yield Verdict(total, None, cell, right)
        for when in [CONDITIONS[name] for name in CONDITIONS if r[name]] or ["plain"]:
            yield Verdict(None, f"tool calls, {when}", (r["suite"], *cell), right)


Experiment(
    "07",
    "tool_calls",
    "Tool calls",
    needs=(
        *("tool_calls.suites", "tool_calls.files"),
        *("tool_calls.bfcl_cases", "tool_calls.speculation_toggle"),
    ),
    place=40,
    published=_published,
    asks=("needle", "tool_call"),
    verdicts=_verdicts,
).register()
