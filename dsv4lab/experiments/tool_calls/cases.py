"""Tool-call cases, ours and BFCL's, and the judge that says in which way a call went wrong.

The Berkeley Function Calling Leaderboard's cases are Apache-2.0, written and labelled by the
Gorilla project. They are fetched from its package when first needed. The judge is ours, so a score
here is not a leaderboard score.
"""

import json
import re
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from random import Random
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import form
from dsv4lab.client.reply import Reply, arguments_text
from dsv4lab.conclusion import clip
from dsv4lab.experiments.tool_calls import tool_files
from dsv4lab.server import engines

RELEASE = "bfcl-eval==2026.3.23"
SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
CATEGORIES = ("simple_python", "multiple", "parallel")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}
SEED = 0
MARKUP = form.LEAKS[form.MARKUP]
SPELT_OUT = files.data_beside(__file__, "spelt_out.yaml")  # for tool_calls.tools_in_prompt


@dataclass(frozen=True)
class Case:
    """One question. `expected` holds each call as {name: {argument: [values that are right]}}.

    Among the values, "" means that the argument may be left out. With a `result`, the call is
    answered in a second turn, and the model has to repeat it.
    """

    suite: str
    name: str
    messages: list[Json]
    tools: list[Json]
    expected: list[Json]
    result: str | None = None
    exact: bool = False  # an argument that `expected` does not name is wrong
    examples: list[Json] = field(default_factory=list)  # shown where the tools are spelt out

    @property
    def answer(self) -> str:
        """What the reply to the tool's result must hold."""
        return self.result or ""


@dataclass(frozen=True)
class UsersCase(Case):
    """A case from a user's file, whose answer need not repeat the whole result."""

    expect: str | None = None

    @property
    def answer(self) -> str:
        return self.expect or super().answer


