"""What a stage found, in sentences computed from its data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from dsv4lab.files import Json


class Sentence(str):
    """English text that remembers its template and values, so that it can be stored as data."""

    template: str
    values: Json

    def to_json(self) -> Json:
        values = {k: v.to_json() if isinstance(v, Sentence) else v for k, v in self.values.items()}
        return {"text": str(self), "template": self.template, "values": values}


def say(template: str, **values: str | float) -> Sentence:
    """A sentence for the report, which translates it by its template."""
    sentence = Sentence(template.format(**values))
    sentence.template, sentence.values = template, values
    return sentence


def as_sentence(text: str) -> Sentence:
    """Any text as a sentence. It is a value, since a template is published unscrubbed."""
    return text if isinstance(text, Sentence) else say("{text}", text=text)


@dataclass
class Conclusion:
    """A stage's verdict, and what the report puts on its run's card.

    `badges` have a `name`, a `status` and perhaps a `score`. A headline is a topic and a sentence.
    `facts` are data for programs, such as `compare`, and are never shown.
    """

    lines: list[Sentence]
    warnings: list[Sentence] = field(default_factory=list)
    passed: bool = True
    badges: list[Json] = field(default_factory=list)
    headlines: list[tuple[str, Sentence]] = field(default_factory=list)
    facts: Json = field(default_factory=dict)

    def __add__(self, other: Self) -> "Conclusion":
        return Conclusion(
            self.lines + other.lines,
            self.warnings + other.warnings,
            self.passed and other.passed,
            self.badges + other.badges,
            self.headlines + other.headlines,
            self.facts | other.facts,
        )

    def to_json(self) -> Json:
        return vars(self) | {
            "lines": [as_sentence(line).to_json() for line in self.lines],
            "warnings": [as_sentence(line).to_json() for line in self.warnings],
            "headlines": [[topic, line.to_json()] for topic, line in self.headlines],
        }


def tokens_label(tokens: int) -> str:
    for unit, name in ((1 << 20, "M"), (1 << 10, "K")):
        if tokens and tokens % unit == 0:
            return f"{tokens // unit}{name}"
    return f"{tokens:,}"


def lengths_label(lengths: Iterable[int]) -> str:
    return ", ".join(map(tokens_label, lengths))


def bytes_label(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size / 1e3:.1f} kB"


def seconds_label(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
