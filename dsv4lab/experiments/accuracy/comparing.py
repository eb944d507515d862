"""What a fingerprint holds, and how far it lies from itself and from another one."""

import itertools
import math
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

import pydantic

from dsv4lab.client import logprobs
from dsv4lab.client.logprobs import Step
from dsv4lab.experiments import stats

NOISE_FACTOR = 3  # a change must be so many times the noise
LEAST_DISTANCE = 0.005  # and at least this
WORST_NOISE = 1.0  # beyond this a server does not agree with itself
IMPOSSIBLE_GAP = 4.0  # between one token's two logprobs
WIDEST_LIMIT = 0.45  # a wider one would hide weights that were rounded to 4 bits
FEWEST_STEPS = 3


class Trace(pydantic.BaseModel):
    """One asking of a text. The first token that is written comes from the prefill."""

    prefill: list[Step]
    decode: list[Step]


class Item(pydantic.BaseModel):
    length: str  # such as "short" or "4K"
    alone: Trace
    busy: Trace


class Fingerprint(pydantic.BaseModel):
    format: Literal[1] = 1
    source: str = ""
    items: dict[str, Item]  # by a hash of the text


class Part(NamedTuple):
    """How far two fingerprints lie apart, at one length, in prefill or in decode."""

    part: str  # such as "4K decode"
    steps: int
    distance: float | None
    noise: float
    limit: float
    verdict: str

    @property
    def is_over_the_limit(self) -> bool:
        return (self.distance or 0) > self.limit


def compare(first: Fingerprint, second: Fingerprint) -> list[Part]:
    """Compare part by part. A part has changed when its distance is clearly beyond the noise."""
    parts = []
    for part, gaps in distances(first, second).items():
        larger_noise = max(noise(first, part), noise(second, part))
        limit = max(NOISE_FACTOR * larger_noise, LEAST_DISTANCE)
        distance = fmean(gaps) if gaps else None
        verdict = _verdict(gaps, larger_noise, limit)
        parts.append(Part(part, len(gaps), distance, larger_noise, limit, verdict))
    return parts


def _verdict(gaps: list[float], larger_noise: float, limit: float) -> str:
    if larger_noise > WORST_NOISE:
        return stats.UNLIKE
    if len(gaps) < FEWEST_STEPS:
        return stats.TOO_FEW
    if fmean(gaps) <= limit:
        return stats.SAME if limit <= WIDEST_LIMIT else stats.TOO_FEW
    lowest_likely_mean = fmean(gaps) - 2 * stdev(gaps) / math.sqrt(len(gaps))
    # A large change soon gives other tokens, and so leaves few steps to compare.
    is_large = median(gaps) > NOISE_FACTOR * limit
    return stats.CHANGED if lowest_likely_mean > limit or is_large else stats.TOO_FEW


def noise(fingerprint: Fingerprint, part: str | None = None) -> float:
    """A fingerprint's mean distance from itself.

    One part has few steps, so its noise is taken to be at least that of the whole.
    """
    by_part = distances(fingerprint)
    every_gap = [gap for gaps in by_part.values() for gap in gaps]
    of_the_whole = fmean(every_gap or [logprobs.LARGEST_GAP])
    if part and by_part.get(part):
        return max(of_the_whole, fmean(by_part[part]))
    return of_the_whole


def distances(first: Fingerprint, second: Fingerprint | None = None) -> dict[str, list[float]]:
    """Each step's distance from another fingerprint, or else from itself when busy, by part."""
    by_part: dict[str, list[float]] = {}
    for text, item in first.items.items():
        if second is None:
            other = item.busy
        elif text in second.items:
            other = second.items[text].alone
        else:
            continue
        for phase, gaps in _gaps(item.alone, other).items():
            by_part.setdefault(f"{item.length} {phase}", []).extend(gaps)
    return by_part


def _gaps(first: Trace, second: Trace) -> dict[str, list[float]]:
    """The distance at each step, for as long as the two have the same tokens behind them."""
    gaps: dict[str, list[float]] = {"prefill": [], "decode": []}
    # One server may give the prompt's own logprobs, and the other not.
    start = -1 if 1 in (len(first.prefill), len(second.prefill)) else 0
    prefill = list(zip(first.prefill[start:], second.prefill[start:], strict=False))
    has_another_tokenizer = any(ours.token != theirs.token for ours, theirs in prefill[:-1])
    if has_another_tokenizer:
        return {"prefill": [logprobs.LARGEST_GAP] * len(prefill), "decode": []}
    decode = zip(first.decode, second.decode, strict=False)
    for phase, pairs in (("prefill", prefill), ("decode", decode)):
        for ours, theirs in pairs:
            if ours.top or theirs.top:
                gaps[phase].append(logprobs.distance(ours, theirs))
            if ours.token != theirs.token:
                return gaps
    return gaps


def impossible_tokens(fingerprint: Fingerprint) -> list[str]:
    """The tokens that one asking wrote, and that the other all but ruled out after the same text.

    One such step is a fault, though it would hardly move a part's mean.
    """
    tokens = []
    for item in fingerprint.items.values():
        pairs = zip(_written(item.alone), _written(item.busy), strict=False)
        differing = [(alone, busy) for alone, busy in pairs if alone.token != busy.token]
        if not differing:
            continue
        for ours, theirs in itertools.permutations(differing[0]):
            if _is_ruled_out(ours, by=theirs):
                tokens.append(ours.token)
    return tokens


def _written(trace: Trace) -> list[Step]:
    return [*trace.prefill[-1:], *trace.decode]


def _is_ruled_out(step: Step, by: Step) -> bool:
    is_whole_token = step.token and "\ufffd" not in step.token
    if not (is_whole_token and step.token in step.top and len(by.top) > 1):
        return False
    at_most = by.top.get(step.token, min(by.top.values()))
    return step.top[step.token] - at_most > IMPOSSIBLE_GAP
