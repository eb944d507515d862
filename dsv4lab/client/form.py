"""Flaws in the form of a model's text, which show a broken server whatever was asked.

    find("It is Paris.")  # None
    find("It is the the the the the the the the the", cut=True)  # Flaw(LOOP, at=5)
    find("It is Paris.<|im_end|>")  # Flaw(SPECIAL, at=12)

Nothing here knows the right answer. A text with no flaw may still be wrong.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dsv4lab.conclusion import Sentence, as_sentence, say

# The kinds of flaw. Records store these values, so they never change. `describe` words them.
EMPTY = "empty text"
LOOP = "a loop"
ECHO = "an echo of the prompt"
STRAY = "a stray script"  # such as one Russian word in an English answer
MARKUP = "tool markup"
SPECIAL = "a special token"
BROKEN = "broken characters"
UNFINISHED = "an end inside its reasoning"
DEBRIS = "debris in place of words"
# Sampling noise: a weak model has one of these by itself, in about one short reply in 1,000.
SLIPS = (BROKEN, STRAY, LOOP)
SLIP_RATE = 0.01  # it allows for longer replies
LEAKS = {
    MARKUP: re.compile(
        r"[|｜]DSML[|｜]|</?tool_calls?>|<[|｜]tool[▁_]call|</?function_calls>|<invoke name="
    ),
    SPECIAL: re.compile(r"<[|｜][^>\n]{1,40}[|｜]>|</?(?:s|think|unk|pad|[be]os)>|\[(?:PAD|UNK)\]"),
    # Bytes that are no text, and the signs that a tokenizer writes for a space and a line break.
    BROKEN: re.compile(r"[\ufffd\x00-\x08\x0e-\x1f\ud800-\udfffĠĊ]"),
}
# For a short answer, as one pattern. A deployment's readiness check has no more than that.
GARBLED = "|".join([r"(\w.{0,15}?|!)\1{9,}", *(leak.pattern for leak in LEAKS.values())])
# Latin and Greek are never stray, since any text may have a name or a formula.
HAN = re.compile(r"[\u3400-\u9fff]")
SCRIPTS = [
    HAN,
    re.compile(r"[\u3041-\u30fa]"),  # kana
    re.compile(r"[\uac00-\ud7af]"),  # Hangul
    re.compile(r"[\u0400-\u058f]"),  # Cyrillic and Armenian
    re.compile(r"[\u0590-\u06ff]"),  # Hebrew and Arabic
    re.compile(r"[\u0900-\u0eff]"),  # the scripts of India, Thai and Lao
]
# A weak model may repeat a sentence without end, and a strong one never repeats it to the limit.
Model = Literal["weak", "any", "strong"]
# Loops
LOOP_REPEATS = 8
STRONG_LOOP_REPEATS = 3  # for a strong model, if they fill half of a text that was cut off
LONGEST_UNIT = 400  # characters
# A unit with more than these is a sentence, which a weak model may repeat.
PHRASE_WORDS = 4
PHRASE_BYTES = 32
LAYOUT = set(" \t\r\n-=_*#~.+|:0─━═…—")  # a rule, a table or a number repeats these
# Echoes
ECHO_BYTES = 160
OPENING_BYTES = 24
# Debris
# No word looks like this: no vowel, a capital or a digit inside, or too many consonants or letters.
NO_WORD = re.compile(
    r"^[^aeiouyAEIOUY]{3,}$|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d|[^\W\daeiouyAEIOUY]{6}|\w{25}"
)
WINDOW_LETTERS = 300  # about 70 words
ODD_SHARE = 0.5  # of a window's letters, in words that are not shaped like words
NEW_SHARE = 0.93  # of a window's letters, in words that the text has not had before
USUAL_NEW_SHARE = 0.75


class Flaw(NamedTuple):
    kind: str
    at: int  # where in the text it starts


class _Word(NamedTuple):
    at: int
    letters: int
    odd: int  # its letters, if it is not shaped like a word
    new: int  # likewise, if the text has not had it before


def find(
    text: str, prompt: str = "", *, cut: bool = False, model: Model = "any", copies: bool = False
) -> Flaw | None:
    """The first flaw in a text. What the prompt holds too, such as a script, is no flaw.

    `cut` says that the tokens ran out. `model` says how often a sentence may be repeated. With
    `copies`, the text may rightly copy the prompt.
    """
    text = _whole_characters(text, cut)
    if flaw := _first(*_leaks(text, prompt), *_loops(text, cut, model), *_stray(text, prompt)):
        return flaw
    if not copies and _echoes(text, prompt):
        return Flaw(ECHO, 0)
    return None


def describe(kind: str) -> Sentence:
    """A kind of flaw in words that the report can translate."""
    descriptions = {
        EMPTY: say("empty text"),
        LOOP: say("a loop"),
        ECHO: say("an echo of the prompt"),
        STRAY: say("a stray script"),
        MARKUP: say("tool markup"),
        SPECIAL: say("a special token"),
        BROKEN: say("broken characters"),
        UNFINISHED: say("an end inside its reasoning"),
        DEBRIS: say("debris in place of words"),
    }
    return descriptions.get(kind) or as_sentence(kind)


def without_markup(text: str) -> str:
    """The text with a plain letter in place of each tag of a tool call."""
    return LEAKS[MARKUP].sub("x", text)


def in_reasoning(text: str, prompt: str, cut: bool) -> Flaw | None:
    """The first flaw in reasoning, which may quote, go round in circles and change its language."""
    text = _whole_characters(text, cut)
    return _first(*_leaks(text, prompt), *_loops(text, cut, "weak"))


def first_loop(text: str, model: Model = "any") -> Flaw | None:
    """The first loop in a text that ran out of tokens."""
    return _first(*_loops(text, True, model))


def debris(prose: str) -> Flaw | None:
    """Where prose turns into Latin letters that are no language, and need not repeat.

    Either half of a stretch is not shaped like words, or the text stops using any word that it has
    used before, as no language does. Code, hashes and lists would be taken for debris.
    """
    seen: set[str] = set()
    window: deque[_Word] = deque()
    letters = odd = new = 0  # in the window
    has_reused_words = False
    for match in re.finditer(r"[A-Za-z][A-Za-z0-9]*", prose):
        text = match[0]
        size = min(len(text), WINDOW_LETTERS)
        word = _Word(
            at=match.start(),
            letters=size,
            odd=size if NO_WORD.search(text) else 0,
            new=0 if text.lower() in seen else size,
        )
        seen.add(text.lower())
        window.append(word)
        letters += word.letters
        odd += word.odd
        new += word.new
        while letters - window[0].letters >= WINDOW_LETTERS:
            oldest = window.popleft()
            letters -= oldest.letters
            odd -= oldest.odd
            new -= oldest.new
        if letters < WINDOW_LETTERS:
            continue
        if odd >= ODD_SHARE * letters:
            return Flaw(DEBRIS, next(word.at for word in window if word.odd))
        if has_reused_words and new >= NEW_SHARE * letters:
            return Flaw(DEBRIS, window[0].at)
        has_reused_words = has_reused_words or new < USUAL_NEW_SHARE * letters
    return None


def around(text: str, flaw: Flaw) -> str:
    """The part of a text that shows its flaw."""
    return text[max(flaw.at - 40, 0) : flaw.at + 80]


def _whole_characters(text: str, cut: bool) -> str:
    """The token limit may fall inside a character."""
    return text[:-3] + text[-3:].rstrip("\ufffd") if cut else text


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _first(*flaws: Flaw) -> Flaw | None:
    return min(flaws, key=lambda flaw: flaw.at, default=None)


def _leaks(text: str, prompt: str) -> Iterator[Flaw]:
    for kind, pattern in LEAKS.items():
        match = pattern.search(text)
        if match and match[0] not in prompt:
            yield Flaw(kind, match.start())


def _loops(text: str, cut: bool, model: Model) -> Iterator[Flaw]:
    last = len(text.rstrip())
    for start, end, unit in _repeats(text):
        span = end - start
        at_the_end = end >= last
        fills_the_end = cut and at_the_end and 2 * span >= len(text)
        is_sentence = len(unit.split()) > PHRASE_WORDS or len(_bytes(unit)) > PHRASE_BYTES
        if span < LOOP_REPEATS * len(unit):  # a short limit has no room for more
            is_loop = model == "strong" and fills_the_end and len(text) >= 100
        elif set(unit) <= LAYOUT:
            is_loop = span >= 400 or fills_the_end
        elif is_sentence:
            is_loop = model != "weak"
        else:  # "Nooooooooo" is a word
            is_loop = span >= 40 or at_the_end
        if is_loop:
            yield Flaw(LOOP, start)


def _repeats(text: str) -> Iterator[tuple[int, int, str]]:
    """Each stretch that repeats a unit often enough, the last first: its start, end and unit.

    Every few characters, it looks back for the same ones, and tries that distance as the unit.
    """
    at = len(text)
    while at >= LOOP_REPEATS:
        before = text.rfind(text[at - 4 : at], max(at - 4 - LONGEST_UNIT, 0), at - 1)
        size = at - 4 - before
        unit = text[at - size : at] if before >= 0 else ""
        if unit and text.endswith(2 * unit, 0, at):
            start = at - 2 * size
            end = at
            while start and text[start - 1] == text[start - 1 + size]:
                start -= 1
            while end < len(text) and text[end] == text[end - size]:
                end += 1
            if end - start >= STRONG_LOOP_REPEATS * size:
                yield start, end, unit
            if end - start >= LOOP_REPEATS * size:
                at = start
        at -= 7


def _stray(text: str, prompt: str) -> Iterator[Flaw]:
    """The first character of each script that the prompt does not use."""
    if text.isascii():
        return
    for script in SCRIPTS:
        match = script.search(text)
        if not match or script.search(prompt):
            continue
        if script is HAN and _is_chinese_prose(text):  # DeepSeek may answer English in Chinese
            continue
        yield Flaw(STRAY, match.start())


def _is_chinese_prose(text: str) -> bool:
    is_mostly_han = len(HAN.findall(text)) > len(re.findall("[a-z]", text))
    return is_mostly_han and bool(re.search(r"[。：！]|[是为] ?\W?[A-Z\d]", text))


def _echoes(text: str, prompt: str) -> bool:
    """Whether the text starts as a long prompt does, or is mostly copied from the prompt."""
    answer = _evenly_spaced(text[:4000])
    if len(answer) < OPENING_BYTES or len(prompt) < ECHO_BYTES:
        return False
    if _evenly_spaced(prompt[:200]).startswith(answer[:OPENING_BYTES]):
        return True
    if len(answer) < ECHO_BYTES:
        return False
    whole_prompt = _evenly_spaced(prompt)
    pieces = [answer[at : at + ECHO_BYTES] for at in range(0, len(answer) - ECHO_BYTES + 1, 20)]
    return 2 * sum(piece in whole_prompt for piece in pieces) >= len(pieces)


def _evenly_spaced(text: str) -> bytes:
    return _bytes(" ".join(text.split()))
