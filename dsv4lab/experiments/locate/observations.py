"""What the observer in the engine has logged of one round, as it is stored.

patches/observer/ writes a line for each layer of each step. Here they become one `Reading` for each
operator, layer and condition.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NotRequired, TypedDict

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say

OPERATORS: dict[str, dict[str, str]] = files.data_beside(__file__, "operators.yaml")
LINE = re.compile(rb"dsv4lab observed (.*)\n")
MOST_GAPS = 20


class Reading(TypedDict):
    """How far one operator of one layer was from its reference."""

    operator: str
    layer: int
    condition: Literal["prefill", "decode"]
    tokens: int  # that were compared
    off: int  # how many of them were beyond the limit
    token: int | None  # the position of the first of those
    distance: float  # the largest
    limit: float


class Observation(TypedDict):
    readings: list[Reading]  # first those that were off, in the order in which they ran
    tokens: int  # that went through the whole model, on the rank that saw the fewest
    most_requests: int  # in one step
    drafts: int  # tokens that were verified beside a request's own
    gaps: list[tuple[str, int]]  # operators and layers with tokens that could not be compared
    problem: NotRequired[str]  # what stopped the observer
    crash: NotRequired[tuple[str, int]]  # the method and the layer in which the engine raised
    misread: NotRequired[tuple[list[str], list[str]]]  # how caches were written, and read


def about(operator: str) -> Sentence:
    return say(OPERATORS[operator]["about"])


def lines_of(log: bytes, round: str) -> Iterator[Json]:
    """A line that another process has broken into may have held a finding, so it is a problem."""
    for found in LINE.finditer(log):
        try:
            line = json.loads(found[1])
        except ValueError:
            yield {"problem": "a line of the server's log is damaged"}
            continue
        if line["round"] == round:
            yield line


def gathered(lines: Iterable[Json], ranks: int) -> Observation:
    observation = Observation(readings=[], tokens=0, most_requests=0, drafts=0, gaps=[])
    readings: dict[tuple[str, int, str], Reading] = {}
    first_off: dict[tuple[str, int, str], int] = {}
    tokens_by_rank: Counter[int] = Counter()
    for line in lines:
        for reading in line.get("readings", ()):
            key = (reading["operator"], reading["layer"], reading["condition"])
            readings[key] = _merged(readings[key], reading) if key in readings else reading
            if reading["off"]:
                first_off.setdefault(key, len(first_off))
        if "tokens" in line:
            tokens_by_rank[line["rank"]] += line["tokens"]
            observation["most_requests"] = max(observation["most_requests"], line["requests"])
            observation["drafts"] += line["drafts"]
        if "gap" in line and line["gap"] not in observation["gaps"]:
            observation["gaps"] = [*observation["gaps"], line["gap"]][:MOST_GAPS]
        for name in ("problem", "crash", "misread"):
            if name in line:
                observation.setdefault(name, line[name])
    observation["tokens"] = min(tokens_by_rank[rank] for rank in range(ranks))
    order = sorted(readings, key=lambda key: first_off.get(key, len(first_off)))
    observation["readings"] = [readings[key] for key in order]
    return observation


def _merged(earlier: Reading, later: Reading) -> Reading:
    positions = [each["token"] for each in (earlier, later) if each["token"] is not None]
    return earlier | {
        "tokens": earlier["tokens"] + later["tokens"],
        "off": earlier["off"] + later["off"],
        "token": min(positions, default=None),
        "distance": max(earlier["distance"], later["distance"]),
    }


def off(observation: Observation) -> list[Reading]:
    return [reading for reading in observation["readings"] if reading["off"]]
