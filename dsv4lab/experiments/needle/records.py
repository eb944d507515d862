"""What is stored of a trial. docs/runs.md says what the keys mean."""

from typing import Literal

from dsv4lab.runs.records import SizedRequest


class NeedleRecord(SizedRequest, total=False):
    """One trial. Like every request, it also has an `outcome`, an `answer` and its `seconds`."""

    depth: float
    cache: Literal["cold", "cached", "evicted"]  # the first asking of a prompt is "cold"
    key: str  # the passkey, or several with spaces between them
    near_miss: str | None  # what a wrong answer gave in place of the passkey
    prompt_file: str  # in the run's prompts/, for a wrong answer or a lost request
    task: str
    language: str
    # Only for a wording of the user's
    wording: str  # its hash
    sentence: str
    question: str
