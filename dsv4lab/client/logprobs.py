"""A model's likeliest tokens at each step, and how far two such lists lie apart."""

import math
import re
from statistics import fmean
from typing import Any, NamedTuple

from dsv4lab.base.files import Json
from dsv4lab.client import background
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import REFUSED, Reply
from dsv4lab.profile.schema import Workload

TOP = 5
OTHER_TRAFFIC = Workload(prompt_words=40, output_tokens=64)
LARGEST_GAP = 10.0  # what one logprob can add to a distance
NEVER = -1000  # vLLM writes minus infinity as -9999


class Step(NamedTuple):
    token: str
    top: dict[str, float]  # empty where the server gave no finite number


def ask(
    endpoint: Endpoint, prompt: str, max_tokens: int, salt: str, streams: int, echo: bool = False
) -> Json:
    """Continue a text greedily, as one of so many streams, and return a record with its `steps`.

    With `echo` the prompt's own steps come first. They take memory for the whole vocabulary, so
    the prompt must be short. Only requests with the same `salt` share the prefix cache.
    Among other streams, the record also has `load_held`.
    """
    options: Json = {"logprobs": TOP, "echo": True} if echo else {"logprobs": TOP}

    def send() -> Reply:
        optional = {"cache_salt": salt}
        return endpoint.ask(prompt, max_tokens, "completion", optional=optional, **options)

    if streams == 1:
        return _record(send())
    with background.load(endpoint, OTHER_TRAFFIC, streams - 1) as load:
        began = load.ready()
        reply = send()
        return _record(reply) | {"load_held": load.held_since(began)}


def _record(reply: Reply) -> Json:
    return reply.record("done") | {"steps": steps_in(reply)}


def steps_in(reply: Reply) -> list[Step]:
    """Each token of a completion, with the logprobs of the likeliest ones."""
    given = reply.logprobs if isinstance(reply.logprobs, dict) else {}
    tokens = [str(token) for token in given.get("tokens") or ()]
    tops = given.get("top_logprobs") or ()
    if not any(tops):  # some servers give the chosen token's logprob alone
        chosen = zip(tokens, given.get("token_logprobs") or (), strict=False)
        tops = [{token: logprob} for token, logprob in chosen]
    return [Step(token, _finite(top)) for token, top in zip(tokens, tops, strict=False)]


def is_broken(record: Any) -> bool:
    """Whether a request failed, other than by a refusal. vLLM refuses to put NaN into JSON."""
    is_nan = re.search(r"\bnan\b|not JSON compliant", record["error"] or "", re.IGNORECASE)
    return bool(record["error"] and (is_nan or record["http_status"] not in REFUSED))


def _finite(top: Any) -> dict[str, float]:
    """The entries of a step's `top_logprobs` that are real logprobs."""
    if not isinstance(top, dict):
        return {}
    return {
        token: round(logprob, 4)
        for token, logprob in top.items()
        if isinstance(logprob, int | float) and NEVER < logprob < 1
    }


def steps_of(record: Any) -> list[Step]:
    return [Step(*step) for step in record["steps"]]


def _paired(first: Step, second: Step) -> list[tuple[float, float]]:
    """Both logprobs of each likely token. One that a side lacks is at most that side's lowest.

    Parts of a character are left out, since the API gives them all one name.
    """
    ours = _likeliest(first)
    theirs = _likeliest(second)
    pairs = []
    for token in ours | theirs:
        if not token or "\ufffd" in token:
            continue
        known = max(ours.get(token, -math.inf), theirs.get(token, -math.inf))
        our_logprob = ours.get(token, min(known, *ours.values()))
        their_logprob = theirs.get(token, min(known, *theirs.values()))
        pairs.append((our_logprob, their_logprob))
    return pairs


def _likeliest(step: Step) -> dict[str, float]:
    return dict(sorted(step.top.items(), key=lambda item: -item[1])[:TOP])


def distance(first: Step, second: Step) -> float:
    """The mean gap between the logprobs of the likeliest tokens."""
    if not (first.top and second.top):
        return LARGEST_GAP if first.top or second.top else 0.0
    return fmean([min(abs(a - b), LARGEST_GAP) for a, b in _paired(first, second)] or [0])


def disagree(first: Step, second: Step) -> bool:
    """Whether two steps differ by more than rounding can explain, in the tokens that matter."""
    if not (first.top and second.top):
        return True
    pairs = _paired(first, second) or [(0, 0)]
    ours, theirs = max(pairs, key=max)  # of the likeliest token
    largest_probability_gap = max(abs(math.exp(a) - math.exp(b)) for a, b in pairs)
    return abs(ours - theirs) > 1 or largest_probability_gap > 0.2
