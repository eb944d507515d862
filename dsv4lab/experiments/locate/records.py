"""What is stored of one round of requests."""

from typing import Final, Literal, TypedDict

from dsv4lab.experiments.locate.observations import Observation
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
