"""Judging an answer: pass, wrong, cut_off, error or timeout."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from dsv4lab.probes.reply import Reply

WORD = re.compile(r"[A-Za-z0-9]+(?:(?:[_-]+|(?<=\d)\.(?=\d))[A-Za-z0-9]+)*")
KEY_LIKE = re.compile(r".*\d.*[_-].*|.*[_-].*\d.*|[A-Z]+_[A-Z]+")
NEAR = 0.55


def _words(text: str) -> list[re.Match[str]]:
    return list(WORD.finditer(text.replace("\\_", "_")))  # Markdown escapes its underscores


def judge_needle(reply: Reply, keys: Sequence[str], decoys: Sequence[str] = ()) -> str:
    """Every key must stand in the answer exactly, as a word of its own, and no decoy may."""
    if reply.failure:
        return reply.failure
    words = _words(reply.text)
    said = {word[0] for word in words}
    if said & set(decoys):
        return "wrong"
    if said >= set(keys):
        return "pass"
    if reply.finish_reason != "length":
        return "wrong"
    # Out of tokens. It is wrong only if it had already given something else as a key.
    for word in words:
        unfinished = not word.string[word.end() :].strip("_-\\")
        on_its_way = any(key.startswith(word[0]) for key in keys) if unfinished else word[0] in keys
        if KEY_LIKE.fullmatch(word[0]) and not on_its_way:
            return "wrong"
    return "cut_off"


def near_miss(answer: str, keys: Sequence[str]) -> str | None:
    """The word in the answer that is most like a key without being one."""
    words = {word[0] for word in _words(answer[:4000]) if len(word[0]) < 60} - set(keys)
    likeness = [
        (SequenceMatcher(None, word.upper(), key).ratio(), word) for word in words for key in keys
    ]
    best, word = max(likeness, default=(0, None))
    return word if best >= NEAR else None


def judge_short(reply: Reply, expected: str) -> str:
    if reply.failure:
        return reply.failure
    alone = rf"(?<![A-Za-z0-9]){re.escape(expected)}(?![A-Za-z0-9]|[.,]\d)"
    if re.search(alone, reply.text, re.IGNORECASE):
        return "wrong" if garbled(reply.text) else "pass"
    return "cut_off" if reply.finish_reason == "length" and not garbled(reply.text) else "wrong"


def garbled(text: str) -> bool:
    """Broken characters, leaked special tokens or a loop: what a faulty kernel tends to produce."""
    broken = r"[\ufffd\x00-\x08\x0e-\x1f]|<[|｜][^>]{1,40}[|｜]>|(\S.{0,15}?)\1{9,}"
    return bool(re.search(broken, text[:4000]))
