"""The numbers in a stage's conclusion, by the names of its sentences' placeholders.

A stage that concluded with

    say("Found {passed} of {total} keys.", passed=11, total=12)

gives an article the names `run.needle.passed` and `run.needle.total`. docs/article.md promises
them, so a placeholder in a conclusion is a public name, and must not be renamed. This is the only
code that looks inside a stored sentence.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dsv4lab.report.views import Line


class Share(float):
    """A number that is shown in percent."""


class Value(NamedTuple):
    value: Any
    sentence: str  # the first that has it


def by_name(lines: list[Line]) -> dict[str, Value]:
    """Each value in these sentences. One that two of them give differently has no name."""
    values: dict[str, Value] = {}
    ambiguous = set()
    for line in lines:
        for name, value in _placeholders(line):
            first = values.setdefault(name, Value(value, line["text"]))
            if first.value != value:
                ambiguous.add(name)
    return {name: value for name, value in values.items() if name not in ambiguous}


def _placeholders(line: Line) -> Iterator[tuple[str, Any]]:
    """The names and values in a stored sentence, and in those that it is made of."""
    for name, value in line["values"].items():
        if isinstance(value, dict):
            yield from _placeholders(value)
        elif isinstance(value, int | float) and _is_in_percent(name, line["template"]):
            yield name, Share(value)
        else:
            yield name, value


def _is_in_percent(name: str, template: str) -> bool:
    """Whether the template writes this placeholder as in {share:.0%}."""
    return re.search(rf"\{{{re.escape(name)}:[^}}]*%\}}", template) is not None
