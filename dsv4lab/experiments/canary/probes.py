"""The canary's probes: prompts whose answer depends on one detail of the model.

The prompt `<window sink>` x 8 is answered with four more of that token. At each step, the logit of
the token <gauge> says how much of the attention the keys got, and not the sink. A reading is that
logit, divided by the one that transformers gives. It is 1 on a sound stack, and 3.6 with no sink.

scripts/canary_reference.py writes gauges.json.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TypedDict

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments.canary.needles import LOW_TOPK, OWN_TOPK, finite
from dsv4lab.server.weights import canary


class ProbeKind(TypedDict):
    """An entry of probes.yaml, which explains these keys."""

    about: str
    part: str
    repeats: int


REFERENCE = Path(__file__).with_name("gauges.json")
KINDS: dict[str, ProbeKind] = files.data_beside(__file__, "probes.yaml")
INDEXER = "<indexer>"
STEPS = 4  # the first is the prefill's
TOLERANCE = 0.2  # of a reading. docs/canary.md has the figures behind it


@dataclass(frozen=True)
class Probe:
    token: str
    topk: int  # of the server that is asked

    @functools.cached_property
    def tokens(self) -> list[str]:
        before = _indexer_entries(self.topk) if self.token == INDEXER else []
        return before + [self.token] * KINDS[self.token]["repeats"]

    @property
    def prompt(self) -> str:
        return "".join(self.tokens)

    @property
    def answer(self) -> list[str]:
        return [str(canary.token_id(self.token))] * STEPS

    @property
    def expected(self) -> list[float]:
        """The gauge's logit at each step."""
        return list(_gauges()[str(self.topk)][self.token])

    def question(self, topk: int) -> Json:
        return {
            "probe": self.token,
            "expected_tokens": len(self.tokens),
            "reference": files.digest(self.prompt, self.expected, TOLERANCE),
        }

    def judge(self, topk: int, tokens: list[str], top: list[Json]) -> tuple[bool, Json]:
        """Whether an answer is right, and what to store of it."""
        readings = []
        steps = zip(self.expected, self.answer, tokens, top, strict=False)
        for expected, right, token, served in steps:
            readings.append(round(gauge(served) / expected, 4))
            if token != right:
                break
        errors = [round(abs(reading - 1), 4) for reading in readings]
        is_whole = tokens == self.answer and len(readings) == STEPS
        is_right = is_whole and max(errors) <= TOLERANCE
        return is_right, {"readings": readings, "step_errors": errors}


def about(token: str) -> Sentence:
    """What a probe reads, as a part of a sentence."""
    return say(KINDS[token]["about"])


def _indexer_entries(topk: int) -> list[str]:
    """As many strong entries as the indexer may select, shuffled with nearly as many weak ones."""
    entries = ["<strong key>"] * topk + ["<weak key>"] * (topk * 7 // 8)
    draw = Random(topk).random  # unlike shuffle, it is the same in every release of Python
    entries.sort(key=lambda entry: draw())
    return [token for token in entries for _ in range(4)]


@functools.cache
def _gauges() -> Json:
    return files.read_json(REFERENCE)


def gauge(logprobs: Json) -> float:
    """The gauge's logit, from the likeliest tokens. All but it and the probe's own have logit 0."""
    return logit_of(str(canary.token_id("<gauge>")), logprobs)


def logit_of(id: str, logprobs: Json) -> float:
    """A token's logit, where the least likely of those listed has logit 0."""
    numbers = finite(logprobs)
    zero = min(numbers.values(), default=0.0)
    return numbers.get(id, zero) - zero


def every() -> list[Probe]:
    return [Probe(token, topk) for topk in (OWN_TOPK, LOW_TOPK) for token in KINDS]


def chosen(topk: int, longest: int) -> list[Probe]:
    """The probes whose prompt and answer fit in `longest` tokens."""
    for_topk = [probe for probe in every() if probe.topk == topk]
    return [probe for probe in for_topk if len(probe.tokens) + STEPS <= longest]
