"""YAML as plain data, within limits, with no guessing at types.

YAML's own typing turns 0731 into 473 and `no` into False. Here an unquoted scalar stays text,
marked `Bare`, until the schema says what it has to be.
"""

from __future__ import annotations

import re
from typing import Any

import yaml

from dsv4lab.errors import BadInput

MAX_BYTES = 256 << 10
MAX_DEPTH = 12
MAX_VALUES = 10_000
NULLS = ("", "~", "null", "Null", "NULL", "None")


class Bare(str):
    """A scalar that was written without quotes."""


def parse(text: str, origin: str) -> Any:
    # Word processors and chat windows turn spaces into these, and editors indent with tabs.
    text = text.replace("\u00a0", " ").replace("\u3000", "  ").replace("\u200b", "").expandtabs(2)
    text = re.sub(r"(?m)^```\w*[ ]*$", "", text)  # pasted with its Markdown fence
    try:
        _check_nesting(text, origin)
        node = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
    return None if node is None else _Reader(origin).read(node, 0)


def _check_nesting(text: str, origin: str) -> None:
    """The composer recurses, so depth is checked on the flat stream of events first."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise BadInput(f"{origin} is nested more than {MAX_DEPTH} levels deep.")


class _Reader:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.values = 0

    def read(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if depth > MAX_DEPTH:
            raise BadInput(f"{self.origin} is nested more than {MAX_DEPTH} levels deep.")
        if self.values > MAX_VALUES:
            raise BadInput(f"{self.origin} has more than {MAX_VALUES:,} values, aliases included.")
        if isinstance(node, yaml.ScalarNode):
            if node.style:
                return node.value
            if curled := re.fullmatch("[\u201c\u2018](.*)[\u201d\u2019]", node.value):
                return curled[1]
            return None if node.value in NULLS else Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            where = f"{self.origin}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise BadInput(f"{where}: a key must be a name.")
            if key.value in own:
                raise BadInput(f"{where}: '{key.value}' is given twice.")
            value = self.read(item, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key.value] = value
        return merged | own
