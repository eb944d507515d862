"""What is stored of a needle. docs/runs.md says what the keys mean."""

from typing import Literal

from dsv4lab.runs.records import SizedRequest


class NeedleRecord(SizedRequest, total=False):
    depth: float
    cache: Literal["cold", "cached", "evicted"]
    key: str
    near_miss: str | None
    prompt_file: str  # in the run's prompts/, for a miss
    task: str
    language: str
    wording: str  # a hash, where it is not the shipped one
    sentence: str
    question: str
