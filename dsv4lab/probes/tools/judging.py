"""Whether a reply made the right calls, and if not, in which way it went wrong."""

from __future__ import annotations

import json
import re
from difflib import get_close_matches
from typing import Any

from dsv4lab.files import Json
from dsv4lab.probes.reply import Reply
from dsv4lab.probes.tools.cases import Case

MARKUP = re.compile(
    r"[|｜]DSML[|｜]|</?tool_calls?>|<[|｜]tool[▁_]call|</?function_calls>|<invoke name="
)
MOST_CALLS = 16


def judge(reply: Reply, case: Case) -> tuple[str, str]:
    """The outcome, and a detail for the reader."""
    if reply.failure:
        return reply.failure, str(reply.problem)
    outcome, detail = _judge_calls(reply, case)
    unfinished = outcome in ("no_call", "leaked_markup", "invalid_arguments")
    return (
        ("cut_off", "the tokens ran out")
        if unfinished and reply.finish_reason == "length"
        else (outcome, detail)
    )


def _judge_calls(reply: Reply, case: Case) -> tuple[str, str]:
    functions = [call.get("function") or {} for call in reply.tool_calls if isinstance(call, dict)]
    if leak := MARKUP.search(reply.text + json.dumps(functions, ensure_ascii=False)):
        return "leaked_markup", leak[0]
    if not functions:
        return "no_call", reply.text[:200]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case.tools}
    calls = []
    for function in functions:
        name = str(function.get("name"))
        if name not in schemas:
            near = get_close_matches(name.lower(), schemas, n=1, cutoff=0.75)
            return ("near_miss_name", f"{name}, for {near[0]}") if near else ("wrong_tool", name)
        try:
            arguments = json.loads(function.get("arguments") or "{}")
        except (ValueError, TypeError, RecursionError):
            return "invalid_arguments", f"not JSON: {str(function.get('arguments'))[:200]}"
        calls.append((name, arguments))
    violations = [found for name, given in calls if (found := _violation(schemas[name], given))]
    matched = len(calls) == len(case.expected) <= MOST_CALLS and _all_match(
        calls, case.expected, case.exact
    )
    if matched and (case.exact or not violations):  # a few of BFCL's answers break their own schema
        return "pass", ""
    if violations:
        return "invalid_arguments", violations[0]
    made, wanted = (
        sorted(name for name, _ in calls),
        sorted(n for call in case.expected for n in call),
    )
    if set(made) != set(wanted):
        return "wrong_tool", ", ".join(made)
    return "wrong_arguments", json.dumps([arguments for _, arguments in calls])[:300]


def _violation(schema: Json, arguments: Any) -> str | None:
    from jsonschema import Draft202012Validator

    error = next(iter(Draft202012Validator(schema).iter_errors(arguments)), None)
    return f"{error.json_path}: {error.message[:200]}" if error else None


def _all_match(calls: list[tuple[str, Any]], expected: list[Json], exact: bool) -> bool:
    """Parallel calls may come in any order."""
    if not calls:
        return True
    (name, arguments), rest = calls[0], calls[1:]
    return any(
        name in wanted
        and _object_matches(arguments, wanted[name], exact)
        and _all_match(rest, expected[:index] + expected[index + 1 :], exact)
        for index, wanted in enumerate(expected)
    )


def _object_matches(given: Any, allowed: Json, exact: bool) -> bool:
    if not isinstance(given, dict) or (exact and given.keys() - allowed.keys()):
        return False
    choices = {key: value if isinstance(value, list) else [value] for key, value in allowed.items()}
    return all(
        any(_same(given[key], choice) for choice in options) if key in given else "" in options
        for key, options in choices.items()
    )


def _same(given: Any, wanted: Any) -> bool:
    """Text is compared without case or spaces. 2 is 2.0, and neither is "2" or true."""
    if isinstance(wanted, dict):
        return _object_matches(given, wanted, True)
    if isinstance(wanted, list):
        return (
            isinstance(given, list) and len(given) == len(wanted) and all(map(_same, given, wanted))
        )
    if isinstance(wanted, str):
        return isinstance(given, str) and "".join(given.casefold().split()) == "".join(
            wanted.casefold().split()
        )
    return isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)


def judge_answer(reply: Reply, result: str) -> tuple[str, str]:
    """The second turn, after the tool's result."""
    if reply.failure:
        return reply.failure, str(reply.problem)
    if leak := MARKUP.search(reply.text):
        return "leaked_markup", leak[0]
    if re.search(rf"(?<!\d){re.escape(result)}(?!\d)", reply.text.replace(",", "")):
        return "pass", ""
    return "cut_off" if reply.finish_reason == "length" else "result_ignored", reply.text[:200]
