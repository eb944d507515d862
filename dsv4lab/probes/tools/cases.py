"""The workbench's own tool sets, and what to ask of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import yaml

from dsv4lab.files import Json


@dataclass(frozen=True)
class Case:
    """`expected` holds each call as {name: {argument: [values that are right]}}.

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


def as_tool(name: str, description: str, parameters: Json) -> Json:
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _tool(name: str, spec: Json) -> Json:
    """An argument whose name ends in ? is optional, and plain text describes a string."""
    arguments = {
        k: {"type": "string", "description": v} if isinstance(v, str) else v
        for k, v in spec["arguments"].items()
    }
    schema = {
        "type": "object",
        "properties": {key.rstrip("?"): value for key, value in arguments.items()},
        "required": [key for key in arguments if not key.endswith("?")],
        "additionalProperties": False,
    }
    return as_tool(name, spec["about"], schema)


def own(suite: str) -> list[Case]:
    data = yaml.safe_load((Path(__file__).parent / f"{suite}.yaml").read_text(encoding="utf-8"))
    tools = [_tool(name, spec) for name, spec in data["tools"].items()]
    return [
        Case(
            suite,
            name,
            [{"role": "user", "content": case["ask"]}],
            tools,
            [case["call"]],
            case.get("result"),
            examples=data.get("examples", []),
        )
        for name, case in data["cases"].items()
    ]
