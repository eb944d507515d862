"""Groups the canary's records by the way in which they were asked, and judges each group."""

from statistics import fmean

from dsv4lab.experiments import stats
from dsv4lab.experiments.canary.records import DRAFTED, SIMPLEST_FIRST, CanaryRecord, WayName
from dsv4lab.model import coverage

# Of the mean top-5 error. docs/canary.md has the figures behind them.
TOLERANCE = 0.15
FIRST_TOKEN_TOLERANCE = 0.45  # a ninth of the tokens, so their mean varies three times as much
NEEDLE_TOLERANCE = 0.5  # or one wrong row of a batch would be lost in the mean
# An answer's first token comes from the prefill, and the others from decoding.
PREFILL = slice(1)
DECODE = slice(1, None)


def of_needles(records: list[CanaryRecord]) -> list[CanaryRecord]:
    return [record for record in records if "probe" not in record]


def of_probes(records: list[CanaryRecord]) -> list[CanaryRecord]:
    return [record for record in records if "probe" in record]


def judged(records: list[CanaryRecord]) -> list[CanaryRecord]:
    """The requests whose answer could be set beside the reference."""
    return [record for record in records if not record["error"] and record["step_errors"]]


def top5_error(records: list[CanaryRecord], steps: slice = slice(None)) -> float | None:
    errors = [error for record in of_needles(records) for error in record["step_errors"][steps]]
    return fmean(errors) if errors else None


class NeedleGroup:
    """Needles that were asked in one way. `selects` says that the indexer had to drop entries."""

    def __init__(self, way: WayName, selects: bool, records: list[CanaryRecord]) -> None:
        self.way = way
        self.selects = selects
        self.records = records
        self.lengths = sorted({record["target_tokens"] for record in records})
        self.num_found = stats.Cell(records).passed
        self.mean_error = top5_error(records) or 0.0
        self.worst_error = max(top5_error([record]) or 0 for record in records)
        self.prefill_error = top5_error(records, PREFILL)
        self.decode_error = top5_error(records, DECODE)

    @property
    def passed(self) -> bool:
        return (
            self.num_found == len(self.records)
            and self.mean_error <= TOLERANCE
            and (self.prefill_error or 0) <= FIRST_TOKEN_TOLERANCE
            and self.worst_error <= NEEDLE_TOLERANCE
        )

    @property
    def is_wrong_only_in_decode(self) -> bool:
        """Whether the first token is right, and what is wrong comes after it."""
        prefill = self.prefill_error or 0
        decode = self.decode_error or 0
        limit = min(max(TOLERANCE, decode / 3), FIRST_TOKEN_TOLERANCE)
        return decode > prefill and prefill <= limit


class ProbeGroup:
    """One probe that was asked in one way."""

    def __init__(self, record: CanaryRecord) -> None:
        self.way = record["check"]
        self.token = record["probe"]
        self.records = [record]
        self.passed = record["outcome"] == "pass"
        self.prefill_reading = _farthest_from_right(record["readings"][PREFILL])
        self.decode_reading = _farthest_from_right(record["readings"][DECODE])


Group = NeedleGroup | ProbeGroup


def _farthest_from_right(readings: list[float]) -> float | None:
    return max(readings, key=lambda reading: abs(reading - 1), default=None)


def grouped(records: list[CanaryRecord]) -> list[Group]:
    """The groups, the simplest first. Needles come before probes, since they depend on more."""
    alike: dict[tuple[WayName, int, bool], list[CanaryRecord]] = {}
    for record in of_needles(records):
        selects = coverage(record["index_topk"], record["target_tokens"]) < 1
        alike.setdefault((record["check"], record.get("distance", 0), selects), []).append(record)
    groups: list[Group] = []
    for (way, _, selects), members in sorted(alike.items()):
        groups.append(NeedleGroup(way, selects, members))
    groups += map(ProbeGroup, of_probes(records))
    return sorted(groups, key=_simplicity)


def _simplicity(group: Group) -> tuple[int, int]:
    return SIMPLEST_FIRST.index(group.way), group.records[0].get("distance", 0)


def all_pass(records: list[CanaryRecord]) -> bool:
    return all(group.passed for group in grouped(records))


def misplaced(records: list[CanaryRecord]) -> list[CanaryRecord]:
    """The requests whose blocks are not known to have lain as far as was asked."""
    placed = [record for record in records if "distance" in record]
    return [r for r in placed if "pool_offsets" not in r or r["pool_offsets"][0] < r["distance"]]


def lacks_drafts(records: list[CanaryRecord]) -> bool:
    """Whether speculation was to be tried, and no draft is known to have been accepted."""
    drafted = [record for record in records if record["check"] == DRAFTED]
    return bool(drafted) and not any(record.get("accepted_drafts") for record in drafted)
