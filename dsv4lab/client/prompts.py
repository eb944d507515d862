"""Prompts of an exact length, with needles hidden in filler text.

    task = draw_task("single", "en", "chat", seed=0, tokens=1024, depth=0.5, repeat=0)
    text = build(task, generated_filler("en", 0), count, 1024, 0.5, ceiling=1024, like=task)
    count(text)  # between 1016 and 1024

`count` gives a text's tokens as the server counts them.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from random import Random

from dsv4lab.client.filler import WORDS, Count, Filler, Ruler, generated_filler, own_filler
from dsv4lab.errors import BadInput

__all__ = ["PASSKEYS_PER_TASK", "Task", "build", "draw_task", "render"]
__all__ += ["WORDS", "Filler", "generated_filler", "own_filler"]  # what they are made of
PASSKEYS_PER_TASK = {"single": 1, "multi_key": 4, "multi_value": 3}


@dataclass(frozen=True)
class Task:
    """What a trial hides and asks. The first needle goes at its depth; others are scattered."""

    heading: str
    needles: tuple[str, ...]
    question: str
    passkeys: tuple[str, ...]  # those that a right answer holds
    decoys: tuple[str, ...]  # the passkeys that it must not hold


@lru_cache(maxsize=256)
def draw_task(
    kind: str, language: str, style: str, *, seed: int, tokens: int, depth: float, repeat: int
) -> Task:
    """Draw the task of one trial.

    A passkey's words depend on the repeat alone, and its digits on the whole trial. So lengths are
    compared on equally hard words, and one count of the wording serves a whole repeat. Trials
    of two lengths share a passkey once in 9,000, as often as a guess of its digits is right.
    """
    count = PASSKEYS_PER_TASK[kind]
    wording = Random(f"words {seed} {repeat}")
    words = wording.sample(WORDS["keys"].split(), 2 * count)
    places = wording.sample(WORDS["places"][language], count)
    # 7919 is prime to 9000, so the trials of one length get different numbers.
    slot = Random(f"digits {seed} {tokens}").randrange(9000) + repeat * 101 + round(depth * 100)
    numbers = [1000 + (slot + 2251 * index) * 7919 % 9000 for index in range(count)]
    passkeys = [f"{words[2 * i]}_{number}_{words[2 * i + 1]}" for i, number in enumerate(numbers)]
    needle, question, start_of_answer = WORDS["tasks"][language][kind]
    if style == "completion":
        question += "\n" + start_of_answer
    num_wanted = count if kind == "multi_value" else 1
    # A number of its own in the first tokens keeps each prompt out of the prefix cache.
    serial = Random(f"heading {seed} {tokens} {depth} {repeat}").randrange(10**5, 10**6)
    return Task(
        heading=WORDS["headings"][language].format(serial),
        needles=tuple(
            needle.format(key=passkey, place=place)
            for passkey, place in zip(passkeys, places, strict=True)
        ),
        question=question.format(place=places[0]),
        passkeys=tuple(passkeys[:num_wanted]),
        decoys=tuple(passkeys[num_wanted:]),
    )


def render(task: Task, filler: Filler, split: int, end: int, rng: Random) -> str:
    """The prompt: filler up to offset `end`, with the first needle at offset `split`."""
    inserts = [(end, " ..."), (split, task.needles[0])]
    for needle in task.needles[1:]:
        anywhere = filler.word_start(rng.randrange(end + 1))
        inserts.append((min(filler.sentence_start(anywhere, 200), end), needle))
    parts = [task.heading]
    done = 0
    for offset, text in sorted(inserts, key=lambda insert: insert[0]):
        parts += [filler.piece(done, offset, rng), text]
        done = offset
    return f"{''.join(parts)}\n\n{task.question}"


def build(
    task: Task, filler: Filler, count: Count, tokens: int, depth: float, ceiling: int, like: Task
) -> str:
    """Build a prompt just under `tokens` and `ceiling`, with the needle at `depth` of its filler.

    `count` should remember its answers. `like` is a task that differs only in its digits, and is
    counted in this one's place; the margins allow for that.
    """
    task_tokens = count(f"{like.heading} ...{''.join(like.needles)}\n\n{like.question}")
    fewest, most = _filler_tokens(tokens, ceiling, task_tokens)

    # Filler is counted behind one fixed heading, so that every trial shares these counts.
    heading = "".join(character for character in task.heading if not character.isdigit())
    ruler = Ruler(filler, lambda text: count(f"{heading}{text} ...") - count(f"{heading} ..."))
    end = ruler.locate(fewest, most)

    if 0 < depth < 1:
        filler_tokens = (fewest + most) / 2
        earliest = max(depth - 0.007, 0) * filler_tokens
        latest = min(depth + 0.007, 1) * filler_tokens
        split = ruler.locate(earliest, latest)
        split = min(filler.sentence_start(split, reach=int(0.008 * end)), end)
    else:
        split = round(depth) * end
    return render(task, filler, split, end, Random(task.heading))


def _filler_tokens(tokens: int, ceiling: int, task_tokens: int) -> tuple[int, int]:
    """The fewest and the most tokens of filler that bring a task to just under `tokens`."""
    tolerance = max(8, tokens // 200)
    margin = max(2, tolerance // 8)
    low = tokens - tolerance + margin
    high = min(tokens, ceiling) - margin
    if low > high - 4:  # the ceiling is in the way
        low = high - (tolerance - 2 * margin)
    if low <= task_tokens:
        raise BadInput(f"{tokens} tokens is too short: the task alone takes {task_tokens}.")
    # Both are rounded inwards, so that long prompts with slightly different tasks share counts.
    step = max((high - low) // 8, 1)
    fewest = math.ceil((low - task_tokens) / step) * step
    most = (high - task_tokens) // step * step
    return fewest, most
