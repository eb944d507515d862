"""Messages written as they appear in a log, and matched however the log was wrapped.

Both sides are lower-cased and lose all their white space. In a phrase, `...` stands for any short
stretch, `{name}` for a number to keep, and `{name~}` for a size with its unit, kept in GiB.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from dsv4lab.files import Json

HOLE = re.compile(r"(\.\.\.|\{\w+~?\})")
NUMBER = r"-?\d{1,20}(?:,\d{3}(?![\d.]))*(?:\.\d+)?"
GIB_IN = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1, "tib": 2**10, "gb": 1e9 / 2**30}


def squash(text: str) -> str:
    return "".join(text.lower().split())


@dataclass(frozen=True)
class Phrase:
    text: str

    @cached_property
    def anchor(self) -> str:
        """Its longest fixed stretch. A text without this cannot match."""
        return max(HOLE.split(squash(self.text))[::2], key=len)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        parts = HOLE.split(squash(self.text))
        return re.compile("".join(_hole(p) if i % 2 else re.escape(p) for i, p in enumerate(parts)))

    def figures(self, squashed: str) -> Json:
        match = self.pattern.search(squashed)
        return figures_of(match) if match else {}


def _hole(hole: str) -> str:
    if hole == "...":
        return ".{0,160}?"
    name = hole.strip("{~}")
    return f"(?P<{name}>{NUMBER})" + f"(?P<{name}__unit>{'|'.join(GIB_IN)})" * ("~" in hole)


def figures_of(match: re.Match[str]) -> Json:
    groups, figures = match.groupdict(), {}
    for name, text in groups.items():
        if not name.endswith("__unit"):
            digits = text.replace(",", "")
            value = float(digits) if "." in digits else int(digits)
            unit = groups.get(f"{name}__unit", "gib")
            figures[name] = value if unit == "gib" else float(f"{value * GIB_IN[unit]:.4g}")
    return figures
