"""The verdicts on a change. Runs and `compare --json` hold these codes, so they never change."""

from typing import Literal

from dsv4lab.verdicts import FAILED, PASSED

Change = (
    Literal["faster", "slower", "no difference", "too few runs"]
    | Literal["regression", "improvement", "no regression", "changed", "not comparable"]
)

SAME: Change = "no difference"
TOO_FEW: Change = "too few runs"

# Of one setting against another
FASTER: Change = "faster"
SLOWER: Change = "slower"

# Of a second run against a first
WORSE: Change = "regression"
BETTER: Change = "improvement"
NO_WORSE: Change = "no regression"  # it may be better, and that is not shown
CHANGED: Change = "changed"  # beyond the noise, for better or worse
UNLIKE: Change = "not comparable"

# What it means when a check's verdict turns from the first into the second
TURNS: dict[tuple[str, str], Change] = {(PASSED, FAILED): WORSE, (FAILED, PASSED): BETTER}
