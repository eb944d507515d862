"""The canary's needles, and how far a server's logprobs lie from the reference's.

scripts/canary_reference.py writes reference.json, with transformers in float32.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean

from dsv4lab import files
from dsv4lab.files import Json
from dsv4lab.prepare import canary
from dsv4lab.probes import filler, tasks
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target

REFERENCE = Path(__file__).with_name("reference.json")
OWN_TOPK, LOW_TOPK = canary.CONFIG["index_topk"], 16
COMPARED = 5  # of the likeliest tokens at each step
LARGEST_ERROR = 10.0  # what one logprob can add, also when it is not a number


@dataclass(frozen=True)
class Needle:
    length: int  # its class. The prompt has a few tokens less
    seed: int
    filler_bytes: int
    depth: float
    prompt_tokens: int
    answer: list[str]  # token ids, with the end token
    logprobs: dict[str, list[dict[str, float]]]  # by index_topk, step and token id

    @property
    def task(self) -> tasks.Task:
        return tasks.draw("single", "en", "chat", seed=self.seed, tokens=0, depth=0, repeat=0)

    @property
    def prompt(self) -> str:
        text = filler.generated("en", self.seed)
        end = text.word_start(self.filler_bytes)
        split = text.sentence_start(text.word_start(int(end * self.depth)), 40)
        return canary.chat(tasks.render(self.task, text, split, end, Random(self.seed)))


@functools.cache
def every() -> list[Needle]:
    return [Needle(**needle) for needle in files.read_json(REFERENCE)["needles"]]


def chosen(longest: int, each_length: int) -> list[Needle]:
    """Those whose prompt and answer fit in `longest` tokens, and at most so many of a length."""
    seen: Counter[int] = Counter()
    found = []
    for needle in every():
        seen[needle.length] += 1
        fits = needle.prompt_tokens + len(needle.answer) <= longest
        if fits and seen[needle.length] <= each_length:
            found.append(needle)
    return found


def step_errors(needle: Needle, topk: int, tokens: list[str], top: list[Json]) -> list[float]:
    """For each step, the mean distance of the server's five likeliest tokens from the reference.

    It ends with the first wrong token, since the two then continue different texts. The reference
    lists 20 tokens, and any other counts as the least likely of those.
    """
    errors = []
    for right, reference, token, served in zip(
        needle.answer, needle.logprobs[str(topk)], tokens, top, strict=False
    ):
        floor = min(reference.values())
        numbers = {id: value for id, value in served.items() if _is_number(value)}
        likeliest = sorted(numbers, key=numbers.__getitem__, reverse=True)[:COMPARED]
        gaps = [min(abs(numbers[id] - reference.get(id, floor)), LARGEST_ERROR) for id in likeliest]
        errors.append(round(fmean(gaps + [LARGEST_ERROR] * (COMPARED - len(gaps))), 4))
        if token != right:
            break
    return errors


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _id(token: object) -> str:
    return str(token).removeprefix("token_id:")


def question(needle: Needle, topk: int, check: str) -> Json:
    return {
        "check": check,
        "index_topk": topk,
        "target_tokens": needle.length,
        "expected_tokens": needle.prompt_tokens,
        "key": needle.task.keys[0],
        "reference": files.digest(needle.prompt, needle.logprobs),
    }


def ask(target: Target, needle: Needle, topk: int, check: str, salt: str) -> Json:
    """One record. Requests with the same `salt` share the prefix cache, and no others do."""

    def request(endpoint: Endpoint) -> Json:
        options = {
            "cache_salt": f"{endpoint.start}-{target.seed}-{salt}",
            "return_tokens_as_token_ids": True,
            "add_special_tokens": False,
        }
        reply = endpoint.ask(
            needle.prompt, len(needle.answer), "completion", logprobs=COMPARED, extra_body=options
        )
        given = reply.logprobs or {}
        tokens = [_id(token) for token in given.get("tokens") or ()]
        steps = given.get("top_logprobs") or ()
        top = [{_id(token): value for token, value in (step or {}).items()} for step in steps]
        errors = step_errors(needle, topk, tokens, top)
        right = tokens == needle.answer and len(errors) == len(tokens)
        outcome = reply.failure or ("pass" if right else "wrong")
        return {"outcome": outcome, "step_errors": errors, **reply.record()}

    return target.measure("canary", question(needle, topk, check), request)
