"""What is stored of one round of requests."""

from typing import Final, Literal, TypedDict

from dsv4lab.base.files import Json
from dsv4lab.experiments.locate.observations import Observation
from dsv4lab.runs.records import Request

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
    request: Json  # that reply's
    answers: list[Answer]
    replies: str  # a digest of their whole texts
    computed_tokens: int  # how many tokens the engine had to work on, by the replies' usage
    observation: Observation
    is_far: bool  # whether the log confirms that its blocks lay as far as was asked
