"""The canary's needles, how they are asked, and when the answers are right.

scripts/canary_reference.py writes reference.json, with transformers in float32.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from random import Random
from statistics import fmean
from typing import cast

from dsv4lab import files
from dsv4lab.client import prompts
from dsv4lab.experiments import BadInput, Endpoint, Json, Lab, stats
from dsv4lab.experiments.sweep.series import coverage
from dsv4lab.records import CanaryRecord, Failure
from dsv4lab.server import canary, engines, fitting, lifecycle, patching, weights
from dsv4lab.server.launch import ServerFailed

REFERENCE = Path(__file__).with_name("reference.json")
OWN_TOPK, LOW_TOPK = canary.CONFIG["index_topk"], 16
ID = "token_id:"  # how the server writes a token as its id
COMPARED = 5  # of the likeliest tokens at each step
LARGEST_ERROR = 10.0  # what one logprob can add, also when it is not a number
ALONE, CACHED, TOGETHER, LOW = "alone", "cached", "together", "low top-k"
# Of the mean top-5 error. docs/canary.md has the figures behind them.
TOLERANCE = 0.15
FIRST_TOKEN_TOLERANCE = 0.45  # a ninth of the tokens, so their mean varies three times as much
NEEDLE_TOLERANCE = 0.5  # or one wrong row of a batch would be lost in the mean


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
        kind = "single", "en", "chat"
        return prompts.draw_task(*kind, seed=self.seed, tokens=0, depth=0, repeat=0)

    @property
    def prompt(self) -> str:
        text = prompts.generated_filler("en", self.seed)
        end = text.word_start(self.filler_bytes)
        split = text.sentence_start(text.word_start(int(end * self.depth)), 40)
        return canary.chat(prompts.render(self.task, text, split, end, Random(self.seed)))


@functools.cache
def every() -> list[Needle]:
    return [Needle(**needle) for needle in files.read_json(REFERENCE)["needles"]]


def chosen(longest: int, each_length: int) -> list[Needle]:
    """The needles whose prompt and answer fit in `longest` tokens, at most so many of a length."""
    firsts = []
    for length in dict.fromkeys(needle.length for needle in every()):
        firsts += [needle for needle in every() if needle.length == length][:each_length]
    return [needle for needle in firsts if needle.prompt_tokens + len(needle.answer) <= longest]


def step_errors(needle: Needle, topk: int, tokens: list[str], top: list[Json]) -> list[float]:
    """For each step, the mean distance of the server's five likeliest tokens from the reference.

    It ends with the first wrong token, since the two then continue different texts. The reference
    lists 20 tokens, and any other counts as the least likely of those.
    """
    errors = []
    steps = zip(needle.answer, needle.logprobs[str(topk)], tokens, top, strict=False)
    for right, reference, token, served in steps:
        floor = min(reference.values())
        numbers = {id: p for id, p in served.items() if isinstance(p, int | float) and isfinite(p)}
        likeliest = sorted(numbers, key=numbers.__getitem__, reverse=True)[:COMPARED]
        gaps = [min(abs(numbers[id] - reference.get(id, floor)), LARGEST_ERROR) for id in likeliest]
        errors.append(round(fmean(gaps + [LARGEST_ERROR] * (COMPARED - len(gaps))), 4))
        if token != right:
            break
    return errors


def question(needle: Needle, topk: int, check: str) -> Json:
    return {
        "check": check,
        "index_topk": topk,
        "target_tokens": needle.length,
        "expected_tokens": needle.prompt_tokens,
        "key": needle.task.keys[0],
        "reference": files.digest(needle.prompt, needle.logprobs),
    }


def ask(lab: Lab, needle: Needle, topk: int, check: str) -> CanaryRecord:
    """Ask one needle, and return its record. Only ALONE and CACHED share the prefix cache."""
    singly = check in (ALONE, CACHED)

    def request(endpoint: Endpoint) -> Json:
        options: Json = {"return_tokens_as_token_ids": True, "add_special_tokens": False}
        options["cache_salt"] = f"{endpoint.start}-{lab.run.seed}-{ALONE if singly else check}"
        prompt, limit = needle.prompt, len(needle.answer)
        reply = endpoint.ask(prompt, limit, "completion", logprobs=COMPARED, extra_body=options)
        given = reply.logprobs or {}
        tokens = [str(token).removeprefix(ID) for token in given.get("tokens") or ()]
        steps = [step or {} for step in given.get("top_logprobs") or ()]
        top = [{token.removeprefix(ID): p for token, p in step.items()} for step in steps]
        errors = step_errors(needle, topk, tokens, top)
        right = tokens == needle.answer and len(errors) == len(tokens)
        return reply.record("pass" if right else "wrong") | {"step_errors": errors}

    asked = question(needle, topk, check)
    return cast(CanaryRecord, lab.measure("canary", asked, request, line=_line, recover=singly))


def _line(record: CanaryRecord) -> str | None:
    line = f"  {record['check']}: {record['key']} -> {record['error'] or record['answer']!r}"
    return None if record["outcome"] == "pass" else line


def top5_error(records: list[CanaryRecord], steps: slice = slice(None)) -> float | None:
    errors = [error for record in records for error in record["step_errors"][steps]]
    return fmean(errors) if errors else None


class Check:
    """Needles that were asked in one way. `selects` says that the indexer had to drop entries."""

    def __init__(self, name: str, selects: bool, records: list[CanaryRecord]) -> None:
        self.name, self.selects, self.records = name, selects, records
        self.lengths = sorted({record["target_tokens"] for record in records})
        self.found = stats.Cell(records).passed
        self.mean_error = top5_error(records) or 0.0
        self.worst_error = max(top5_error([record]) or 0 for record in records)
        # An answer's first token comes from the prefill, and the others from decoding.
        self.prefill_error = top5_error(records, slice(1))
        self.decode_error = top5_error(records, slice(1, None))
        self.passed = (
            self.found == len(records)
            and self.mean_error <= TOLERANCE
            and (self.prefill_error or 0) <= FIRST_TOKEN_TOLERANCE
            and self.worst_error <= NEEDLE_TOLERANCE
        )
        # It starts well if the first token is right, and what is wrong comes after it.
        first, later = self.prefill_error or 0, self.decode_error or 0
        limit = min(max(TOLERANCE, later / 3), FIRST_TOKEN_TOLERANCE)
        self.starts_well = later > first and first <= limit


def grouped(records: list[CanaryRecord]) -> list[Check]:
    """Group the records into checks, the simplest first."""
    groups: dict[tuple[str, bool], list[CanaryRecord]] = {}
    for record in records:
        selects = coverage(record["index_topk"], record["target_tokens"]) < 1
        groups.setdefault((record["check"], selects), []).append(record)
    order = sorted(groups, key=lambda key: ((ALONE, CACHED, TOGETHER, LOW).index(key[0]), key[1]))
    return [Check(*key, groups[key]) for key in order]


@dataclass
class Result:
    lab: Lab  # with the profile's own settings
    records: list[CanaryRecord] = field(default_factory=list)
    failure: Failure | None = None  # of a server that did not start, or was lost
    low_topk_refused: Failure | None = None  # of a second start that failed


def serving(lab: Lab, topk: int = OWN_TOPK) -> Lab:
    """A lab that serves the canary with the profile's engine, patches, environment and flags."""
    model = fitting.canary_model(lab.profile)
    changes = fitting.canary_engine(lab.profile) | {
        "model": {"source": model.source, "id": model.id, "overrides": {}},
        "model.overrides.index_topk": topk,
        "engine.flags.enable-prompt-tokens-details": True,  # tells a cached answer from a cold one
        "engine.max_restarts": 0,  # a crash is a finding
        "topk_sweep.values": [],
        "negative_cases": {},
    }
    # Some kernels refuse so low a value, which says nothing against the profile's own.
    return lab.at(changes, planned=topk == LOW_TOPK)


