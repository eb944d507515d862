"""The symptoms of any stage: a server that does not start, and a question of one's own."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client.replay import ends_in_the_start_of, holds_expected
from dsv4lab.client.reply import MAX_STORED_CHARS
from dsv4lab.lab import asking
from dsv4lab.lab.asking import EVERY_SCRIPT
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

NO_START = "no start"
ERROR_CLASS = re.compile(r"[\w.]{1,80}(Error|Exception)\b")


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    for record in stage.wrong("ask"):
        if body := _as_it_was_asked(stage, record):
            yield of_a_request(stage, record, body, None, [record])
    for failure in stage.of("failure"):
        was_in_a_request = "id" in failure or "of_request" in failure
        if failure["log"] and not was_in_a_request and not _came_up_later(stage, failure):
            yield _no_start(failure)


def _came_up_later(stage: FailedStage, failure: Any) -> bool:
    """Whether the same server then answered, so that this failure is not what failed the stage."""
    later = [r for r in stage.records if r["time"] > failure["time"] and r.get("prompt_tokens")]
    return any(stage.settings(record) == stage.settings(failure) for record in later)


def _no_start(failure: Any) -> Symptom:
    diagnosis = failure["diagnosis"]
    title = "the server does not come up"
    if error_class := ERROR_CLASS.match(diagnosis["exception"]):
        title += f" ({error_class[0]})"
    body = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    return Symptom(
        title,
        expected="The server starts, and generates a token.",
        got=failure["what"],
        record=failure,
        rounds=[[Request(body, {})]],
        judge=judge_any_token,
        tries=1,
        script_note="No answer counts as the fault. `--wait SECONDS` waits for the start.",
        options={"fault": NO_START},
    )


def judge_any_token(asked: list[Asked]) -> Iterator[Wrong]:
    if not (asked[0].reply.text or asked[0].reply.completion_tokens):
        yield Wrong("the reply held no token")


def _as_it_was_asked(stage: FailedStage, record: Any) -> Json | None:
    """The body of a `lab.ask`. Its record lacks some of it, so a guess counts if its hash fits."""
    if len(record["prompt"]) >= MAX_STORED_CHARS:
        return None
    prompts = [record["prompt"]]
    with contextlib.suppress(ValueError, RecursionError):  # messages are stored as JSON
        prompts.append(json.loads(record["prompt"]))
    fields = asking.body(record, record["max_tokens"], None, None, "chat")
    for prompt in prompts:
        for style in ("chat", "completion"):
            for thinking in (None, False, True):
                question = asking.Question(prompt, fields, style, thinking)
                samples = range(100) if question.is_sampled else [0]
                if any(question.columns(n)["request"] == record["request"] for n in samples):
                    body = stage.body(record, prompt, style)
                    if style == "chat" and thinking is not None:
                        body["chat_template_kwargs"] = {"thinking": thinking}
                    return body | fields
    return None


def of_a_request(
    stage: FailedStage, record: Any, body: Json, expected: str | None, alike: list[Any]
) -> Symptom:
    """A request of the user's. Its reply must be in good form, and hold any `expected` text."""
    return Symptom(
        what_is_wrong(record, "a wrong answer"),
        expected=f"A reply that contains {expected!r}." if expected else "A reply in plain text.",
        got=got(record),
        record=record,
        rounds=[[request_for(stage, record, body, expected)]],
        judge=judge_text,
        tries=tries_for(alike),
        seen=[tally(alike, lambda _: "")],
    )


def request_for(stage: FailedStage, record: Any, body: Json, expected: str | None) -> Request:
    strength = stage.strength(record) if "messages" in body else "weak"
    return Request(body, {"text": expected or "", "model": strength})


def judge_text(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply is not garbled, and holds the text that is expected."""
    for each in asked:
        reply = each.reply.inspected(each.prompt + EVERY_SCRIPT, each.expect["model"], copies=True)
        said = reply.text + "".join(map(str, reply.tool_calls))
        if reply.flaw:
            yield Wrong(f"the reply has {reply.flaw.kind}: {(said or reply.reasoning)[:300]!r}")
        elif not said.strip():
            raise CannotTell("the tokens ran out before the answer began")
        elif not holds_expected(said, each.expect["text"]):
            if reply.finish_reason == "length" and ends_in_the_start_of(said, each.expect["text"]):
                raise CannotTell(f"the tokens ran out before the answer was whole: {said[-300:]!r}")
            yield Wrong(f"expected {each.expect['text']!r}, got {said[:300]!r}")
