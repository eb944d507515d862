"""A tool call that went wrong, for a bug report."""

import json
from collections.abc import Iterator
from typing import Any

from dsv4lab.experiments.tool_calls import judging
from dsv4lab.experiments.tool_calls.judging import Call
from dsv4lab.report.bug_report.runner import Asked, CannotTell, Wrong
from dsv4lab.report.bug_report.symptom import (
    FailedStage,
    Request,
    Symptom,
    got,
    tally,
    tries_for,
    what_is_wrong,
)

TITLES = {
    "no_call": "text in place of a tool call",
    "wrong_tool": "the wrong tool is called",
    "near_miss_name": "a tool's name is misspelt",
    "invalid_arguments": "a tool call has invalid arguments",
    "wrong_arguments": "a tool call has wrong arguments",
    "leaked_markup": "tool markup leaks into the reply",
    "tools_dropped": "the chat template leaves the tools out",
    "result_ignored": "a tool's result is ignored",
}


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    """What no model does by itself comes first, and then the plainest condition."""

    def order(record: Any) -> tuple[Any, ...]:
        may_be_the_model = (
            not (record["error"] or record.get("flaw")) and record["outcome"] != "leaked_markup"
        )
        return (
            may_be_the_model,
            record["load_streams"],
            record["padding_tokens"],
            record["streamed"],
        )

    for record in sorted(stage.wrong("tool_call"), key=order):
        if kept := stage.kept_text("prompts", record.get("request_file")):
            yield _symptom(stage, record, json.loads(kept))


def _symptom(stage: FailedStage, record: Any, kept: Any) -> Symptom:
    body = stage.body(record, kept.pop("messages"), "chat") | {"tools": kept.pop("tools")}
    if record["streamed"]:
        body["stream"] = True
    # An argument that the schema forbids is wrong, also where the others are right.
    kept["exact"] |= record["outcome"] == "invalid_arguments"
    request = Request(body, kept | {"model": stage.strength(record)})
    same_server = [r for r in stage.of("tool_call") if r.get("settings") == record.get("settings")]
    alike = [each for each in same_server if each["content"] == record["content"]]
    if record["turns"] == 2:
        expected = f"After the tool's result, a reply that holds {kept['answer']!r}."
        seen = got(record)
    else:
        expected = "These calls, with one of the listed values for each argument:\n"
        expected += json.dumps(kept["calls"], ensure_ascii=False)
        seen = got(record) if record["error"] else f"text: {got(record)}\ncalls: {record['calls']}"
    return Symptom(
        what_is_wrong(record, TITLES.get(record["outcome"], "a wrong tool call"))
        + f" ({_label(record)})",
        expected=expected,
        got=seen,
        record=record,
        rounds=[[request] * (record["load_streams"] + 1)],
        judge=judge_calls,
        tries=tries_for([each for each in alike if _label(each) == _label(record)]),
        asked=f"The chat offers {len(body['tools'])} tools. Decoding is greedy.",
        seen=[tally(same_server, _label)],
    )


def _label(record: Any) -> str:
    words = ["streamed" if record["streamed"] else "not streamed"]
    if record["padding_tokens"]:
        words.append(f"after {record['padding_tokens']:,} tokens")
    if record["load_streams"]:
        words.append(f"among {record['load_streams']} other requests")
    return " ".join(words)


def judge_calls(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply has the expected calls, or after a tool's result the expected answer."""
    for each in asked:
        quotable = each.prompt + json.dumps([each.body["tools"], each.expect], ensure_ascii=False)
        reply = judging.inspected(each.reply, quotable, each.expect["model"])
        functions = [call["function"] for call in reply.tool_calls]
        seen = f"the text {reply.text[:300]!r}, and the calls {str(functions)[:300]}"
        if each.expect["answer"] is None:
            is_right = are_the_calls(functions, each.expect["calls"], each.expect["exact"])
        else:
            is_right = judging.holds_result(reply.text, each.expect["answer"])
        if reply.garbled and reply.flaw:
            yield Wrong(f"the reply has {reply.flaw.kind}: {seen}")
        elif reply.finish_reason == "length" and not is_right:
            raise CannotTell(f"the tokens ran out: {seen}")
        elif not is_right or judging.TOOL_MARKUP.search(reply.text):
            yield Wrong(f"expected {each.expect['answer'] or each.expect['calls']}, got {seen}")


def are_the_calls(functions: list[Any], expected: list[Any], exact: bool) -> bool:
    try:
        calls = [Call(each["name"], json.loads(each["arguments"] or "{}")) for each in functions]
    except ValueError:
        return False
    return len(calls) == len(expected) and judging.all_match(calls, expected, exact)
