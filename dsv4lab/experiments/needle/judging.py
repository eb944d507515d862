"""Whether a reply gives the keys."""

import itertools
import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from dsv4lab.client import form
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import clip
from dsv4lab.lab import Lab

WORD = re.compile(r"[A-Za-z0-9]+(?:(?:[_-]+|(?<=\d)\.(?=\d))[A-Za-z0-9]+)*")
KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[_-]).*|[A-Z]+_[A-Z]+")
NEAR = 0.55  # the least likeness, from 0 to 1, of a near miss to its key


def _words(text: str) -> list[re.Match[str]]:
    return list(WORD.finditer(text.replace("\\_", "_")))  # Markdown escapes its underscores


def inspected(lab: Lab, reply: Reply, text: str, key: str, style: str, own: bool = False) -> Reply:
    """The reply to the prompt `text`, with any flaw. An `own` question may ask for a copy.

    A completion has no natural end, so after the key it may go on with the text around the needle.
    """
    continues = style == "completion"
    copies = own or (continues and reply.text.startswith(key))
    return reply.inspected(text, "weak" if continues else lab.strength, copies=copies)


def names_a_key(answer: str) -> bool:
    """Whether an answer gives anything that looks like a key, right or wrong."""
    return any(KEY_LIKE.fullmatch(word[0]) for word in _words(answer))


def quoted(answer: str, limit: int = 80) -> str:
    """An answer in quotes. Of a long one, the part around the first thing that looks like a key."""
    at = next((word.start() for word in _words(answer) if KEY_LIKE.fullmatch(word[0])), 0)
    start = max(at - limit // 4, 0) if len(answer) > limit else 0
    return repr(("…" if start else "") + clip(answer[start:], limit))


def judge(reply: Reply, keys: Sequence[str], decoys: Sequence[str] = ()) -> str:
    """Judge a reply. To pass, it must hold every key as a word of its own, and no decoy."""
    if reply.failure or reply.garbled:
        return reply.failure or "wrong"
    words = _words(reply.text)
    said = {word[0] for word in words}
    for key in keys:  # one of the user's may be several words, or Chinese
        alone = rf"(?<![\w-]){re.escape(key)}(?![\w-])"
        if not WORD.fullmatch(key) and re.search(alone, reply.text, re.ASCII):
            said.add(key)
    if said & set(decoys):
        return "wrong"
    if said >= set(keys):
        return "pass"
    if reply.finish_reason != "length":
        return "wrong"
    # Out of tokens. It is wrong only if it went in circles, or gave something else as a key.
    if form.first_loop(reply.text, "strong"):
        return "wrong"
    for word in words:
        unfinished = word is words[-1] and not word.string[word.end() :].strip("_-\\")
        may_be_right = word[0] in keys or (unfinished and any(k.startswith(word[0]) for k in keys))
        if KEY_LIKE.fullmatch(word[0]) and not may_be_right:
            return "wrong"
    return "cut_off"


def near_miss(answer: str, keys: Sequence[str]) -> str | None:
    """The word in the answer that is most like a key without being one."""
    words = {word[0] for word in _words(answer[:4000]) if len(word[0]) < 60} - set(keys)
    pairs = itertools.product(words, map(str.upper, keys))
    likeness = [(SequenceMatcher(None, word.upper(), key).ratio(), word) for word, key in pairs]
    best, word = max(likeness, default=(0, None))
    return word if best >= NEAR else None
