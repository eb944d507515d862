"""What a needle trial hides and asks, and how that is laid into the filler.

The miniature is trained on this wording: changing it means training the miniature again.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from random import Random

from dsv4lab.probes.filler import Filler

KEY_WORDS = """
    ACORN AMBER ANCHOR BADGER BEACON CEDAR COBALT COMET CORAL DELTA EAGLE EMBER FALCON FERN FROST
    GLACIER HARBOR HAZEL IVORY JADE KITE LEMON LOTUS MAPLE MARBLE MEADOW NOVA OCEAN OLIVE ORBIT
    PEARL PINE QUARTZ RAVEN RIVER SILVER SOLAR TIGER VELVET WILLOW
""".split()  # noqa: SIM905
KEYS_PER_TASK = {"single": 1, "multi_key": 4, "multi_value": 3}
PLACES = {"en": ("garden", "library", "kitchen", "tower"), "zh": ("花园", "书房", "厨房", "塔楼")}
HEADINGS = {"en": "Notes {}:", "zh": "笔记 {}："}

# The needle, the question, and the start of the answer for a model that only continues text.
# Without the opening quote a small model describes a key instead of giving it.
WORDING = {
    ("en", "single"): (
        ' The secret retrieval key is "{key}".',
        "What is the secret retrieval key?",
        'Answer: The secret retrieval key is "',
    ),
    ("en", "multi_key"): (
        ' The secret retrieval key for the {place} is "{key}".',
        "What is the secret retrieval key for the {place}? Give that key only.",
        'Answer: The secret retrieval key for the {place} is "',
    ),
    ("en", "multi_value"): (
        ' One of the secret retrieval keys is "{key}".',
        "What are all three secret retrieval keys?",
        'Answer: The three secret retrieval keys are "',
    ),
    ("zh", "single"): (
        ' 秘密检索口令是 "{key}"。',
        "秘密检索口令是什么？",
        '回答：秘密检索口令是 "',
    ),
    ("zh", "multi_key"): (
        ' {place}的秘密检索口令是 "{key}"。',
        "{place}的秘密检索口令是什么？只回答这一个。",
        '回答：{place}的秘密检索口令是 "',
    ),
    ("zh", "multi_value"): (
        ' 其中一个秘密检索口令是 "{key}"。',
        "三个秘密检索口令分别是什么？",
        '回答：三个秘密检索口令分别是 "',
    ),
}


@dataclass(frozen=True)
class Task:
    """The first needle goes at the trial's depth; any others are scattered."""

    heading: str
    needles: tuple[str, ...]
    question: str
    keys: tuple[str, ...]
    decoys: tuple[str, ...]


@lru_cache(maxsize=256)
def draw(
    kind: str, language: str, style: str, *, seed: int, tokens: int, depth: float, repeat: int
) -> Task:
    """The task of one trial.

    A key's words depend on the repeat alone and its digits on the whole trial. So lengths are
    compared on equally hard words, and one count of the wording serves a whole repeat.
    """
    count = KEYS_PER_TASK[kind]
    wording = Random(f"words {seed} {repeat}")
    words = wording.sample(KEY_WORDS, 2 * count)
    places = wording.sample(PLACES[language], count)
    # 7919 is prime to 9000, so the trials of one length get different numbers.
    slot = Random(f"digits {seed} {tokens}").randrange(9000) + repeat * 101 + round(depth * 100)
    numbers = [1000 + (slot + 2251 * index) * 7919 % 9000 for index in range(count)]
    keys = [f"{words[2 * i]}_{number}_{words[2 * i + 1]}" for i, number in enumerate(numbers)]
    needle, question, lead = WORDING[language, kind]
    if style == "completion":
        question += "\n" + lead
    wanted = count if kind == "multi_value" else 1
    # A number of its own in the first tokens keeps each prompt out of the prefix cache.
    serial = Random(f"heading {seed} {tokens} {depth} {repeat}").randrange(10**5, 10**6)
    return Task(
        heading=HEADINGS[language].format(serial),
        needles=tuple(needle.format(key=k, place=p) for k, p in zip(keys, places, strict=True)),
        question=question.format(place=places[0]),
        keys=tuple(keys[:wanted]),
        decoys=tuple(keys[wanted:]),
    )


def frame(task: Task, filler_text: str = "") -> str:
    """Everything in the prompt that is not filler, around `filler_text`."""
    return f"{task.heading}{filler_text} ...{''.join(task.needles)}\n\n{task.question}"


def render(task: Task, filler: Filler, split: int, end: int, rng: Random) -> str:
    """The prompt: filler up to offset `end`, with the first needle at offset `split`."""
    scattered = [
        min(filler.sentence_start(filler.word_start(rng.randrange(end + 1)), 200), end)
        for _ in task.needles[1:]
    ]
    inserts = [(end, " ..."), *zip([split, *scattered], task.needles, strict=True)]
    parts, done = [task.heading], 0
    for offset, text in sorted(inserts, key=lambda insert: insert[0]):
        parts += [filler.piece(done, offset, rng), text]
        done = offset
    return f"{''.join(parts)}\n\n{task.question}"
