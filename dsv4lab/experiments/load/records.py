"""What is stored of a level of load and of its requests. docs/runs.md says what the keys mean."""

from collections.abc import Iterable
from typing import Any, cast

from typing_extensions import TypedDict

from dsv4lab.client import form
from dsv4lab.client.latency import Goodput, Summary, TimedRequest
from dsv4lab.client.metrics import ServerFigures
from dsv4lab.client.traffic import FlawedReply
from dsv4lab.runs.records import Request

# The settings that shape each request. They are hashed into a level's id.
SHAPE = {"prompt_words", "output_tokens", "temperature", "top_p", "ignore_eos", "style"}


class Stream(TimedRequest, total=False):
    """One request of a level."""

    batch: str  # the same as its level's


class LevelQuestion(TypedDict, total=False):
    """What a level was asked to be. It has either streams, or a rate and its arrivals."""

    max_concurrency: int  # the number of streams
    request_rate: float
    arrivals: str
    num_prompts: int
    repeat: int
    prompt_words: int
    output_tokens: int
    temperature: float
    top_p: float
    ignore_eos: bool
    style: str
    warms: str  # of a warm-up: the start of the server that it warms


class FormCounts(TypedDict, total=False):
    """How many of a level's replies had a flaw."""

    no_prose: bool  # the model writes none, so no reply was inspected
    bad: int
    doubtful: int  # ignore_eos may have caused their flaw
    sure: int  # the same as `bad`, except in old levels, whose `bad` has some doubtful ones too
    slips: int  # of the sure ones: a healthy model that samples has such a flaw now and then
    bad_share: float | None
    doubtful_share: float | None
    strength: form.Model
    flaws: list[FlawedReply]  # the first few


class Punctuality(TypedDict, total=False):
    """Of a level at a rate."""

    p99_late_ms: float  # how late the client sent
    ttft_trend_ms: list[float] | None  # the median TTFT of the first and of the last third


class Level(
    Request, LevelQuestion, Summary, Goodput, ServerFigures, FormCounts, Punctuality, total=False
):
    """One level of load. Its `outcome` is that of the request that ended last."""

    batch: str
    client_cpu_share: float
    client_lag_ms: float
    adapted: bool  # the client learnt the server's dialect meanwhile, so it sent requests twice


def figure_of(level: Level, name: str) -> float | None:
    """The figure with this name, such as "p90_ttft_ms". None if the level has none."""
    return cast(float | None, level.get(name))


def measured_levels(records: Iterable[Any]) -> list[Level]:
    """The levels among a stage's records. Those of a published study are left out."""
    return [each for each in records if each["kind"] in ("load", "rate") and "batch" in each]
