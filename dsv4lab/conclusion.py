"""What a stage found, in sentences computed from its data."""

import functools
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from string import Formatter
from typing import Any, NotRequired, Self, TypedDict

from dsv4lab import verdicts
from dsv4lab.base import privacy
from dsv4lab.base.files import Json
from dsv4lab.verdicts import Check, Verdict

MOST_NAMES = 12  # of checks, in one sentence


class Sentence(str):
    """English text that remembers its template and values, so that it can be stored as data."""

    template: str
    values: Json

    def to_json(self) -> Json:
        values = {k: v.to_json() if isinstance(v, Sentence) else v for k, v in self.values.items()}
        return {"text": str(self), "template": self.template, "values": values}


def percent(share: float, decimals: int = 0) -> str:
    """A share in percent. It gets more decimals until it is not rounded to 0% or 100%."""
    while 1e-9 < share < 1 - 1e-9 and round(100 * share, decimals) in (0, 100):
        decimals += 1
    return f"{100 * share:.{decimals}f}%"


def clip(text: str, limit: int) -> str:
    """The start of a long text, with a mark. It is masked first, as half a key is not known."""
    return text if len(text) <= limit else f"{privacy.mask(text)[:limit]}…"


class _Filler(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        share = re.fullmatch(r"\.(\d)%", format_spec)
        return percent(value, int(share[1])) if share else format(value, format_spec)


def fill(template: str, values: Json) -> str:
    """Like `str.format`, with shares written by `percent`."""
    return _Filler().vformat(template, (), values)


def say(template: str, **values: str | float) -> Sentence:
    """A sentence for the report, which translates it by its template."""
    sentence = Sentence(fill(template, values))
    sentence.template = template
    sentence.values = values
    return sentence


def from_json(stored: Json) -> Sentence:
    """A stored sentence as it was said."""
    values = {k: from_json(v) if isinstance(v, dict) else v for k, v in stored["values"].items()}
    return say(stored["template"], **values)


def as_sentence(text: str) -> Sentence:
    """Any text as a sentence. It is a value, since a template is published unscrubbed."""
    return text if isinstance(text, Sentence) else say("{text}", text=text)


def joined(parts: Iterable[Sentence], template: str = "{first} {second}") -> Sentence:
    """Several sentences as one. `template` says what stands between two of them."""
    return functools.reduce(lambda first, second: say(template, first=first, second=second), parts)


class Badge(TypedDict):
    """One gate or score on a run's card."""

    name: str
    status: str  # a verdict, or "mixed" for a pass with some misses
    score: NotRequired[str]  # such as 5/6


@dataclass
class Conclusion:
    """A stage's verdict, and what the report puts on its run's card.

    The `checks` alone decide the verdict. A headline is a topic, and a sentence that a newcomer
    understands. `facts` are data for programs, and are never shown.
    """

    lines: list[Sentence]
    warnings: list[Sentence] = field(default_factory=list)
    _: KW_ONLY
    badges: list[Badge] = field(default_factory=list)
    headlines: list[tuple[str, Sentence]] = field(default_factory=list)
    facts: Json = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return verdicts.decide(self.checks)

    @property
    def passed(self) -> bool:
        return self.verdict == verdicts.PASSED

    def gaps(self, only: Verdict | None = None) -> list[Sentence]:
        """What was not judged, with what would settle it, and what does not apply."""
        if not self.checks:
            return [say("Not judged: no check was made.")]
        names: dict[tuple[Verdict, str], list[Sentence]] = {}
        for check in self.checks:
            is_open = check.verdict in (verdicts.NOT_JUDGED, verdicts.SKIPPED)
            if is_open and only in (None, check.verdict):
                alike = names.setdefault((check.verdict, _reason(check)), [])
                alike.append(as_sentence(check.name))
        lines = []
        for (verdict, why), alike in names.items():
            what = _listed(list(dict.fromkeys(alike)))
            if verdict == verdicts.NOT_JUDGED:
                lines.append(say("Not judged: {what}. {why}", what=what, why=as_sentence(why)))
            else:
                lines.append(say("Does not apply: {what}. {why}", what=what, why=as_sentence(why)))
        return lines

    def __add__(self, other: Self) -> "Conclusion":
        return Conclusion(
            self.lines + other.lines,
            self.warnings + other.warnings,
            badges=self.badges + other.badges,
            headlines=self.headlines + other.headlines,
            facts=self.facts | other.facts,
            checks=self.checks + other.checks,
        )

    def to_json(self) -> Json:
        return vars(self) | {
            "verdict": self.verdict,
            "passed": self.passed,
            "checks": [_stored(check) for check in self.checks],
            "lines": [as_sentence(line).to_json() for line in [*self.lines, *self.gaps()]],
            "reasons": [line.to_json() for line in self.gaps(only=self.verdict)],
            "warnings": [as_sentence(line).to_json() for line in self.warnings],
            "headlines": [[topic, line.to_json()] for topic, line in self.headlines],
        }


def _listed(names: list[Sentence]) -> Sentence:
    first = joined(names[:MOST_NAMES], "{first}; {second}")
    rest = len(names) - MOST_NAMES
    return say("{names}; and {count} more", names=first, count=rest) if rest > 0 else first


def _reason(check: Check) -> str:
    counts = say(
        "Only {judged} of {planned} could be judged.", judged=check.judged, planned=check.planned
    )
    return check.not_applying or check.missing or counts


def _stored(check: Check) -> Json:
    """A check as a stored conclusion has it. The ids of its answers are in the records."""
    is_open = check.verdict in (verdicts.NOT_JUDGED, verdicts.SKIPPED)
    return {
        "name": as_sentence(check.name).to_json(),
        "verdict": check.verdict,
        "planned": check.planned,
        "judged": check.judged,
        "reason": as_sentence(_reason(check)).to_json() if is_open else None,
        "servers": list(check.servers),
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
