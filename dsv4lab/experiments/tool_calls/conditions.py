"""The ways in which a case is asked."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dsv4lab.experiments.tool_calls.stage import ToolCallSettings

# The keys of a record that hold its condition
CONDITIONS = ("streamed", "padding_tokens", "load_streams")


@dataclass(frozen=True)
class Condition:
    streamed: bool = False
    padding_tokens: int = 0  # of other text before the request
    load_streams: int = 0  # other requests that the server is kept busy with


PLAIN = Condition()


def planned_conditions(settings: ToolCallSettings) -> Iterator[Condition]:
    """The conditions that the profile asks for. Those under load come last."""
    loads = sorted({0, settings.load_streams})
    paddings = sorted({0, settings.long_prompt_tokens or 0})
    for load_streams, padding_tokens, streamed in itertools.product(loads, paddings, (False, True)):
        yield Condition(streamed, padding_tokens, load_streams)
