"""What is stored of a negative case. docs/runs.md says what the keys mean."""

from typing import Final

from dsv4lab.runs.records import Failure

# A case's `result`. These words are stored, and the table shows them.
AS_EXPECTED: Final = "failed as expected"
OTHERWISE: Final = "failed otherwise"
NOT_FAILED: Final = "did not fail"
NOT_PROVOKED: Final = "was not provoked"  # its condition did not hold, so it shows nothing


class Case(Failure, total=False):
    """A provoked failure. A `Failure` has its `name` and `result`, as an unplanned one does."""

    about: str
    expected: str  # a kind of failure
    predicted: str  # the kinds that the preflight foresaw
    declared: list[str]  # the names of all the profile's cases. This one is not stored
