"""The text around a needle, and a ruler that measures it in the server's tokens.

Filler is one deck of text, repeated without end and addressed by UTF-8 offset. Generated sentences
are made of phrases that tokenizers do not merge with their neighbours. Shuffling the phrases among
the sentences therefore changes the text but not its token count, and one count of the deck
serves a prompt of any length. The words are in prompts.yaml.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from pathlib import Path
from random import Random

from dsv4lab.base import files
from dsv4lab.errors import BadInput, Failed, TooLong

WORDS = files.data_beside(__file__, "prompts.yaml")
PHRASES = {
    language: [
        [column["form"].format(phrase.strip()) for phrase in column["phrases"].split("/")]
        for column in columns
    ]
    for language, columns in WORDS["filler"].items()
}
Count = Callable[[str], int]  # gives a text's tokens
DECK_SENTENCES = 120
MAX_TEXT_BYTES = 64 << 20
LONGEST_WORD_BYTES = 24
SENTENCE_END = re.compile(rb"(?<=[.!?])(?=\s)|(?<=\xe3\x80\x82)|(?<=\S)(?=\n)")
PROBE_BYTES = 9000
MAX_COUNTS = 30
# How far the text's density may stray from its average: by chance, and in the user's own text.
CHANCE_ERROR = 1.3
OWN_TEXT_ERROR = 0.5


@dataclass(frozen=True)
class Filler:
    """An endless text. `sentences` holds the deck's phrases, and is empty for the user's text."""

    deck: bytes
    sentences: tuple[tuple[str, ...], ...] = ()

    def word_start(self, offset: int) -> int:
        """The last place at or before `offset` where a cut splits no word."""
        size = len(self.deck)
        for at in range(offset, max(offset - LONGEST_WORD_BYTES, -1), -1):
            byte = self.deck[at % size]
            starts_a_space = byte <= 0x20 and self.deck[(at - 1) % size] > 0x20
            starts_a_cjk_character = byte >= 0xE3  # those scripts have no spaces
            if at % size == 0 or starts_a_space or starts_a_cjk_character:
                return at
        return self.character_start(offset)

    def character_start(self, offset: int) -> int:
        """The last place at or before `offset` where a cut splits no character."""
        size = len(self.deck)
        return next(at for at in range(offset, -1, -1) if self.deck[at % size] & 0xC0 != 0x80)

    def sentence_start(self, offset: int, reach: int) -> int:
        """The sentence boundary nearest to `offset`, or `offset` when none is within reach."""
        lap, within = divmod(offset, len(self.deck))
        reach = min(reach, 4096)
        matches = SENTENCE_END.finditer(self.deck, max(within - reach, 0), within + reach + 1)
        places = [0, len(self.deck), *(match.start() for match in matches)]
        nearest = min(places, key=lambda place: abs(place - within))
        return lap * len(self.deck) + nearest if abs(nearest - within) <= reach else offset

    def piece(self, start: int, end: int, rng: Random | None = None) -> str:
        """The text between two cuts. `rng` shuffles the phrases among its whole sentences."""
        size = len(self.deck)
        if rng is None or not self.sentences:
            laps = self.deck * (math.ceil(end / size) - start // size)
            return laps[start % size :][: end - start].decode()
        starts = [0, *accumulate(len("".join(row).encode()) for row in self.sentences)]
        count = len(self.sentences)
        # The whole sentences between the cuts, numbered through all laps of the deck
        first = start // size * count + bisect_left(starts, start % size)
        last = end // size * count + bisect_right(starts, end % size) - 1
        if last <= first:
            return self.piece(start, end)
        rows = [self.sentences[index % count] for index in range(first, last)]
        columns = [list(column) for column in zip(*rows, strict=True)]
        for column in columns:
            rng.shuffle(column)
        head_end = first // count * size + starts[first % count]
        tail_start = last // count * size + starts[last % count]
        body = "".join(chain.from_iterable(zip(*columns, strict=True)))
        return self.piece(start, head_end) + body + self.piece(tail_start, end)


@lru_cache(maxsize=8)
def generated_filler(language: str, seed: int) -> Filler:
    rng = Random(f"filler {seed}")
    sentences = tuple(tuple(map(rng.choice, PHRASES[language])) for _ in range(DECK_SENTENCES))
    return Filler("".join(chain.from_iterable(sentences)).encode(), sentences)


@lru_cache(maxsize=4)
def own_filler(path: Path, modified_ns: int) -> tuple[Filler, str]:
    """Read the user's text as filler, and return it with its hash. It is never shuffled."""
    text = files.read_text(path, MAX_TEXT_BYTES)
    if len(text.strip()) < 20 or "\0" in text:
        raise BadInput(f"{path} is empty or is not text, so it cannot be filler.")
    return Filler((" " + text.strip()).encode()), files.digest(text)


