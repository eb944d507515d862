"""Prompts of an exact length in the server's own tokens, from a few small counts."""

from __future__ import annotations

import math
from collections.abc import Callable
from random import Random

from dsv4lab.errors import BadInput, Failed
from dsv4lab.probes import tasks
from dsv4lab.probes.endpoint import TooLong
from dsv4lab.probes.filler import Filler

PROBE_BYTES = 9000
MAX_COUNTS = 30
# How far the text's density may stray from its average: by chance, and in the user's own text.
CHANCE_ERROR = 1.3
OWN_TEXT_ERROR = 0.5


def tolerance(tokens: int) -> int:
    return max(8, tokens // 200)


class Ruler:
    """Where in the filler a given number of tokens ends.

    It interpolates between the offsets it has counted, and counts another only where interpolation
    is too uncertain. Each count covers new text only, so a short deck is never sent more than once.
    """

    def __init__(self, filler: Filler, count: Callable[[str], int]) -> None:
        self.filler, self.count = filler, count
        self.size = len(filler.deck)
        self.known = {0: 0}
        self._measure(self.size if self.size <= PROBE_BYTES else filler.word_start(PROBE_BYTES))
        if not any(self.known.values()):
            raise Failed("The server reports the same token count for prompts of any length.")

    def locate(self, low: float, high: float) -> int:
        """An offset with between `low` and `high` tokens before it, or the closest below."""
        goal, slack = (low + high) / 2, (high - low) / 2
        for step in range(MAX_COUNTS):
            laps = int(goal // self.known[self.size]) if self.size in self.known else 0
            rest = goal - laps * self.known.get(self.size, 0)
            nearest = min(self.known, key=lambda offset: abs(self.known[offset] - rest))
            distance = abs(self.known[nearest] - rest)
            if distance <= slack:
                return laps * self.size + nearest
            guess = self._interpolate(rest)
            error = CHANCE_ERROR * math.sqrt(distance) + 3
            error += 0 if self.filler.sentences else OWN_TEXT_ERROR * distance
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
        left = max(offset for offset, count in self.known.items() if count <= tokens)
        right = min((offset for offset in self.known if offset > left), default=left)
        middle = self.filler.word_start((left + right) // 2)
        return middle if left < middle < right else None

    def _measure(self, offset: int) -> None:
        # Counting from the start avoids the small error at each joint, and is cheap while it is
        # near.
        near_start = offset <= PROBE_BYTES
        other = 0 if near_start else min(self.known, key=lambda known: abs(known - offset))
        tokens = self._between(*sorted((other, offset)))
        self.known[offset] = self.known[other] + (tokens if offset > other else -tokens)

    def _between(self, start: int, end: int) -> int:
        try:
            return self.count(self.filler.piece(start, end))
        except TooLong:
            if end - start < 200:
                raise
            middle = self.filler.word_start((start + end) // 2)
            return self._between(start, middle) + self._between(middle, end)


def build(
    task: tasks.Task,
    filler: Filler,
    count: Callable[[str], int],
    *,
    tokens: int,
    depth: float,
    ceiling: int | None = None,
    like: tasks.Task | None = None,
    rng: Random,
) -> str:
    """A prompt just under `tokens` and `ceiling`, with the needle at `depth` of its filler.

    `count` gives a prompt's tokens and should remember them. `like` is a task that differs only in
    its digits, and is counted in this one's place; the margins allow for that.
    """
    frame_tokens = count(tasks.frame(like or task))
    margin = max(2, tolerance(tokens) // 8)
    high = min(tokens, ceiling or tokens) - margin
    low = tokens - tolerance(tokens) + margin
    low = low if low <= high - 4 else high - (tolerance(tokens) - 2 * margin)
    if low <= frame_tokens:
        raise BadInput(f"{tokens} tokens is too short: the task alone takes {frame_tokens}.")
    # Long prompts round the frame, so that slightly different ones share their counts.
    step = max((high - low) // 8, 1)
    low, high = -((frame_tokens - low) // step) * step, (high - frame_tokens) // step * step

    ruler = Ruler(filler, _filler_counter(task, count))
    end = ruler.locate(low, high)
    split = round(depth) * end
    if 0 < depth < 1:
        middle = (low + high) / 2
        split = ruler.locate(max(depth - 0.007, 0) * middle, min(depth + 0.007, 1) * middle)
        split = min(filler.sentence_start(split, int(0.008 * end)), end)
    return tasks.render(task, filler, split, end, rng)


def _filler_counter(task: tasks.Task, count: Callable[[str], int]) -> Callable[[str], int]:
    """Filler is counted behind one fixed heading, so that every trial shares these counts."""
    heading = "".join(character for character in task.heading if not character.isdigit())
    return lambda text: count(f"{heading}{text} ...") - count(f"{heading} ...")
