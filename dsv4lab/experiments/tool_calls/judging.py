"""A call's outcome, which says in which way it went wrong.

Where the question is about locker 12:

get_locker_code(locker=12)    pass
get_locker_code(locker=13)    wrong_arguments
get_locker_code(locker="12")  invalid_arguments, since the tool's schema wants a number
get_locker_codes(locker=12)   near_miss_name
"I cannot know that."         no_call
"""

import json
import re
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import form
from dsv4lab.client.reply import Reply, flaw_in_arguments
from dsv4lab.conclusion import clip
from dsv4lab.experiments.tool_calls import tool_files
from dsv4lab.experiments.tool_calls.cases import Case

TOOL_MARKUP = form.LEAKS[form.MARKUP]
MAY_BE_UNFINISHED = ("no_call", "leaked_markup", "invalid_arguments")


class Judgement(NamedTuple):
    outcome: str
    detail: str = ""


class Call(NamedTuple):
    name: str
    arguments: Any


def inspected(reply: Reply, prompt: str, model: form.Model) -> Reply:
    """The reply, marked with any flaw in its text or its arguments.

    A call that is cut off or that a weak model wrote badly stays text, so its markup is no flaw.
    """
    cut = reply.finish_reason == "length"
    flaw = replace(reply, text=form.without_markup(reply.text)).inspected(prompt, model).flaw
    if not flaw:
        flaw = flaw_in_arguments(reply.tool_calls, prompt, cut=cut, ignore_markup=True)
    leak = TOOL_MARKUP.search(f"{reply.text}{reply.tool_calls}")
    if leak and not (flaw or cut or model == "weak"):
        flaw = form.Flaw(form.MARKUP, leak.start())
    return replace(reply, flaw=flaw)


def judge(reply: Reply, case: Case, second_turn: bool = False) -> Judgement:
    """Judge a reply's calls, or in the second turn its answer to the tool's result."""
    if reply.failure:
        return Judgement(reply.failure, str(reply.problem))
    if reply.garbled and reply.flaw and reply.flaw.kind != form.MARKUP:
        return Judgement("garbled", reply.flaw.kind)
    if second_turn:
        return _judge_answer(reply, case.answer)
    judgement = _judge_calls(reply, case)
    if judgement.outcome in MAY_BE_UNFINISHED and reply.finish_reason == "length":
        return Judgement("cut_off", "the tokens ran out")
    return judgement


def _judge_answer(reply: Reply, result: str) -> Judgement:
    if leak := TOOL_MARKUP.search(reply.text):
        return Judgement("leaked_markup", leak[0])
    if holds_result(reply.text, result):
        return Judgement("pass")
    outcome = "cut_off" if reply.finish_reason == "length" else "result_ignored"
    return Judgement(outcome, clip(reply.text, 200))


def holds_result(answer: str, result: str) -> bool:
    """A number may be written with commas, and may not be a part of a longer one."""
    pattern = rf"(?<!\d){re.escape(result.replace(',', ''))}(?!\d)"
    return bool(re.search(pattern, answer.replace(",", "")))


def _judge_calls(reply: Reply, case: Case) -> Judgement:
    functions = [
        files.section(call, "function") for call in reply.tool_calls if isinstance(call, dict)
    ]
    if leak := TOOL_MARKUP.search(reply.text + json.dumps(functions, ensure_ascii=False)):
        return Judgement("leaked_markup", leak[0])
    if not functions:
        return Judgement("no_call", clip(reply.text, 200))

    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case.tools}
    calls = []
    for function in functions:
        name = str(function.get("name"))
        if name not in schemas:
            return _unknown_tool(name, list(schemas))
        try:
            calls.append(Call(name, json.loads(function.get("arguments") or "{}")))
        except (ValueError, TypeError, RecursionError):
            text = clip(str(function.get("arguments")), 200)
            return Judgement("invalid_arguments", f"not JSON: {text}")
    return _judge_arguments(calls, case, schemas)


def _unknown_tool(name: str, offered: list[str]) -> Judgement:
    if near := get_close_matches(name.lower(), offered, n=1, cutoff=0.75):
        return Judgement("near_miss_name", f"{name}, for {near[0]}")
    return Judgement("wrong_tool", name)


def _judge_arguments(calls: list[Call], case: Case, schemas: dict[str, Json]) -> Judgement:
    violations = (tool_files.violation(schemas[call.name], call.arguments) for call in calls)
    violation = next(filter(None, violations), None)
    has_as_many = len(calls) == len(case.expected) and len(calls) <= tool_files.MOST_CALLS
    matches = has_as_many and all_match(calls, case.expected, case.exact)
    if matches and (case.exact or not violation):  # a few of BFCL's answers break their own schema
        return Judgement("pass")
    if violation:
        return Judgement("invalid_arguments", violation)
    called = sorted(call.name for call in calls)
    if set(called) != {name for expected in case.expected for name in expected}:
        return Judgement("wrong_tool", ", ".join(called))
    return Judgement("wrong_arguments", clip(json.dumps([call.arguments for call in calls]), 300))


def all_match(calls: list[Call], expected: list[Json], exact: bool) -> bool:
    """Whether each call matches another one of those expected, in any order."""
    if not calls:
        return True
    call, *other_calls = calls
    for index, wanted in enumerate(expected):
        if call.name in wanted and _object_matches(call.arguments, wanted[call.name], exact):
            other_expected = expected[:index] + expected[index + 1 :]
            if all_match(other_calls, other_expected, exact):
                return True
    return False


def _object_matches(given: Any, allowed: Json, exact: bool) -> bool:
    """Whether each key has one of its allowed values. With `exact`, there may be no other key."""
    if not isinstance(given, dict):
        return False
    if exact and given.keys() - allowed.keys():
        return False
    for key, value in allowed.items():
        choices = value if isinstance(value, list) else [value]
        if key in given:
            is_allowed = any(_same(given[key], choice) for choice in choices)
        else:
            is_allowed = "" in choices
        if not is_allowed:
            return False
    return True


def _same(given: Any, wanted: Any) -> bool:
    """Whether two values match. Case and spaces do not count. 2 is 2.0, but not "2" or true."""
    if isinstance(wanted, dict):
        return _object_matches(given, wanted, exact=True)
    if isinstance(wanted, list):
        is_as_long = isinstance(given, list) and len(given) == len(wanted)
        return is_as_long and all(map(_same, given, wanted))
    if isinstance(wanted, str) and isinstance(given, str):
        return "".join(given.casefold().split()) == "".join(wanted.casefold().split())
    return isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)
