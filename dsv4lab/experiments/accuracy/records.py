"""What the accuracy stage stores. docs/runs.md says what the keys mean."""

from typing import Any, Literal

from dsv4lab.base.files import Json
from dsv4lab.runs.records import Record, Request

Asking = Literal["alone", "busy"]  # "busy" is among other streams


class FingerprintRecord(Request, total=False):
    """One asking of one text."""

    text: str  # its hash
    length: str  # such as "short" or "4K"
    asking: Asking
    steps: list[Any]  # each a token, and the logprobs of the likeliest


class Evaluation(Request, total=False):
    """One run of lm-eval. Its cases have the same `batch`."""

    batch: str
    results: dict[str, Json]  # lm-eval's own figures, by task
    shots: dict[str, int]
    command: str


class EvalCase(Record, total=False):
    batch: str
    task: str
    case: int
    prompt: str  # a hash of the prompt and its target
    answer: str
    target: str
    flaw: str | None
    scores: Json  # by lm-eval's name for each, which is "metric,filter"
    metric: str | None  # the score that judges it
    outcome: Literal["pass", "wrong", "done"]  # "done" if that score is neither 0 nor 1
