"""A trial's outcome. For the passkey KITE_7913_ORBIT:

    The key is "KITE_7913_ORBIT".    pass
    The key is "KITE_7912_ORBIT".    wrong, and a near miss
    KITE_7913_ORBIT!!!!!!!!!!!!!!    wrong, since the reply is garbled
    The key is "KITE_79              cut_off, if the tokens ran out here

A request with no usable answer has the outcome "error", "timeout" or "truncated".
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from dsv4lab.client import form
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import clip
from dsv4lab.lab import Lab

WORD = re.compile(r"[A-Za-z0-9]+(?:(?:[_-]+|(?<=\d)\.(?=\d))[A-Za-z0-9]+)*")
PASSKEY_LIKE = re.compile(r"(?=.*\d)(?=.*[_-]).*|[A-Z]+_[A-Z]+")  # a word shaped like a passkey
LEAST_LIKENESS = 0.55  # of a near miss to its passkey, from 0 to 1


def judge(reply: Reply, passkeys: Sequence[str], decoys: Sequence[str] = ()) -> str:
    """The reply's outcome. To pass, it must hold each passkey as a whole word, and no decoy."""
    if reply.failure:
        return reply.failure
    if reply.garbled:
        return "wrong"

    words = {word[0] for word in _words(reply.text)}
    words.update(passkey for passkey in passkeys if _holds_phrase(reply.text, passkey))
    if not words.isdisjoint(decoys):
        return "wrong"
    if words.issuperset(passkeys):
        return "pass"

    ran_out_of_tokens = reply.finish_reason == "length"
    if ran_out_of_tokens and _could_still_be_right(reply.text, passkeys):
        return "cut_off"
    return "wrong"


def inspected(
    lab: Lab, reply: Reply, prompt: str, passkey: str, style: str, may_copy: bool = False
) -> Reply:
    """The reply, marked with any flaw in its form. With `may_copy`, it may quote the prompt."""
    if style != "completion":
        return reply.inspected(prompt, lab.strength, copies=may_copy)
    # A completion has no natural end. After the passkey, it may go on with the filler.
    return reply.inspected(prompt, "weak", copies=may_copy or reply.text.startswith(passkey))


def near_miss(answer: str, passkeys: Sequence[str]) -> str | None:
    """The word in the answer that is most like a passkey without being one."""
    words = {word[0] for word in _words(answer[:4000]) if len(word[0]) < 60}
    candidates = [
        (SequenceMatcher(None, word.upper(), passkey.upper()).ratio(), word)
        for word in words.difference(passkeys)
        for passkey in passkeys
    ]
    likeness, word = max(candidates, default=(0, None))
    return word if likeness >= LEAST_LIKENESS else None


def names_a_passkey(answer: str) -> bool:
    """Whether an answer gives anything that looks like a passkey, right or wrong."""
    return any(PASSKEY_LIKE.fullmatch(word[0]) for word in _words(answer))


def quoted(answer: str, limit: int = 80) -> str:
    """An answer in quotes. Of a long one, only the part around what looks like a passkey."""
    start = 0
    if len(answer) > limit:
        places = (word.start() for word in _words(answer) if PASSKEY_LIKE.fullmatch(word[0]))
        start = max(next(places, 0) - limit // 4, 0)
    excerpt = clip(answer[start:], limit)
    return repr(f"…{excerpt}" if start else excerpt)


def _words(text: str) -> list[re.Match[str]]:
    return list(WORD.finditer(text.replace("\\_", "_")))  # Markdown escapes its underscores


def _holds_phrase(text: str, passkey: str) -> bool:
    """Whether the text holds a user's passkey that is no single word, such as one in Chinese."""
    if WORD.fullmatch(passkey):
        return False
    return bool(re.search(rf"(?<![\w-]){re.escape(passkey)}(?![\w-])", text, re.ASCII))


def _could_still_be_right(text: str, passkeys: Sequence[str]) -> bool:
    """Whether an unfinished answer has neither gone in circles nor given a wrong passkey."""
    if form.first_loop(text, "strong"):
        return False
    words = _words(text)
    for word in words:
        if word[0] in passkeys or not PASSKEY_LIKE.fullmatch(word[0]):
            continue
        is_unfinished = word is words[-1] and not word.string[word.end() :].strip("_-\\")
        begins_a_passkey = any(passkey.startswith(word[0]) for passkey in passkeys)
        if not (is_unfinished and begins_a_passkey):
            return False
    return True
