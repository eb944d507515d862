"""A seeded subset of the Berkeley Function Calling Leaderboard, from its makers' package.

The cases are Apache-2.0, written and labelled by the Gorilla project. They are fetched when first
needed. The checker is ours, so a score here is not a leaderboard score.
"""

from __future__ import annotations

import json
from pathlib import Path
from random import Random
from typing import Any

from dsv4lab.files import Json
from dsv4lab.prepare import packages
from dsv4lab.probes.tools.cases import Case, as_tool

RELEASE = "bfcl-eval==2026.3.23"
SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
CATEGORIES = ("simple_python", "multiple", "parallel")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}
SEED = 0


def _schema(node: Json) -> Json:
    """Its schemas name Python's types."""
    schema: Json = {key: value for key, value in node.items() if key not in ("type", "optional")}
    if node.get("type", "any") != "any":
        schema["type"] = TYPES.get(node["type"], node["type"])
    if "properties" in node:
        schema["properties"] = {name: _schema(child) for name, child in node["properties"].items()}
    if "items" in node:
        schema["items"] = _schema(node["items"])
    return schema


def _name(dotted: str) -> str:
    return dotted.replace(".", "_")  # the API allows no dot in a tool's name


def _lines(path: Path) -> list[Any]:
    return [
        json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line.strip()
    ]


def cases(count: int) -> list[Case]:
    """The categories in turn. A smaller count gives the first cases of a larger one."""
    data = packages.unpacked(RELEASE, sha256=[SHA256]) / "bfcl_eval" / "data"
    columns = []
    for category in CATEGORIES:
        file = f"BFCL_v4_{category}.json"
        answers = {
            row["id"]: row["ground_truth"] for row in _lines(data / "possible_answer" / file)
        }
        rows = _lines(data / file)
        Random(f"{SEED} {category}").shuffle(rows)
        columns.append([_case(row, answers[row["id"]]) for row in rows])
    return [case for turn in zip(*columns, strict=False) for case in turn][:count]


def _case(row: Json, answer: list[Json]) -> Case:
    tools = [
        as_tool(_name(f["name"]), f["description"], _schema(f["parameters"]))
        for f in row["function"]
    ]
    expected = [{_name(name): arguments for name, arguments in call.items()} for call in answer]
    return Case("bfcl", row["id"], row["question"][0], tools, expected, exact=True)
