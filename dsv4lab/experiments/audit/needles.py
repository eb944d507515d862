"""Asks needles one at a time, and decides whether the server is wrong at one token count."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from dsv4lab.conclusion import say
from dsv4lab.experiments import needle
from dsv4lab.experiments.audit.asking import Refused
from dsv4lab.experiments.audit.judging import is_certainly_wrong, is_right, is_wrong
from dsv4lab.experiments.audit.probes import MIDDLE, Probe
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.state import Audit

CONFIRMING_MISSES = 4  # for the first fault
NARROWING_MISSES = 2  # while that fault is narrowed down
CLEARING_PASSES = 2  # after a miss
STEADY_PASSKEYS = 5  # that must all agree, before a count is called right or wrong for good
CHAT_TRIES = 8
THINKING_TOKENS = 2048
MOST_EXTRA_TOKENS = 8  # a count that is further off is not corrected
MOST_CUT_OFF = 3  # needles in a row, while the model thinks


class Asked(NamedTuple):
    probe: Probe
    record: AuditRecord


class StillThinking(Exception):
    """The model's thinking leaves it no tokens for an answer."""


def gives_no_passkey(record: AuditRecord) -> bool:
    """Whether a reply is well formed, and holds nothing that looks like a passkey."""
    return not (is_certainly_wrong(record) or needle.names_a_passkey(record["answer"]))


def _missing_tokens(record: AuditRecord, tokens: int) -> int:
    """How many tokens fewer the server read than the prompt was made to have."""
    return tokens - (record["prompt_tokens"] or tokens)


class Needles:
    """The needles that were asked alone, and what they show at each token count and depth."""

    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        self._records: dict[Probe, AuditRecord] = {}
        self._faults: dict[tuple[int, float], Asked | None] = {}  # by count and depth

    @property
    def asked(self) -> list[Asked]:
        return [Asked(probe, record) for probe, record in self._records.items()]

    @property
    def has_found_a_fault(self) -> bool:
        return any(self._faults.values())

    def right_counts(self, depth: float) -> list[int]:
        """The token counts that were judged at this depth, and had no fault."""
        return [n for (n, at), fault in self._faults.items() if at == depth and not fault]

    def calibrate(self) -> None:
        """Learn from the first needle how to ask: the style, room to think, and the usage."""
        audit = self.audit
        known = audit.known
        tokens = audit.token_counts()[0][0]
        try:
            record = audit.asker.ask(known.needle(tokens))
        except Refused as error:
            if known.needle_style != "chat":
                raise
            known.needle_style = known.story_style = "completion"
            why = say(
                "The server refused a chat request, so completions were used: {error}",
                error=error.reason,
            )
            audit.card.skip("short", why)
            record = audit.asker.ask(known.needle(tokens))
        if record["reasoning"]:
            known.answer_tokens = max(known.answer_tokens, min(THINKING_TOKENS, known.limit // 4))
        missing = _missing_tokens(record, tokens)
        if abs(missing) < MOST_EXTRA_TOKENS:
            known.extra_tokens = missing

    def fault_at(self, tokens: int, depth: float = MIDDLE) -> Asked | None:
        """The needle that shows the server wrong at this count. None if the server is right."""
        if (tokens, depth) not in self._faults:
            self._faults[tokens, depth] = self._look_for_a_fault(tokens, depth)
        return self._faults[tokens, depth]

    def forget(self, tokens: int, depth: float) -> None:
        """Leave the needles of one count and depth out of every later judgement."""
        del self._faults[tokens, depth]
        for probe in list(self._records):
            if (probe.tokens, probe.depth) == (tokens, depth):
                del self._records[probe]

    def _look_for_a_fault(self, tokens: int, depth: float) -> Asked | None:
        """A garbled reply is a fault at once. A miss must come again, with other passkeys."""
        needed_misses = NARROWING_MISSES if self.has_found_a_fault else CONFIRMING_MISSES
        misses = passes = 0
        for words in itertools.count():
            asked = self.ask(tokens, depth, words)
            if is_right(asked.record):
                passes += 1
            else:
                misses += 1
            if is_certainly_wrong(asked.record) or misses == needed_misses:
                return asked
            if not misses or passes == CLEARING_PASSES:
                break
        return None

    def ask(self, tokens: int, depth: float, words: int) -> Asked:
        """Ask one needle, and once more if its count came out wrong."""
        probe, record = self._ask_until_answered(tokens, depth, words)
        if gives_no_passkey(record) and self._switch_to_completions(probe):
            return self.ask(tokens, depth, words)
        self._records[probe] = record
        missing = _missing_tokens(record, tokens)
        is_a_little_off = depth == MIDDLE and 0 < abs(missing) < MOST_EXTRA_TOKENS
        if is_a_little_off and not is_certainly_wrong(record):
            probe = replace(probe, extra=probe.extra + missing)
            record = self.audit.asker.ask(probe)
            self._records[probe] = record
        right_at_first = self.audit.known.right_at_first
        if is_right(record) and not self.has_found_a_fault and probe not in right_at_first:
            right_at_first.append(probe)
        return Asked(probe, record)

    def _ask_until_answered(self, tokens: int, depth: float, words: int) -> Asked:
        """Ask again, with other digits, while the model is cut off in its thinking."""
        for serial in range(MOST_CUT_OFF):
            probe = self.audit.known.needle(tokens, depth=depth, words=words, serial=serial)
            record = self.audit.asker.ask(probe)
            if is_right(record) or is_wrong(record):
                return Asked(probe, record)
        raise StillThinking

    def _switch_to_completions(self, missed: Probe) -> bool:
        """Turn to completions, for a small model that in chat only talks about the passkey.

        That needs the missed needle to be right as a completion, and some short chat to be right.
        """
        audit = self.audit
        known = audit.known
        if known.needle_style != "chat" or not audit.is_weak or self.has_found_a_fault:
            return False
        try:
            if not is_right(audit.asker.ask(replace(missed, style="completion", extra=0))):
                return False
        except Refused:
            return False
        shortest = audit.token_counts()[0][0]
        short_chats = (known.needle(shortest, words=words) for words in range(CHAT_TRIES))
        if not any(is_right(audit.asker.ask(probe)) for probe in short_chats):
            return False
        known.needle_style = "completion"
        known.extra_tokens = 0
        why = say(
            "In chat the model gave no key at {tokens:,} tokens, and as a completion it found it. "
            "So from there on the needles were completions.",
            tokens=missed.tokens,
        )
        audit.card.skip("length", why)
        return True
