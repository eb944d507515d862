"""What an import gathers as it reads, its limits, and how it marks a value that it cannot know."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsv4lab.base import files, privacy
from dsv4lab.base.typed import values
from dsv4lab.errors import BadInput

TABLES = files.data_beside(__file__, "tables.yaml")
MAX_DEPTH, MAX_STEPS = 40, 2_000_000
UNKNOWN = re.compile(r"\0(\w+):(\w*)\0")
# A name with a value, as in a URL's query, a header or JSON. <eos> is a token and no key.
NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]++)["']?\s*+[=:](?=\s*+\[?["']?[^\s"'<\[])""")


def unknown(why: str, name: str = "") -> str:
    """What stands in a word for a value that cannot be known. `why` is a key in tables.yaml."""
    return f"\0{why}:{name}\0"


def why_unknown(text: str) -> str | None:
    found = UNKNOWN.search(text)
    return TABLES["unknown"][found[1]].format(name=found[2]) if found else None


def said(sentence: str, **facts: object) -> str:
    return str(TABLES["sentences"][sentence]).format(**facts)


@dataclass
class Reading:
    source: Path
    given: dict[str, str]  # the variables of --var
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    assumed: set[str] = field(default_factory=set)  # variables that were taken as not set
    others: set[str] = field(default_factory=set)  # commands that start no server
    secrets: set[str] = field(default_factory=set)
    written: dict[str, str] = field(default_factory=dict)  # the files that the script would write
    depth: int = 0
    steps: int = 0

    def leave(self, what: str, why: str) -> None:
        self.left_out.append(f"{UNKNOWN.sub('...', what)[:400]}: {why}.")

    def text_of(self, path: str) -> str:
        """A file that the source writes or names. A pipe or a device would never end."""
        if path not in self.written and not os.path.isfile(path):  # noqa: PTH113
            raise BadInput(why_unknown(path) or "there is no such file here")
        text = self.written.get(path) or files.read_text(Path(path), values.MAX_BYTES)
        self.spend(len(text))
        return text

    def remember(self, name: str, *given: str) -> None:
        """Keep a key in mind, so that it is known again under another name."""
        if privacy.is_secret(name):
            known = (key for key in given if "\0" not in key)
            self.secrets |= {key for key in known if len(key) >= privacy.SHORTEST_SECRET}

    def holds_a_key(self, name: str, value: Any) -> bool:
        if isinstance(value, list):
            return any(self.holds_a_key(name, item) for item in value)
        if isinstance(value, dict):
            return any(self.holds_a_key(key, item) for key, item in value.items())
        if not isinstance(value, str):
            return type(value) is int and "passw" in name.lower()
        names = NAMED_VALUE.findall(f"{name}={value}")
        named = any(map(privacy.is_secret, names))
        # A short key, such as "deepseek", may also be a part of an ordinary name.
        alone = self.secrets & {value, *re.split(r"[^\w./-]+", value)}
        long = [key for key in self.secrets if len(key) >= 12]
        return bool(named or alone or privacy.redact(value, long) != value)

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise BadInput(f"The file expands to over {MAX_STEPS:,} characters. Cut it down.")

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise BadInput(f"The file is nested more than {MAX_DEPTH} levels deep.")
        yield
        self.depth -= 1
