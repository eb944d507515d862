"""Finds every known phrase in a log, in order, in one pass and little memory."""

from __future__ import annotations

import functools
import itertools
import re
import string
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ahocorasick_rs import BytesAhoCorasick

from dsv4lab.files import Json
from dsv4lab.serving.diagnosis import marks, reading
from dsv4lab.serving.diagnosis.kinds import KINDS
from dsv4lab.serving.diagnosis.phrases import Phrase, figures_of, squash

LOOK_AHEAD = 3000  # characters of the next block, so that a message across the joint is whole
TAIL_BLOCKS = 24  # these are always read closely
CLOSE_READINGS = 100  # for each phrase before that, since a log can repeat one without end
EXCEPTION = re.compile(r"\s*(?:[\w.]*(?:Error|Exception)\b(?:: |$)|Traceback \(most|Killed\s*$)")
LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())


@dataclass(frozen=True)
class Event:
    """`role` is a kind's name, or ready, stopping, wrapper, refusal, milestone or exception."""

    role: str
    quiet: bool
    lines: list[str]
    figures: Json


def _phrases(text: str) -> list[Phrase]:
    return [Phrase(line.strip()) for line in text.splitlines()]


@functools.cache
def _table() -> tuple[list[tuple[str, Phrase]], BytesAhoCorasick]:
    roles = {name: kind.signs for name, kind in KINDS.items()} | {
        "ready": marks.READY,
        "stopping": marks.STOPPING,
        "wrapper": marks.WRAPPERS,
        "refusal": marks.REFUSALS,
        "milestone": marks.MILESTONES,
    }
    table = [(role, phrase) for role, text in roles.items() for phrase in _phrases(text)]
    return table, BytesAhoCorasick([phrase.anchor.encode() for _, phrase in table])


def _candidates(squashed: bytes) -> set[int]:
    return {match[0] for match in _table()[1].find_matches_as_indexes(squashed, overlapping=True)}


def scan(blocks: Iterable[str]) -> Iterator[Event]:
    waiting: deque[str] = deque()
    readings: Counter[int] = Counter()
    for block in blocks:
        waiting.append(block)
        if len(waiting) > TAIL_BLOCKS:
            text, ahead = waiting.popleft(), waiting[0][:LOOK_AHEAD]
            quick = (
                reading.uncoloured(text + ahead)
                .encode(errors="replace")
                .translate(LOWER, b" \t\r\n")
            )
            found = _candidates(quick)
            readings.update(found)
            if any(readings[index] <= CLOSE_READINGS for index in found):
                yield from _read(text, ahead)
    for text, ahead in itertools.pairwise([*waiting, ""]):
        yield from _read(text, ahead[:LOOK_AHEAD])


def _read(text: str, ahead: str) -> list[Event]:
    width = reading.wrap_width(text + ahead)
    own = len(reading.uncoloured(text).splitlines())
    lines = reading.lines(text + ahead, width)
    pieces = [squash(line.text) for line in lines]
    starts = [0, *itertools.accumulate(map(len, pieces))]
    whole = "".join(pieces)
    events = []
    for index in sorted(_candidates(whole.encode(errors="replace"))):
        role, phrase = _table()[0][index]
        told: set[bool] = set()
        for match in phrase.pattern.finditer(whole):
            first, last = (bisect_right(starts, at) - 1 for at in (match.start(), match.end() - 1))
            quiet = lines[first].quiet
            if first >= own or (role in KINDS and quiet in told):
                continue
            told.add(quiet)
            figures = figures_of(match)
            for wanted in _phrases(KINDS[role].figures) if role in KINDS else ():
                figures |= wanted.figures(whole[max(match.start() - 250, 0) : match.end() + 700])
            reach = 2 * bool(width)
            shown = [line.text.strip() for line in lines[max(first - reach, 0) : last + 1 + reach]]
            events.append((match.start(), Event(role, quiet, shown, figures)))
    for start, line in zip(starts, lines[:own], strict=False):
        if EXCEPTION.match(line.text):
            events.append((start, Event("exception", line.quiet, [line.text.strip()], {})))
    return [event for _, event in sorted(events, key=lambda pair: pair[0])]
