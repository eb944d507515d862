"""The settings of the tuning, and its place in a run."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dsv4lab.base.files import Json
from dsv4lab.base.typed import values
from dsv4lab.errors import suggest
from dsv4lab.experiments import Experiment, not_ours
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.profile import Profile
from dsv4lab.profile.fields import Lengths, Positive, Rate, Streams, Text, distinct
from dsv4lab.profile.sections import ExperimentSettings, Prompts

MAX_POINTS = 256
STATISTICS = ("mean", "median", "p10", "p90", "p99")


def _figures_of(*measures: str) -> tuple[str, ...]:
    return tuple(f"{statistic}_{measure}" for statistic in STATISTICS for measure in measures)


TTFT_FIGURES = _figures_of("ttft_ms")
LATENCY_FIGURES = TTFT_FIGURES + _figures_of("tpot_ms", "itl_ms", "e2el_ms")  # lower is better
GOODPUT_FIGURES = ("request_goodput", "good_share")
THROUGHPUT_FIGURES = ("output_throughput", "request_throughput", "total_token_throughput")
LOAD_FIGURES = THROUGHPUT_FIGURES + GOODPUT_FIGURES + LATENCY_FIGURES + _figures_of("decode_tok_s")


def _swept(given: Any, prefix: str = "") -> Any:
    """Each key with its list of values. `--set` makes a mapping of a key with dots."""
    if isinstance(given, str):  # from papermill: a mapping in braces, or a=1,2 b=3,4
        pairs = dict(re.findall(r"([\w.-]+)=(\S+)", given))
        given = pairs if pairs and "{" not in given else values.parse(given, "tuning.keys")
    if not isinstance(given, dict):
        return given
    by_key: Json = {}
    for name, item in given.items():
        if isinstance(item, dict):
            by_key |= _swept(item, f"{prefix}{name}.")
        elif item is not None:
            by_key[prefix + name] = distinct(values.infer(values.many(item)))
    return by_key


def _load_figure(name: str) -> str:
    name = name.strip().lower().replace("-", "_")
    if name not in LOAD_FIGURES:
        hint = suggest(name, LOAD_FIGURES) or " Try output_throughput or p99_ttft_ms."
        raise ValueError(f"a level of load has no figure {name[:60]!r}.{hint}".rstrip("."))
    return name


Swept = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_swept)]
LoadFigure = Annotated[Text, AfterValidator(_load_figure)]


class TuningSettings(ExperimentSettings):
    section = "tuning"

    keys: Swept = {}
    rank_by: LoadFigure = "output_throughput"
    streams: Streams = 8
    rate: Rate | None = None
    rounds: Annotated[Positive, Field(le=10)] = 4
    lengths: Annotated[Prompts[Lengths], Field(max_length=16)] = []

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        num_points = math.prod(map(len, self.keys.values()))
        if num_points > MAX_POINTS:
            raise ValueError(f"{num_points:,} points is over the limit of {MAX_POINTS}")
        return self

    @classmethod
    def check(cls, profile: Profile) -> None:
        rank_by = cls.of(profile).rank_by
        if rank_by in GOODPUT_FIGURES and not LoadSettings.of(profile).goodput:
            raise ValueError(f"tuning.rank_by {rank_by} needs targets in load.goodput")


Experiment(
    "09c",
    "tuning",
    "Tuning",
    not_ours,
    settings=(TuningSettings,),
    needs=("tuning.keys",),
    builds_on=("audit",),
    outlives_its_server=True,
    helper_kinds=("visit",),
).register()
