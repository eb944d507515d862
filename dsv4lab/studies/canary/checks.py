"""The ways in which the canary is asked, and when the answers to one of them are right."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from dsv4lab.files import Json
from dsv4lab.studies.series import coverage

ALONE, CACHED, TOGETHER, LOW = "alone", "cached", "together", "low top-k"
# Of the mean top-5 error. docs/canary.md has the figures behind them.
TOLERANCE = 0.15
FIRST_TOKEN_TOLERANCE = 0.45  # a ninth of the tokens, so their mean varies three times as much
NEEDLE_TOLERANCE = 0.5  # or one wrong row of a batch would be lost in the mean


def keys_found(records: list[Json]) -> int:
    return sum(record["outcome"] == "pass" for record in records)


def top5_error(records: list[Json], steps: slice = slice(None)) -> float | None:
    errors = [error for record in records for error in record["step_errors"][steps]]
    return fmean(errors) if errors else None


@dataclass(frozen=True)
class Check:
    """Needles that were asked in one way. `selects` says that the indexer had to drop entries."""

    name: str
    selects: bool
    records: list[Json]

    @property
    def found(self) -> int:
        return keys_found(self.records)

    def error(self, steps: slice = slice(None)) -> float | None:
        return top5_error(self.records, steps)

    @property
    def prefill_error(self) -> float | None:
        """An answer's first token comes from the prefill, and the others from decoding."""
        return self.error(slice(1))

    @property
    def decode_error(self) -> float | None:
        return self.error(slice(1, None))

    @property
    def worst_error(self) -> float:
        return max(top5_error([record]) or 0 for record in self.records)

    @property
    def passed(self) -> bool:
        return (
            self.found == len(self.records)
            and (self.error() or 0) <= TOLERANCE
            and (self.prefill_error or 0) <= FIRST_TOKEN_TOLERANCE
            and self.worst_error <= NEEDLE_TOLERANCE
        )

    @property
    def starts_well(self) -> bool:
        """Whether the first token is right, and what is wrong comes after it."""
        first, later = self.prefill_error or 0, self.decode_error or 0
        return later > first and first <= min(max(TOLERANCE, later / 3), FIRST_TOKEN_TOLERANCE)


def grouped(records: list[Json]) -> list[Check]:
    groups = defaultdict(list)
    for record in records:
        selects = coverage(record["index_topk"], record["target_tokens"]) < 1
        groups[record["check"], selects].append(record)
    order = sorted(groups, key=lambda key: ((ALONE, CACHED, TOGETHER, LOW).index(key[0]), key[1]))
    return [Check(*key, groups[key]) for key in order]
