"""Finds why an engine or a request failed. The kinds of failure are in failures.yaml.

A log is scanned in one pass and little memory. It and the patterns are both lower-cased and lose
all their white space, so that a message is found however it was wrapped.
"""

import functools
import io
import itertools
import re
import string
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

from ahocorasick_rs import BytesAhoCorasick

from dsv4lab import files, privacy
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.records import Request
from dsv4lab.server import logs

HOLE = re.compile(r"(\.\.\.|\{\w+~?\})")
NUMBER = r"-?\d{1,20}(?:,\d{3}(?![\d.]))*(?:\.\d+)?"
GIB_IN = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1, "tib": 2**10, "gb": 1e9 / 2**30}
LOOK_AHEAD = 3000  # characters of the next block, so that a message across the joint is whole
TAIL_BLOCKS = 24  # these are always read closely
CLOSE_READINGS = 100  # for each pattern before that, since a log can repeat one without end
EXCEPTION = re.compile(r"\s*(?:[\w.]*(?:Error|Exception)\b(?:: |$)|Traceback \(most|Killed\s*$)")
LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())


@dataclass(frozen=True)
class Kind:
    """One entry of failures.yaml, which explains the fields."""

    cause: str
    fix: str = ""
    patterns: str = ""
    figures: str = ""
    rank: int = 1


_FILE = files.data_beside(__file__, "failures.yaml")
KINDS = {name: Kind(**entry) for name, entry in _FILE["kinds"].items()}
MARKS: dict[str, str] = _FILE["marks"]


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    figures: Json = field(default_factory=dict)
    evidence: list[str] = field(default_factory=list)
    fix: str = ""

    @classmethod
    def of(cls, kind: str, figures: Json | None = None, evidence: Iterable[str] = ()) -> Self:
        """A diagnosis of this kind, with its fix from failures.yaml."""
        return cls(kind, dict(figures or {}), list(evidence), KINDS[kind].fix)

    def __str__(self) -> str:
        lines = [f"Cause: {self.kind}"]
        lines += [f"  {name} = {value}" for name, value in self.figures.items()]
        lines += [f"  | {line}" for line in self.evidence]
        if self.fix:
            lines.append(f"Fix: {self.fix}")
        return "\n".join(lines)


def _squash(text: str) -> str:
    return "".join(text.lower().split())


@functools.cache
def _regex(pattern: str) -> re.Pattern[str]:
    """The expression that finds a line of failures.yaml in squashed text."""
    parts = HOLE.split(_squash(pattern))
    return re.compile("".join(_hole(p) if i % 2 else re.escape(p) for i, p in enumerate(parts)))


def _hole(hole: str) -> str:
    if hole == "...":
        return ".{0,160}?"
    name = hole.strip("{~}")
    unit = f"(?P<{name}__unit>{'|'.join(GIB_IN)})" if "~" in hole else ""
    return f"(?P<{name}>{NUMBER}){unit}"


def _figures(match: re.Match[str] | None) -> Json:
    groups, figures = match.groupdict() if match else {}, {}
    for name, text in groups.items():
        if not name.endswith("__unit"):
            digits = text.replace(",", "")
            value = float(digits) if "." in digits else int(digits)
            unit = groups.get(f"{name}__unit", "gib")
            figures[name] = value if unit == "gib" else float(f"{value * GIB_IN[unit]:.4g}")
    return figures


@dataclass(frozen=True)
class _Event:
    """A line of interest. `role` is the name of a kind or of a mark, or else "exception"."""

    role: str
    quiet: bool
    lines: list[str]
    figures: Json


@functools.cache
def _patterns() -> tuple[list[tuple[str, str]], BytesAhoCorasick]:
    """Every pattern with its role, and a fast search for the longest fixed part of each."""
    roles = {name: kind.patterns for name, kind in KINDS.items()} | MARKS
    table = [(role, line) for role, text in roles.items() for line in text.splitlines() if line]
    anchors = [max(HOLE.split(_squash(line))[::2], key=len) for _, line in table]
    return table, BytesAhoCorasick([anchor.encode() for anchor in anchors])


def _candidates(squashed: bytes) -> set[int]:
    matches = _patterns()[1].find_matches_as_indexes(squashed, overlapping=True)
    return {match[0] for match in matches}


def _scan(blocks: Iterable[str]) -> Iterator[_Event]:
    waiting: deque[str] = deque()
    readings: Counter[int] = Counter()
    for block in blocks:
        waiting.append(block)
        if len(waiting) > TAIL_BLOCKS:
            text, ahead = waiting.popleft(), waiting[0][:LOOK_AHEAD]
            data = logs.uncoloured(text + ahead).encode(errors="replace")
            found = _candidates(data.translate(LOWER, b" \t\r\n"))
            readings.update(found)
            if any(readings[index] <= CLOSE_READINGS for index in found):
                yield from _read(text, ahead)
    for text, ahead in itertools.pairwise([*waiting, ""]):
        yield from _read(text, ahead[:LOOK_AHEAD])