def _tool(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _own_schema(arguments: Json) -> Json:
    """A JSON Schema from our YAML. A name ending in ? is optional, and text describes a string."""
    properties = {}
    for key, spec in arguments.items():
        as_text = {"type": "string", "description": spec}
        properties[key.rstrip("?")] = as_text if isinstance(spec, str) else spec
    required = [key for key in arguments if not key.endswith("?")]
    schema = {"type": "object", "properties": properties, "required": required}
    return schema | {"additionalProperties": False}


def own(suite: str) -> list[Case]:
    """The cases of one of our own suites."""
    data, found = files.data_beside(__file__, f"{suite}.yaml"), []
    tools = [_tool(n, t["about"], _own_schema(t["arguments"])) for n, t in data["tools"].items()]
    examples = data.get("examples", [])
    for name, case in data["cases"].items():
        asked, result = [{"role": "user", "content": case["ask"]}], case.get("result")
        found.append(Case(suite, name, asked, tools, [case["call"]], result, examples=examples))
    return found


def from_file(path: Path) -> list[Case]:
    """The cases in a user's file. Their suite is the file's name."""
    given, found = tool_files.read(path), list[Case]()
    tools = [{"type": "function", "function": t.model_dump(exclude_none=True)} for t in given.tools]
    for case in given.cases:
        asked = [*case.before, {"role": "user", "content": case.ask}]
        calls = [{call.name: tool_files.choices(call.arguments)[0]} for call in case.calls]
        name, expect = str(case.name), case.expect
        found.append(UsersCase(path.name, name, asked, tools, calls, case.result, expect=expect))
    return found


def _schema(node: Json) -> Json:
    """A JSON Schema from one of BFCL's, which name Python's types."""
    schema: Json = {key: value for key, value in node.items() if key not in ("type", "optional")}
    if node.get("type", "any") != "any":
        schema["type"] = TYPES.get(node["type"], node["type"])
    if "properties" in node:
        schema["properties"] = {name: _schema(child) for name, child in node["properties"].items()}
    if "items" in node:
        schema["items"] = _schema(node["items"])
    return schema


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def bfcl(count: int) -> list[Case]:
    """Take `count` of BFCL's cases, from each category in turn. A larger count only adds cases."""
    data = engines.unpacked(RELEASE, sha256=[SHA256]) / "bfcl_eval" / "data"
    columns = []
    for category in CATEGORIES:
        file = f"BFCL_v4_{category}.json"
        answers = {r["id"]: r["ground_truth"] for r in _lines(data / "possible_answer" / file)}
        rows = _lines(data / file)
        Random(f"{SEED} {category}").shuffle(rows)
        columns.append([_case(row, answers[row["id"]]) for row in rows])
    return [case for turn in zip(*columns, strict=False) for case in turn][:count]


def _case(row: Json, answer: list[Json]) -> Case:
    tools = []
    for offered in row["function"]:
        name = offered["name"].replace(".", "_")  # the API allows no dot in a tool's name
        tools.append(_tool(name, offered["description"], _schema(offered["parameters"])))
    expected = [{name.replace(".", "_"): given for name, given in call.items()} for call in answer]
    return Case("bfcl", row["id"], row["question"][0], tools, expected, exact=True)


def inspected(reply: Reply, prompt: str, model: form.Model) -> Reply:
    """The reply with any flaw in its text or its arguments.

    A call that is cut off or that a weak model wrote badly stays text, so its markup is no flaw.
    """
    cut = reply.finish_reason == "length"
    flaw = replace(reply, text=MARKUP.sub("x", reply.text)).inspected(prompt, model).flaw
    for call in reply.tool_calls:
        text = arguments_text(call)
        flaw = flaw or form.find(MARKUP.sub("x", text), prompt, cut=cut, model="weak", copies=True)
    leak = MARKUP.search(f"{reply.text}{reply.tool_calls}")
    if leak and not (flaw or cut or model == "weak"):
        flaw = form.Flaw(form.MARKUP, leak.start())
    return replace(reply, flaw=flaw)


def judge(reply: Reply, case: Case, second_turn: bool = False) -> tuple[str, str]:
    """Judge a reply's calls, or its answer to the tool's result. Gives the outcome and a detail."""
    if reply.failure:
        return reply.failure, str(reply.problem)
    if reply.garbled and reply.flaw and reply.flaw.kind != form.MARKUP:
        return "garbled", reply.flaw.kind
    if second_turn:
        return _judge_answer(reply, case.answer)
    outcome, detail = _judge_calls(reply, case)
    unfinished = outcome in ("no_call", "leaked_markup", "invalid_arguments")
    if unfinished and reply.finish_reason == "length":
        return "cut_off", "the tokens ran out"
    return outcome, detail


def _judge_calls(reply: Reply, case: Case) -> tuple[str, str]:
    functions = [files.section(c, "function") for c in reply.tool_calls if isinstance(c, dict)]
    if leak := MARKUP.search(reply.text + json.dumps(functions, ensure_ascii=False)):
        return "leaked_markup", leak[0]
    if not functions:
        return "no_call", clip(reply.text, 200)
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
            return "invalid_arguments", f"not JSON: {clip(str(function.get('arguments')), 200)}"
        calls.append((name, arguments))
    violations = [v for name, given in calls if (v := tool_files.violation(schemas[name], given))]
    as_many = len(calls) == len(case.expected) <= tool_files.MOST_CALLS
    matched = as_many and _all_match(calls, case.expected, case.exact)
    if matched and (case.exact or not violations):  # a few of BFCL's answers break their own schema
        return "pass", ""
    if violations:
        return "invalid_arguments", violations[0]
    made = sorted(name for name, _ in calls)
    if set(made) != {name for call in case.expected for name in call}:
        return "wrong_tool", ", ".join(made)
    return "wrong_arguments", clip(json.dumps([arguments for _, arguments in calls]), 300)


def _all_match(calls: list[tuple[str, Any]], expected: list[Json], exact: bool) -> bool:
    """Whether each call matches one of those expected, in any order."""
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
    """Whether two values match. Case and spaces do not count. 2 is 2.0, but not "2" or true."""
    if isinstance(wanted, dict):
        return _object_matches(given, wanted, True)
    if isinstance(wanted, list):
        as_long = isinstance(given, list) and len(given) == len(wanted)
        return as_long and all(map(_same, given, wanted))
    if isinstance(wanted, str) and isinstance(given, str):
        return "".join(given.casefold().split()) == "".join(wanted.casefold().split())
    return isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)


def _judge_answer(reply: Reply, result: str) -> tuple[str, str]:
    """Judge the second turn, after the tool's result."""
    if leak := MARKUP.search(reply.text):
        return "leaked_markup", leak[0]
    alone = rf"(?<!\d){re.escape(result.replace(',', ''))}(?!\d)"
    if re.search(alone, reply.text.replace(",", "")):
        return "pass", ""
    return "cut_off" if reply.finish_reason == "length" else "result_ignored", clip(reply.text, 200)
