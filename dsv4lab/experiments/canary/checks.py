"""Groups the canary's records into checks, and says which of those hold."""

from statistics import fmean

from dsv4lab.experiments import stats
from dsv4lab.experiments.canary.asking import ALONE, CACHED, DRAFTED, FAR, LOW, NEAR, TOGETHER
from dsv4lab.experiments.canary.records import CanaryRecord
from dsv4lab.model import coverage

SIMPLEST_FIRST = (ALONE, CACHED, TOGETHER, LOW, NEAR, FAR, DRAFTED)
# Of the mean top-5 error. docs/canary.md has the figures behind them.
TOLERANCE = 0.15
FIRST_TOKEN_TOLERANCE = 0.45  # a ninth of the tokens, so their mean varies three times as much
NEEDLE_TOLERANCE = 0.5  # or one wrong row of a batch would be lost in the mean


def of_needles(records: list[CanaryRecord]) -> list[CanaryRecord]:
    return [record for record in records if "probe" not in record]


def judged(records: list[CanaryRecord]) -> list[CanaryRecord]:
    """The requests whose answer could be set beside the reference."""
    return [record for record in records if not record["error"] and record["step_errors"]]


def top5_error(records: list[CanaryRecord], steps: slice = slice(None)) -> float | None:
    errors = [error for record in of_needles(records) for error in record["step_errors"][steps]]
    return fmean(errors) if errors else None


class NeedleCheck:
    """Needles that were asked in one way. `selects` says that the indexer had to drop entries."""

    def __init__(self, name: str, selects: bool, records: list[CanaryRecord]) -> None:
        self.name, self.selects, self.records = name, selects, records
        self.lengths = sorted({record["target_tokens"] for record in records})
        self.found = stats.Cell(records).passed
        self.mean_error = top5_error(records) or 0.0
        self.worst_error = max(top5_error([record]) or 0 for record in records)
        # An answer's first token comes from the prefill, and the others from decoding.
        self.prefill_error = top5_error(records, slice(1))
        self.decode_error = top5_error(records, slice(1, None))
        self.passed = (
            self.found == len(records)
            and self.mean_error <= TOLERANCE
            and (self.prefill_error or 0) <= FIRST_TOKEN_TOLERANCE
            and self.worst_error <= NEEDLE_TOLERANCE
        )
        # It starts well if the first token is right, and what is wrong comes after it.
        first, later = self.prefill_error or 0, self.decode_error or 0
        limit = min(max(TOLERANCE, later / 3), FIRST_TOKEN_TOLERANCE)
        self.starts_well = later > first and first <= limit


class ProbeCheck:
    """One probe that was asked in one way."""

    def __init__(self, record: CanaryRecord) -> None:
        self.name, self.token, self.records = record["check"], record["probe"], [record]
        self.passed = record["outcome"] == "pass"
        self.prefill_reading = _farthest(record["readings"][:1])
        self.decode_reading = _farthest(record["readings"][1:])


Group = NeedleCheck | ProbeCheck


def _farthest(readings: list[float]) -> float | None:
    return max(readings, key=lambda reading: abs(reading - 1), default=None)


def grouped(records: list[CanaryRecord]) -> list[Group]:
    """The checks, the simplest first. Needles come before probes, since they depend on more."""
    groups: dict[tuple[str, int, bool], list[CanaryRecord]] = {}
    for record in of_needles(records):
        selects = coverage(record["index_topk"], record["target_tokens"]) < 1
        groups.setdefault((record["check"], record.get("distance", 0), selects), []).append(record)
    found: list[Group] = [
        NeedleCheck(name, selects, own) for (name, _, selects), own in sorted(groups.items())
    ]
    found += [ProbeCheck(record) for record in records if "probe" in record]
    return sorted(found, key=_place)


def _place(check: Group) -> tuple[int, int]:
    return SIMPLEST_FIRST.index(check.name), check.records[0].get("distance", 0)


def misplaced(records: list[CanaryRecord]) -> list[CanaryRecord]:
    """The requests whose blocks are not known to have lain as far as was asked."""
    placed = [record for record in records if "distance" in record]
    return [r for r in placed if "pool_offsets" not in r or r["pool_offsets"][0] < r["distance"]]


def lacks_drafts(records: list[CanaryRecord]) -> bool:
    """Whether speculation was to be tried, and no draft is known to have been accepted."""
    drafted = [record for record in records if record["check"] == DRAFTED]
    return bool(drafted) and not any(record.get("accepted_drafts") for record in drafted)