class Ruler:
    """Finds where in the filler a given number of tokens ends.

    It interpolates between the offsets it has counted, and counts another only where interpolation
    is too uncertain. Each count covers new text only, so a short deck is never sent more than once.
    """

    def __init__(self, filler: Filler, count: Count) -> None:
        self.filler = filler
        self.count = count
        self.size = len(filler.deck)
        self.known = {0: 0}  # the tokens before each offset
        self._measure(self.size if self.size <= PROBE_BYTES else filler.word_start(PROBE_BYTES))
        if not any(self.known.values()):
            raise Failed("The server reports the same token count for prompts of any length.")

    def locate(self, low: float, high: float) -> int:
        """An offset with between `low` and `high` tokens before it, or the closest below."""
        goal = (low + high) / 2
        slack = (high - low) / 2
        for step in range(MAX_COUNTS):
            laps = int(goal // self.known[self.size]) if self.size in self.known else 0
            rest = goal - laps * self.known.get(self.size, 0)
            nearest = min(self.known, key=lambda offset: abs(self.known[offset] - rest))
            distance = abs(self.known[nearest] - rest)
            if distance <= slack:
                return laps * self.size + nearest
            guess = self._interpolate(rest)
            error = CHANCE_ERROR * math.sqrt(distance) + 3
            if not self.filler.sentences:
                error += OWN_TEXT_ERROR * distance
            if error <= slack and (guess < self.size or self.size in self.known):
                return laps * self.size + guess
            if step >= 2 and step % 2 == 0:  # where the density jumps, interpolation only creeps
                guess = self._halve(rest) or guess
            if guess in self.known:
                break
            self._measure(guess)
        below = max(offset for offset, tokens in self.known.items() if tokens <= rest + slack)
        return laps * self.size + below

    def _interpolate(self, tokens: float) -> int:
        """A cut that should have so many tokens before it, going by the counts around it."""
        left = max(offset for offset, count in self.known.items() if count <= tokens)
        beyond = [offset for offset, count in self.known.items() if count > tokens]
        start, end = (left, min(beyond)) if beyond else (0, left)
        density = (end - start) / (self.known[end] - self.known[start])
        exact = left + round((tokens - self.known[left]) * density)
        if exact >= self.size:
            return self.size
        limit = min(beyond, default=self.size)
        cuts = {self.filler.word_start(at) for at in range(exact, min(exact + 24, limit))}
        fresh = [cut for cut in cuts if left < cut < limit]
        inside_a_word = self.filler.character_start(min(max(exact, left + 3), limit - 1))
        return min(fresh, key=lambda cut: abs(cut - exact), default=inside_a_word)

    def _halve(self, tokens: float) -> int | None:
        """The cut halfway between the two counted offsets around so many tokens."""
        left = max(offset for offset, count in self.known.items() if count <= tokens)
        right = min((offset for offset in self.known if offset > left), default=left)
        middle = self.filler.word_start((left + right) // 2)
        return middle if left < middle < right else None

    def _measure(self, offset: int) -> None:
        # Counting from the start avoids the small error at each joint, and is cheap near it.
        other = 0 if offset <= PROBE_BYTES else min(self.known, key=lambda at: abs(at - offset))
        tokens = self._between(*sorted((other, offset)))
        self.known[offset] = self.known[other] + (tokens if offset > other else -tokens)

    def _between(self, start: int, end: int) -> int:
        """The tokens between two cuts. A text that is too long to send is counted in halves."""
        try:
            return self.count(self.filler.piece(start, end))
        except TooLong:
            if end - start < 200:
                raise
            middle = self.filler.word_start((start + end) // 2)
            return self._between(start, middle) + self._between(middle, end)
