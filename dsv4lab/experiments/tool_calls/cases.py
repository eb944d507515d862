"""Tool-call cases: our own suites, those in a user's file, and BFCL's.

The Berkeley Function Calling Leaderboard's cases are Apache-2.0, written and labelled by the
Gorilla project. They are fetched from its package when first needed. The judge is ours, so a score
here is not a leaderboard score.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.experiments.tool_calls import tool_files
from dsv4lab.server import installing

BFCL = "bfcl"  # the name of its suite
RELEASE = "bfcl-eval==2026.3.23"
SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
CATEGORIES = ("simple_python", "multiple", "parallel")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}
SEED = 0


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

    def digest(self) -> str:
        """A hash of the case's content, which is part of its records' ids."""
        return files.digest(self._content())

    def _content(self) -> Json:
        names = ("suite", "name", "messages", "tools", "expected", "result", "exact", "examples")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class UsersCase(Case):
    """A case from a user's file, whose answer need not repeat the whole result."""

    expect: str | None = None

    @property
    def answer(self) -> str:
        return self.expect or super().answer

    def _content(self) -> Json:
        return super()._content() | {"expect": self.expect}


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
    data = files.data_beside(__file__, f"{suite}.yaml")
    tools = [
        _tool(name, tool["about"], _own_schema(tool["arguments"]))
        for name, tool in data["tools"].items()
    ]
    return [
        Case(
            suite,
            name,
            messages=[{"role": "user", "content": case["ask"]}],
            tools=tools,
            expected=[case["call"]],
            result=case.get("result"),
            examples=data.get("examples", []),
        )
        for name, case in data["cases"].items()
    ]


def from_file(path: Path) -> list[Case]:
    """The cases in a user's file. Their suite is the file's name."""
    given = tool_files.read(path)
    tools = [{"type": "function", "function": tool.as_sent()} for tool in given.tools]
    return [
        UsersCase(
            path.name,
            str(case.name),
            messages=[*case.before, {"role": "user", "content": case.ask}],
            tools=tools,
            expected=[{call.name: tool_files.choices(call.arguments)[0]} for call in case.calls],
            result=case.result,
            expect=case.expect,
        )
        for case in given.cases
    ]


def _bfcl_schema(node: Json) -> Json:
    """A JSON Schema from one of BFCL's, which name Python's types."""
    schema: Json = {key: value for key, value in node.items() if key not in ("type", "optional")}
    if node.get("type", "any") != "any":
        schema["type"] = TYPES.get(node["type"], node["type"])
    if "properties" in node:
        children = node["properties"].items()
        schema["properties"] = {name: _bfcl_schema(child) for name, child in children}
    if "items" in node:
        schema["items"] = _bfcl_schema(node["items"])
    return schema


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def bfcl(count: int) -> list[Case]:
    """Take `count` of BFCL's cases, from each category in turn. A larger count only adds cases."""
    data = installing.unpacked(RELEASE, sha256=[SHA256]) / "bfcl_eval" / "data"
    columns = []
    for category in CATEGORIES:
        file = f"BFCL_v4_{category}.json"
        answers = {
            row["id"]: row["ground_truth"] for row in _lines(data / "possible_answer" / file)
        }
        rows = _lines(data / file)
        Random(f"{SEED} {category}").shuffle(rows)
        columns.append([_bfcl_case(row, answers[row["id"]]) for row in rows])
    return [case for turn in zip(*columns, strict=False) for case in turn][:count]


def _bfcl_case(row: Json, answer: list[Json]) -> Case:
    tools = []
    for offered in row["function"]:
        name = offered["name"].replace(".", "_")  # the API allows no dot in a tool's name
        tools.append(_tool(name, offered["description"], _bfcl_schema(offered["parameters"])))
    expected = [{name.replace(".", "_"): given for name, given in call.items()} for call in answer]
    return Case(BFCL, row["id"], row["question"][0], tools, expected, exact=True)
