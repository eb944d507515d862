"""What is stored of one round of requests, and what such a record shows or lacks."""

from typing import Final, Literal, TypedDict

from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.experiments.locate.observations import Observation, about, off
from dsv4lab.runs.records import Request

FOLDER = "locate"  # of a run
# How a round is asked. Each takes away one thing that observing changes.
Way = Literal["observed", "eager", "as launched"]
OBSERVED: Final = "observed"
EAGER: Final = "eager"  # on the observer's server, which has no graphs, with the observer idle
AS_LAUNCHED: Final = "as launched"
SELECTING = ("indexer_scores", "indexer")  # these are read only where entries are dropped


class Answer(TypedDict):
    text: str
    expected: str | None
    is_right: bool | None  # None where nothing says what is right


class LocateRecord(Request, total=False):
    """The keys of a reply are those of the first that failed, or else was wrong."""

    round: str
    way: Way
    bodies: str  # the name of the JSON file in FOLDER that has its requests
    after: str  # a digest of the requests that filled its prefix cache
    judged_by: str  # a digest of what its answers are to hold
    cache: str  # rounds with the same word share the prefix cache
    asking: str  # the same in rounds that were sent to one server in one go
    needs: str | None  # the condition that it is there to try
    of_the_canary: bool
    answers: list[Answer]
    replies: str  # a digest of their whole texts
    computed_tokens: int  # how many tokens the engine had to work on, by the replies' usage
    observation: Observation
    placing: str  # the end of a cache salt that asks for far blocks
    is_far: bool  # whether the log confirms that its blocks lay as far as was asked


def shows_a_fault(record: LocateRecord) -> bool:
    is_off = "observation" in record and bool(off(record["observation"]))
    return is_off or record["outcome"] == "wrong" or server_fault(record)


def lacking(record: LocateRecord) -> Sentence | None:
    """Why a record with no fault is too little for a pass."""
    if record["error"]:
        return say("It got no answer: {error}", error=clip(record["error"], 300))
    if record.get("is_far") is False:
        return say("The server's log does not confirm that its blocks lay that far.")
    if "observation" in record:
        if why := unseen(record):
            return why
        if not _had_what_it_needs(record):
            return say("The condition that it is there to try did not arise.")
    unjudged = [answer for answer in record["answers"] if answer["is_right"] is None]
    if unjudged and record["of_the_canary"]:
        return say("An answer came without logprobs.")
    if any(answer["expected"] for answer in unjudged):
        return say("An answer ran out of tokens while it could still be right. Raise max_tokens.")
    return None


def dropped_entries(record: LocateRecord) -> bool:
    return any(each["operator"] in SELECTING for each in record["observation"]["readings"])


def _had_what_it_needs(record: LocateRecord) -> bool:
    held = {
        None: True,
        "selection": dropped_entries(record),
        "cache hit": bool(record["cached_tokens"]),
        "batch": record["observation"]["most_requests"] > 1,
        "drafts": record["observation"]["drafts"] > 0,
    }
    return held[record["needs"]]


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
