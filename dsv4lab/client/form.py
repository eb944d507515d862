"""Flaws in the form of a model's text, which show a broken server whatever was asked."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

EMPTY, LOOP, ECHO, STRAY = "empty text", "a loop", "an echo of the prompt", "a stray script"
MARKUP, SPECIAL, BROKEN = "tool markup", "a special token", "broken characters"
UNFINISHED, DEBRIS = "an end inside its reasoning", "debris in place of words"
# A weak model that samples makes these slips by itself, in about one short reply
# in 1,000. The rate allows for longer replies.
SLIPS, SLIP_RATE = (BROKEN, STRAY, LOOP), 0.01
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
LEAST_REPEATS, FEWEST_REPEATS = 8, 3  # of a loop; of a strong model's
LONGEST_UNIT = 400  # characters
RAMBLE_WORDS, RAMBLE_BYTES = 4, 32  # a weak model repeats whole sentences, which are longer
LAYOUT = set(" \t\r\n-=_*#~.+|:0─━═…—")  # a rule, a table or a number repeats these
ECHO_BYTES, OPENING = 160, 24
# No word looks like this: no vowel, a capital or a digit inside, or too many consonants or letters.
NO_WORD = re.compile(
    r"^[^aeiouyAEIOUY]{3,}$|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d|[^\W\daeiouyAEIOUY]{6}|\w{25}"
)
WINDOW_LETTERS = 300  # about 70 words
ODD_SHARE, NEW_SHARE, USUAL_NEW_SHARE = 0.5, 0.93, 0.75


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
    flaw = _first(*_leaks(text, prompt), *_loops(text, cut, model), *_stray(text, prompt))
    return Flaw(ECHO, 0) if not (flaw or copies) and _echoes(text, prompt) else flaw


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
        text, size = match[0], min(len(match[0]), WINDOW_LETTERS)
        is_odd, is_new = bool(NO_WORD.search(text)), text.lower() not in seen
        seen.add(text.lower())
        window.append(_Word(match.start(), size, size * is_odd, size * is_new))
        letters, odd, new = letters + size, odd + size * is_odd, new + size * is_new
        while letters - window[0].letters >= WINDOW_LETTERS:
            gone = window.popleft()
            letters, odd, new = letters - gone.letters, odd - gone.odd, new - gone.new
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
        if (match := pattern.search(text)) and match[0] not in prompt:
            yield Flaw(kind, match.start())


def _loops(text: str, cut: bool, model: Model) -> Iterator[Flaw]:
    last = len(text.rstrip())
    for start, end, unit in _repeats(text):
        span, at_the_end = end - start, end >= last
        is_sentence = len(unit.split()) > RAMBLE_WORDS or len(_bytes(unit)) > RAMBLE_BYTES
        if span < LEAST_REPEATS * len(unit):  # a short limit has no room for more
            is_loop = model == "strong" and cut and at_the_end and 2 * span >= len(text) >= 100
        elif set(unit) <= LAYOUT:
            is_loop = span >= 400 or (cut and at_the_end and 2 * span >= len(text))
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
    while at >= LEAST_REPEATS:
        before = text.rfind(text[at - 4 : at], max(at - 4 - LONGEST_UNIT, 0), at - 1)
        size = at - 4 - before
        if before >= 0 and text.endswith(2 * (unit := text[at - size : at]), 0, at):
            start, end = at - 2 * size, at
            while start and text[start - 1] == text[start - 1 + size]:
                start -= 1
            while end < len(text) and text[end] == text[end - size]:
                end += 1
            if end - start >= FEWEST_REPEATS * size:
                yield start, end, unit
                at = start if end - start >= LEAST_REPEATS * size else at
        at -= 7


def _stray(text: str, prompt: str) -> Iterator[Flaw]:
    for script in () if text.isascii() else SCRIPTS:
        if (match := script.search(text)) and not script.search(prompt):
            # DeepSeek may answer an English question wholly in Chinese.
            mostly = len(script.findall(text)) > len(re.findall("[a-z]", text))
            if not (script is HAN and mostly and re.search(r"[。：！]|[是为] ?\W?[A-Z\d]", text)):
                yield Flaw(STRAY, match.start())


def _echoes(text: str, prompt: str) -> bool:
    """Whether the text starts as a long prompt does, or is mostly copied from the prompt."""
    said = _bytes(" ".join(text[:4000].split()))
    if len(said) < OPENING or len(prompt) < ECHO_BYTES:
        return False
    if _bytes(" ".join(prompt[:200].split())).startswith(said[:OPENING]):
        return True
    if len(said) < ECHO_BYTES:
        return False
    given = _bytes(" ".join(prompt.split()))
    pieces = [said[at : at + ECHO_BYTES] for at in range(0, len(said) - ECHO_BYTES + 1, 20)]
    return 2 * sum(piece in given for piece in pieces) >= len(pieces)