def _read(text: str, ahead: str) -> list[_Event]:
    """The events that begin in `text`, in order. They may end in `ahead`."""
    width = logs.wrap_width(text + ahead)
    own = len(logs.uncoloured(text).splitlines())
    lines = logs.lines(text + ahead, width)
    pieces = [_squash(line.text) for line in lines]
    starts = [0, *itertools.accumulate(map(len, pieces))]
    whole = "".join(pieces)
    events = []
    for index in sorted(_candidates(whole.encode(errors="replace"))):
        role, pattern = _patterns()[0][index]
        told: set[bool] = set()
        for match in _regex(pattern).finditer(whole):
            first, last = (bisect_right(starts, at) - 1 for at in (match.start(), match.end() - 1))
            quiet = lines[first].quiet
            if first >= own or (role in KINDS and quiet in told):
                continue
            told.add(quiet)
            figures = _figures(match)
            nearby = whole[max(match.start() - 250, 0) : match.end() + 700]
            for wanted in KINDS[role].figures.splitlines() if role in KINDS else ():
                figures |= _figures(_regex(wanted).search(nearby))
            reach = 2 if width else 0
            shown = [line.text.strip() for line in lines[max(first - reach, 0) : last + 1 + reach]]
            events.append((match.start(), _Event(role, quiet, shown, figures)))
    for start, line in zip(starts, lines[:own], strict=False):
        if EXCEPTION.match(line.text):
            events.append((start, _Event("exception", line.quiet, [line.text.strip()], {})))
    return [event for _, event in sorted(events, key=lambda pair: pair[0])]


@dataclass
class _Stretch:
    """What a log showed before a server became ready, or after it."""

    serving: bool = False
    stopping: bool = False
    causes: dict[str, _Event] = field(default_factory=dict)
    warnings: dict[str, _Event] = field(default_factory=dict)
    wrapper: _Event | None = None
    exceptions: list[str] = field(default_factory=list)
    traceback: bool = False
    refusal: bool = False

    def note(self, event: _Event) -> None:
        if event.role in KINDS:
            (self.warnings if event.quiet else self.causes).setdefault(event.role, event)
        elif event.role == "stopping":
            self.stopping = True
        elif event.role == "refusal":
            self.refusal = True
        elif self.stopping or event.quiet:
            return  # a clean stop may log a dead engine after its own lines
        elif event.role == "wrapper":
            self.wrapper = self.wrapper or event
        elif event.lines[0].startswith("Traceback"):
            self.traceback = True
        elif not any(line in event.lines[0] for line in MARKS["wrapper"].splitlines()):
            self.exceptions = list(dict.fromkeys([*self.exceptions, *event.lines]))[-5:]

    @property
    def failed(self) -> bool:
        raised = (self.traceback or self.exceptions) and not self.refusal
        killed = "Killed" in self.exceptions
        return bool(self.causes or self.wrapper or killed or (raised and not self.serving))


def diagnose_stream(stream: IO[bytes]) -> Diagnosis:
    """Diagnose a log's latest failure. An error before a successful start does not count."""
    stretch, crashed = _Stretch(), None
    milestones: Json = {}
    for event in _scan(logs.blocks(stream)):
        if event.role == "milestone":
            milestones |= event.figures
        elif event.role == "ready":
            if stretch.wrapper:
                crashed = _judge(stretch, milestones)
            stretch = _Stretch(serving=True, warnings=stretch.warnings)
        else:
            stretch.note(event)
    if stretch.failed:
        return _judge(stretch, milestones)
    return crashed or Diagnosis.of("none", milestones)


def _judge(stretch: _Stretch, milestones: Json) -> Diagnosis:
    # A warning explains a failure only when no other error does.
    found = stretch.causes or ({} if stretch.exceptions else stretch.warnings)
    if not found:
        shown = stretch.exceptions or (stretch.wrapper.lines if stretch.wrapper else [])
        return Diagnosis.of("unknown", milestones, _tidy(shown))
    name = min(found, key=lambda name: KINDS[name].rank)
    figures = milestones | found[name].figures
    if "timeout_ms" in figures:
        figures["timeout_s"] = figures.pop("timeout_ms") / 1000
    if figures.get("free_mb", 0) > 1 << 40:  # the runtime prints a shortfall as a huge number
        figures["free_mb"] = 0
    warned = stretch.warnings[name].lines if name in stretch.warnings else []
    return Diagnosis.of(name, figures, _tidy([*warned, *found[name].lines]))


def _tidy(lines: list[str]) -> list[str]:
    shown = (re.sub(r"[\x00-\x1f\x7f]", " ", line[:1000]) for line in lines if line)
    return privacy.mask(list(dict.fromkeys(shown))[:10])


def diagnose_file(path: Path) -> Diagnosis:
    try:
        with path.open("rb", buffering=0) as file:
            return diagnose_stream(file)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def diagnose_text(text: str) -> Diagnosis:
    return diagnose_stream(io.BytesIO(text.encode(errors="replace")))


def diagnose_request(record: Request, log: Path | None = None) -> Diagnosis:
    """Why one request got no answer, from its error and from the server's log."""
    error, status = str(record["error"]), record.get("http_status") or 0
    figures = {"http_status": status} if status else {}
    if any(_regex(line).search(_squash(error)) for line in MARKS["refusal"].splitlines()):
        figures |= _figures(_regex("context length is {max_model_len}").search(_squash(error)))
        return Diagnosis.of("prompt_too_long", figures, [error])
    if status in (401, 403):
        return Diagnosis("request_refused", figures, [error], "Export the key as VLLM_API_KEY.")
    if 400 <= status < 500:
        return Diagnosis.of("request_refused", figures, [error])
    for found in (diagnose_text(error), *([diagnose_file(log)] if log else [])):
        if found.kind not in ("none", "unknown"):
            return found
    if record["outcome"] == "timeout":
        return Diagnosis.of("request_timeout", figures, [error])
    return Diagnosis("unknown", figures, [error], "Give the server's log to `dsv4lab diagnose`.")
