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
    given = reply.logprobs if isinstance(reply.logprobs, dict) else {}
    tokens, tops = list(map(str, given.get("tokens") or ())), given.get("top_logprobs") or ()
    if not any(tops):  # some servers give the chosen token's logprob alone
        tops = [{t: p} for t, p in zip(tokens, given.get("token_logprobs") or (), strict=False)]
    steps = [Step(token, _numbers(top)) for token, top in zip(tokens, tops, strict=False)]
    return reply.record("done") | {"steps": steps}


def is_broken(record: Any) -> bool:
    """Whether a request failed, other than by a refusal. vLLM refuses to put NaN into JSON."""
    is_nan = re.search(r"\bnan\b|not JSON compliant", record["error"] or "", re.IGNORECASE)
    return bool(record["error"] and (is_nan or record["http_status"] not in REFUSED))


def _numbers(top: Any) -> dict[str, float]:
    listed = top.items() if isinstance(top, dict) else ()
    return {t: round(p, 4) for t, p in listed if isinstance(p, int | float) and NEVER < p < 1}


def steps_of(record: Any) -> list[Step]:
    return [Step(*step) for step in record["steps"]]


def _paired(first: Step, second: Step) -> list[tuple[float, float]]:
    """Both logprobs of each likely token. One that a side lacks is at most that side's lowest.

    Parts of a character are left out, since the API gives them all one name.
    """
    tops = [dict(sorted(s.top.items(), key=lambda item: -item[1])[:TOP]) for s in (first, second)]
    floors, pairs = [min(top.values()) for top in tops], []
    for token in (t for t in tops[0] | tops[1] if t and "\ufffd" not in t):
        known = max(top.get(token, -math.inf) for top in tops)
        ours, theirs = (t.get(token, min(f, known)) for t, f in zip(tops, floors, strict=True))
        pairs.append((ours, theirs))
    return pairs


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
    ours, theirs = max(pairs, key=max)
    return abs(ours - theirs) > 1 or max(abs(math.exp(a) - math.exp(b)) for a, b in pairs) > 0.2
