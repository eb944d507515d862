"""The file of a published study. docs/report.md explains it, and studies/ has two."""

import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from dsv4lab.errors import suggest
from dsv4lab.profile.fields import Count, Depth, Loose, Positive, Tokens
from dsv4lab.report.forms import Form, Names
from dsv4lab.tools.diagnosis import KINDS

Amount = Annotated[float, Field(gt=0)]
Outcome = Literal["pass", "wrong"]
Topic = Literal["problems", "patches", "correctness", "bottlenecks", "reproduce"]
# index_topk, tokens, depth, outcome, seconds, answer
NeedleRow = tuple[Positive, Tokens, Depth | None, Outcome, Amount | None, str | None]
# index_topk, length, prompt tokens, TTFT in seconds
TimingRow = tuple[Positive, Tokens, Positive, Amount]
# streams, total tok/s, tok/s a stream, TTFT in ms
LoadRow = tuple[Positive, Amount, Amount, Amount]


def _known_kind(kind: str) -> str:
    if kind not in KINDS:
        raise ValueError(f"no kind of failure is '{kind}'.{suggest(kind, KINDS)}")
    return kind


def _day(given: object) -> datetime.date:
    try:
        return datetime.date.fromisoformat(str(given))
    except ValueError:
        raise ValueError("write it as year-month-day, such as 2026-09-01") from None


class Gate(Form):
    check: str
    seconds: Amount | None = None
    outcome: Outcome


class Arm(Form):
    key: str = ""
    profiled: Positive | None = None
    needles: Annotated[list[NeedleRow], Field(min_length=1)]
    timings: list[TimingRow] | None = None


class Case(Form):
    name: str
    kind: Annotated[str, AfterValidator(_known_kind)]
    settings: dict[str, Loose] | None = None
    figures: dict[str, Loose] | None = None


class Bfcl(Form):
    low: Count
    high: Count
    total: Positive


class Study(Form):
    credit: str
    title: str
    date: Annotated[datetime.date, BeforeValidator(_day)]
    hardware: str
    model: str
    engine: str
    workload: str
    finding: str | None = None
    notes: dict[Topic, Names] | None = None
    environment: dict[str, str] | None = None
    flags: dict[str, str] | None = None
    startup: list[dict[str, Loose]] | None = None
    gates: list[Gate] | None = None
    own_topk: Positive | None = None
    arms: dict[str, Arm] | None = None
    load: list[LoadRow] | None = None
    other_results: dict[str, str] | None = None
    bfcl: Bfcl | None = None
    negative_cases: list[Case] | None = None
    tables: dict[str, list[dict[str, Loose]]] | None = None
