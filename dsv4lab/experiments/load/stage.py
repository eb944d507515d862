"""The settings of the load test, and its place in a run."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dsv4lab.base.typed import values
from dsv4lab.experiments import Experiment, deferred
from dsv4lab.profile.fields import (
    Count,
    Listed,
    Positive,
    Rate,
    Seconds,
    Share,
    Sorted,
    Streams,
    Tokens,
    distinct,
)
from dsv4lab.profile.schema import Workload
from dsv4lab.profile.sections import ExperimentSettings, Prompts

MAX_REQUESTS = 100_000  # of one level of load


def _targets(given: Any) -> Any:
    """Latency targets in milliseconds, from a mapping or from text such as ttft:500,tpot:50."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = values.parse(given, "goodput")
    if isinstance(given, list):
        given = " ".join(map(str, given))
    if isinstance(given, str):
        given = _pairs(given)
    if not isinstance(given, dict):
        return given
    targets = {}
    for written, time in given.items():
        name = str(written).lower().replace("-", "_").removesuffix("_ms")
        if name not in ("ttft", "tpot", "e2el"):
            raise ValueError(f"{name[:40]!r} is not ttft, tpot or e2el, as in ttft:500,tpot:50")
        targets[name] = time
    return {name: values.milliseconds(time) for name, time in targets.items() if time is not None}


def _pairs(text: str) -> dict[str, str]:
    """The names and values in text such as "ttft: 1,500, tpot=50"."""
    text = re.sub(r"\s*[:=：]\s*", ":", text)
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)  # a name follows any other comma
    words = (word.partition(":") for word in re.findall(r"[^\s,;，]+", text))
    return {name: value for name, _, value in words}


Targets = Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_targets)]


class LoadSettings(Workload, ExperimentSettings):
    section = "load"

    streams: Annotated[list[Streams], Listed, AfterValidator(distinct), Field(max_length=64)] = []
    rounds: Annotated[Positive, Field(le=1000)] = 2
    repeats: Annotated[Positive, Field(le=100)] = 1
    output_tokens_at: dict[Streams, Positive] = {}
    rates: Annotated[list[Rate], Listed, Sorted, Field(max_length=64)] = []
    arrivals: Literal["poisson", "constant"] = "poisson"
    duration_s: Seconds = 30
    goodput: Targets = {}
    good_share: Annotated[Share, Field(gt=0)] = 0.9
    search_rate: bool = False
    prefill_tokens: Prompts[Tokens | None] = None
    prefill_repeats: Annotated[Positive, Field(le=100)] = 3
    restart_for_prefill: bool = False
    evict_tokens: Count = 0
    isolation_tokens: Prompts[Tokens | None] = None

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if self.search_rate and not self.goodput:
            raise ValueError("a search for the rate needs goodput, such as ttft:500,tpot:50")
        if self.rates and self.rates[-1] * self.duration_s > MAX_REQUESTS:
            raise ValueError(f"a rate x duration_s is over the limit of {MAX_REQUESTS:,} requests")
        return self


Experiment(
    "08",
    "load",
    "Load",
    settings=(LoadSettings,),
    needs=(
        "load.streams",
        "load.rates",
        "load.search_rate",
        "load.prefill_tokens",
        "load.isolation_tokens",
    ),
    asks=("needle", "stream"),
    helper_kinds=("warm_load", "evict", "stream"),
    verdicts=deferred("dsv4lab.experiments.load.samples:verdicts"),
    durations=deferred("dsv4lab.experiments.load.samples:durations"),
).register()
