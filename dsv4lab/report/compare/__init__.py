"""Two runs side by side: how far each result moved, and whether the second is as good.

    found = Comparison([first], [second])
    found.rows    # {"what": "8 streams, ...: TPOT s", "verdict": "regression", "size": ...}, ...
    found.checks  # one for each row, and one for each result that the second run lacks

A side may have several runs of the same settings. Each is then one more start of the server.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from dsv4lab import experiments, profile
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.experiments import Duration, Experiment, row_of
from dsv4lab.experiments.stats import BETTER, CHANGED, SAME, UNLIKE, WORSE, grouped
from dsv4lab.report.compare import pass_rates, timings
from dsv4lab.report.compare.differences import changes as changes
from dsv4lab.report.compare.differences import unrecorded as unrecorded
from dsv4lab.report.compare.timings import NO_WORSE
from dsv4lab.runs import Run
from dsv4lab.runs.records import UNANSWERED
from dsv4lab.server.external import STARTED_KEY
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, SKIPPED, Check

HELD, FAULTS = (SAME, NO_WORSE, BETTER), (WORSE, CHANGED)
WORST_FIRST = (FAILED, "interrupted", NOT_JUDGED, PASSED, SKIPPED)


def _origin(run: Run) -> tuple[str, object, str]:
    """What a run has in common with its copies."""
    info = run.read()
    return info["created"], info.get("seed"), run.profile.name


def _by_stage(run: Run) -> dict[str, list[Any]]:
    stages = grouped(run.records.last_attempts(), "stage")
    return {stage: records for (stage,), records in stages.items() if stage}


def _experiment(stage: str) -> Experiment:
    return experiments.every(stage)[stage]


class Side:
    """The results of one run, or of several with the same settings."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        self._refuse_unlike_runs()
        self.records = [_by_stage(run) for run in runs]
        self.outcomes: pass_rates.Outcomes = defaultdict(lambda: defaultdict(list))
        self.timings: dict[str, list[Duration]] = defaultdict(list)
        self.answered: dict[str, list[bool]] = defaultdict(list)  # by stage
        self.kinds: set[tuple[str, str]] = set()  # each stage, with each kind that it asked
        self.with_rows: set[str] = set()  # the stages that have rates or timings
        for index, stages in enumerate(self.records):
            for stage, records in stages.items():
                self._add(index, _experiment(stage), records)

    def _refuse_unlike_runs(self) -> None:
        first, *others = self.runs
        if len(set(map(_origin, self.runs))) < len(self.runs):
            raise BadInput("A run is named twice on one side. Each counts only once.")
        for other in others:
            for change in changes(first, other):
                if change["area"] != "settings" or profile.can_change_a_result(change["what"]):
                    raise BadInput(
                        f"{first.name} and {other.name} are on one side, and differ in "
                        f"{change['what']}. The runs of a side must be alike."
                    )

    def _add(self, index: int, experiment: Experiment, records: list[Any]) -> None:
        stage = experiment.name
        for verdict in experiment.verdicts(records):
            self.with_rows.add(stage)
            for is_total, name in ((False, verdict.part), (True, verdict.total)):
                if name:
                    self.outcomes[is_total, name][verdict.cell].append(verdict.passed)
        # Someone else's server may have served several runs without a restart.
        process = self.runs[index].read().get("surroundings", {}).get(STARTED_KEY)
        for timing in experiment.durations(records):
            self.with_rows.add(stage)
            start = process or f"{index} {timing.start}"
            self.timings[timing.what].append(timing._replace(start=start))
        for record in records:
            if record["kind"] in experiment.asks:
                self.answered[stage].append(record["outcome"] not in UNANSWERED)
                self.kinds.add((stage, record["kind"]))

    @cached_property
    def statuses(self) -> dict[str, str]:
        """The worst status of each stage that was not skipped."""
        found = defaultdict(list)
        for run in self.runs:
            for stage, state in run.read()["stages"].items():
                if state["status"] != SKIPPED:
                    found[stage].append(state["status"])
        return {stage: min(each, key=WORST_FIRST.index) for stage, each in found.items()}


def _stage_row(stage: str, before: str, after: str) -> Json:
    name, sides = f"stage {stage}", [before, after]
    if after == FAILED and before != FAILED:
        return row_of(name, sides, WORSE)
    if after == PASSED and before in (FAILED, PASSED):
        return row_of(name, sides, BETTER if before == FAILED else NO_WORSE)
    which = "first" if after == PASSED else "second"
    return row_of(name, sides, UNLIKE) | {"needs": f"a {which} run in which this stage passes"}


