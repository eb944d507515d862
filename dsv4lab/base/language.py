"""The workbench's words in Chinese. zh.yaml is keyed by the English.

What has no translation stays in English.
"""

import functools
import re
from typing import Any

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.conclusion import fill

LANGUAGES = ("en", "zh")
HOLES = {"{}": "(.+?)", "{:n}": r"(\d[\d.,]*[KM]?)"}  # in a key: any text, and a number
# These values of a sentence are our own words, though they are stored as plain text.
OURS = ("hardware", "engine", "what", "fault", "credit", "detail")
LONGEST_PHRASE = 400


@functools.cache
def chinese() -> dict[str, str]:
    """Each English line with its Chinese. A folder's lines are in that folder's zh.yaml."""
    lines: dict[str, str] = {}
    for path in sorted(workspace.PACKAGE.rglob("zh.yaml")):
        lines |= files.data_beside(str(path), path.name)
    return lines


@functools.cache
def _patterns() -> list[tuple[re.Pattern[str], str]]:
    keys = sorted((k for k in chinese() if any(hole in k for hole in HOLES)), key=len, reverse=True)
    parts = (re.split(r"(\{(?::n)?\})", key) for key in keys)
    patterns = ("".join(HOLES.get(part) or re.escape(part) for part in each) for each in parts)
    return [(re.compile(each), chinese()[key]) for each, key in zip(patterns, keys, strict=True)]


def phrase(text: str) -> str:
    """Plain text in Chinese, such as a figure's label. Each line is looked up by itself."""
    if text in chinese() and "{" not in text:
        return chinese()[text]
    if "\n" in text:
        return "\n".join(map(phrase, text.split("\n")))
    for end in reversed([found.end() for found in re.finditer(r"\. ", text[:LONGEST_PHRASE])]):
        if text[: end - 1] in chinese():  # a fix is several of our sentences
            return phrase(text[: end - 1]) + phrase(text[end:])
    for pattern, translated in _patterns() if len(text) <= LONGEST_PHRASE else ():
        if found := pattern.fullmatch(text):
            return translated.format(*map(phrase, found.groups()))
    return text


def translate(code: str, said: Any) -> str:
    """A phrase, a stored sentence, or a mapping of languages to an author's own texts."""
    if hasattr(said, "to_json"):
        said = said.to_json()
    if not isinstance(said, dict):
        return phrase(str(said)) if code == "zh" else str(said)
    if "template" not in said:
        return str(said.get(code) or next(iter(said.values())))
    if code != "zh":
        return str(said["text"])
    values = {
        name: translate(code, v) if type(v) is dict or (name in OURS and type(v) is str) else v
        for name, v in said["values"].items()
    }
    try:  # a run's own template is never formatted, since a run may come from anyone
        return fill(chinese()[said["template"]], values)
    except (KeyError, ValueError, IndexError):
        return phrase(str(said["text"]))
