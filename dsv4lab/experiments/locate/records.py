"""What is stored of one round of requests."""

from typing import Final, Literal, TypedDict

from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments.locate.observations import Observation, about
from dsv4lab.runs.records import Request

FOLDER = "locate"  # of a run
# How a round is asked. Each takes away one thing that observing changes.
Way = Literal["observed", "eager", "as launched"]
OBSERVED: Final = "observed"
EAGER: Final = "eager"  # on the observer's server, which has no graphs, with the observer idle
AS_LAUNCHED: Final = "as launched"


class Answer(TypedDict):
    text: str
    expected: str | None
    is_right: bool | None  # None where nothing says what is right


class LocateRecord(Request, total=False):
    """The keys of a reply are those of the first that failed, or else was wrong."""

    round: str
    way: Way
    bodies: str  # the name of the JSON file in FOLDER that has its requests
    cache: str  # rounds with the same word share the prefix cache
    needs: str | None  # the condition that it is there to try
    of_the_canary: bool
    answers: list[Answer]
    replies: str  # a digest of their whole texts
    computed_tokens: int  # how many tokens the engine had to work on, by the replies' usage
    observation: Observation
    placing: str  # the end of a cache salt that asks for far blocks
    is_far: bool  # whether the log confirms that its blocks lay as far as was asked


def unseen(record: LocateRecord) -> Sentence | None:
    """Why an observation does not cover its round."""
    observation = record["observation"]
    if "problem" in observation:
        return say("The observer stopped at {problem}", problem=observation["problem"])
    if observation["tokens"] < max(record["computed_tokens"], 1):
        return say(
            "The observer saw {seen:,} of {tokens:,} tokens.",
            seen=observation["tokens"],
            tokens=record["computed_tokens"],
        )
    sampled = sum(r["tokens"] for r in observation["readings"] if r["operator"] == "logits")
    if sampled < (record["completion_tokens"] or 1):
        return say("The logits of some tokens were not seen.")
    if observation["gaps"]:
        operator, layer = observation["gaps"][0]
        return say(
            "In layer {layer}, {operator} could not be compared.",
            layer=layer,
            operator=about(operator),
        )
    return None