def examine(lab: Lab) -> Result:
    """Serve the canary and ask its needles. If all is well, start once more at a low top-k."""
    settings, first, result = lab.profile.canary, serving(lab), Result(lab)
    longest = min(settings.longest, lab.profile.engine.max_model_len or settings.longest)
    if not (asked := chosen(longest, settings.needles)):
        raise BadInput(f"No needle of the canary fits in max-model-len {longest}.")
    try:
        if not engines.in_container(first.profile.engine):  # the stages for this come later
            patching.require(first.profile)
            first.backend.build_patches()
        weights.fetch(first.profile.model)
        for needle in asked:
            for check in (ALONE, CACHED):
                result.records.append(ask(first, needle, OWN_TOPK, check))
        _together(first, asked, OWN_TOPK, TOGETHER, result)
        if settings.low_topk and all(check.passed for check in grouped(result.records)):
            _at_low_topk(lab, asked, result)
    except ServerFailed as error:
        result.failure = lifecycle.capture(error)
    finally:
        lab.release()
    return result


def _at_low_topk(lab: Lab, asked: list[Needle], result: Result) -> None:
    before = len(result.records)
    try:
        _together(serving(lab, LOW_TOPK), asked, LOW_TOPK, LOW, result)
    except ServerFailed as error:
        if len(result.records) > before:
            raise
        result.low_topk_refused = lifecycle.capture(error)


def _together(lab: Lab, asked: list[Needle], topk: int, check: str, result: Result) -> None:
    """Ask all at once. If some get no answer, the server is looked at after all have ended."""
    if len(asked) < 2 and check == TOGETHER:
        return
    if not all(lab.stored("canary", question(needle, topk, check)) for needle in asked):
        lab.backend.endpoint()  # starts the server before any thread needs it
    with ThreadPoolExecutor(len(asked)) as pool:
        records = list(pool.map(lambda needle: ask(lab, needle, topk, check), asked))
    result.records += records
    if failed := [record for record in records if record["error"]]:
        lab.backend.recover(failed[0])
