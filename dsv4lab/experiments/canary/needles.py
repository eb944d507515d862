"""The canary's needles, and how far an answer lies from the reference.

scripts/canary_reference.py writes reference.json, with transformers in float32.
"""

import functools
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from random import Random
from statistics import fmean

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import prompts
from dsv4lab.server.weights import canary

REFERENCE = Path(__file__).with_name("reference.json")
OWN_TOPK = canary.CONFIG["index_topk"]
LOW_TOPK = 16
COMPARED = 5  # of the likeliest tokens at each step
LARGEST_ERROR = 10.0  # what one logprob can add, also when it is not a number


@dataclass(frozen=True)
class Needle:
    length: int  # rounded: the prompt has a few tokens less
    seed: int
    filler_bytes: int
    depth: float
    prompt_tokens: int
    answer: list[str]  # token ids, with the end token
    logprobs: dict[str, list[dict[str, float]]]  # by index_topk, step and token id

    @property
    def task(self) -> prompts.Task:
        return prompts.draw_task(
            "single", "en", "chat", seed=self.seed, tokens=0, depth=0, repeat=0
        )

    @functools.cached_property
    def prompt(self) -> str:
        text = prompts.generated_filler("en", self.seed)
        end = text.word_start(self.filler_bytes)
        split = text.sentence_start(text.word_start(int(end * self.depth)), 40)
        return canary.chat(prompts.render(self.task, text, split, end, Random(self.seed)))

    def question(self, topk: int) -> Json:
        return {
            "target_tokens": self.length,
            "expected_tokens": self.prompt_tokens,
            "key": self.task.passkeys[0],
            "reference": files.digest(self.prompt, self.logprobs),
        }

    def judge(self, topk: int, tokens: list[str], top: list[Json]) -> tuple[bool, Json]:
        """Whether the passkey was found, and what to store of the answer."""
        errors = step_errors(self, topk, tokens, top)
        return tokens == self.answer and len(errors) == len(tokens), {"step_errors": errors}


@functools.cache
def every() -> list[Needle]:
    return [Needle(**needle) for needle in files.read_json(REFERENCE)["needles"]]


def chosen(longest: int, each_length: int) -> list[Needle]:
    """The needles whose prompt and answer fit in `longest` tokens, at most so many of a length."""
    taken = []
    for length in dict.fromkeys(needle.length for needle in every()):
        taken += [needle for needle in every() if needle.length == length][:each_length]
    return [needle for needle in taken if needle.prompt_tokens + len(needle.answer) <= longest]


def finite(logprobs: Json) -> dict[str, float]:
    return {id: p for id, p in logprobs.items() if isinstance(p, int | float) and isfinite(p)}


def step_errors(needle: Needle, topk: int, tokens: list[str], top: list[Json]) -> list[float]:
    """For each step, the mean distance of the server's five likeliest tokens from the reference.

    It ends with the first wrong token, since the two then continue different texts. The reference
    lists 20 tokens, and any other counts as the least likely of those.

    This is not `logprobs.distance` of the client: each has limits that were calibrated with it.
    """
    return errors_against(needle.answer, needle.logprobs[str(topk)], tokens, top)


def errors_against(
    answer: list[str], references: list[Json], tokens: list[str], top: list[Json]
) -> list[float]:
    """At each step, the mean distance of the likeliest tokens' logprobs from the reference's."""
    errors = []
    steps = zip(answer, references, tokens, top, strict=False)
    for right, reference, token, served in steps:
        floor = min(reference.values())
        numbers = finite(served)
        likeliest = sorted(numbers, key=numbers.__getitem__, reverse=True)[:COMPARED]
        gaps = [min(abs(numbers[id] - reference.get(id, floor)), LARGEST_ERROR) for id in likeliest]
        gaps += [LARGEST_ERROR] * (COMPARED - len(gaps))
        errors.append(round(fmean(gaps), 4))
        if token != right:
            break
    return errors