def _check(row: Json) -> Check:
    if row["verdict"] in (*HELD, *FAULTS):
        return Check.fact(row["what"], holds=row["verdict"] in HELD)
    return Check.not_made(row["what"], row.get("needs") or row["verdict"])


class Comparison:
    """The first side is the baseline."""

    def __init__(self, first: Sequence[Run], second: Sequence[Run]) -> None:
        self.first, self.second = Side(first), Side(second)
        self.shares_a_run = bool(set(map(_origin, first)) & set(map(_origin, second)))

    def _paired(self) -> dict[str, list[Json]]:
        """The rows that each stage makes itself, for every run of the second side."""
        found: dict[str, list[Json]] = defaultdict(list)
        for stage, records in self.first.records[0].items():
            for others in self.second.records:
                found[stage] += _experiment(stage).paired(records, others.get(stage, []))
        return found

    def _unanswered(self) -> Iterator[Json]:
        for stage, then in self.first.answered.items():
            now = self.second.answered.get(stage)
            if not now or all(then + now):
                continue
            name = f"{stage}, requests with no answer"
            chance = pass_rates.CHANCE / len(self.first.answered)
            row = pass_rates.row(name, then, now, chance, bad=True)
            if all(then) != all(now) or any(then) != any(now):  # that needs no test
                row.pop("needs", None)
                row["verdict"] = WORSE if row["change"] > 0 else BETTER
            yield row

    def _stages(self, with_rows: set[str]) -> Iterator[Json]:
        """A row for each stage that did not pass in both, or whose status is its only result."""
        for stage, after in self.second.statuses.items():
            before = self.first.statuses.get(stage)
            if before is None:
                if after != PASSED:
                    yield _stage_row(stage, "not run", after)
            elif (before, after) != (PASSED, PASSED) or (
                stage not in with_rows and self._asked_in_both(stage)
            ):
                yield _stage_row(stage, before, after)

    def _asked_in_both(self, stage: str) -> bool:
        sides = (self.first.records[0], self.second.records[0])
        return all(any("outcome" in r for r in side.get(stage, ())) for side in sides)

    @cached_property
    def rows(self) -> list[Json]:
        """A row for each result that both sides have. Throughput comes first."""
        first, second, paired = self.first, self.second, self._paired()
        with_rows = first.with_rows | {stage for stage, rows in paired.items() if rows}
        timed = timings.rows(first.timings, second.timings)
        speeds = [row for row in timed if first.timings[row["what"]][0].per_second]
        rows = [*speeds, *self._stages(with_rows), *self._unanswered()]
        rows += pass_rates.rows(first.outcomes, second.outcomes)
        rows += [row for own in paired.values() for row in own]
        rows += [row for row in timed if row not in speeds]
        if self.shares_a_run:
            return [row | {"verdict": UNLIKE, "needs": None} for row in rows]
        return rows

    @cached_property
    def lacking(self) -> list[str]:
        """The results of the first side that the second lacks, wholly or in part."""
        return _only_in(self.first, self.second)

    @cached_property
    def added(self) -> list[str]:
        """The results that only the second side has."""
        return [name for name in _only_in(self.second, self.first) if name not in self.lacking]

    @cached_property
    def checks(self) -> list[Check]:
        why = "The second run did not measure it in the same way."
        return [*map(_check, self.rows), *(Check.not_made(name, why) for name in self.lacking)]


def _only_in(side: Side, other: Side) -> list[str]:
    names = [name for name in side.timings if name not in other.timings]
    for key, cells in side.outcomes.items():
        theirs = other.outcomes.get(key, {})
        if not cells.keys() & theirs.keys():
            names.append(key[1])
        elif len(theirs) < len(cells):
            names.append(f"some cases of {key[1]}")
    for stage, records in side.records[0].items():
        if stage in side.with_rows or not any("outcome" in record for record in records):
            continue
        absent = sorted(kind for at, kind in side.kinds - other.kinds if at == stage)
        if not any(stage in stages for stages in other.records):
            names.append(f"stage {stage}")
        elif absent:
            names.append(f"stage {stage} ({', '.join(absent)})")
    return names


def results(first: Run, second: Run) -> list[Json]:
    """A row for each result that both runs have."""
    return Comparison([first], [second]).rows
