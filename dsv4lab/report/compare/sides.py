"""One side of a comparison: the results of one run, or of several with the same settings."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from dsv4lab import experiments, profile
from dsv4lab.errors import BadInput
from dsv4lab.experiments import Experiment
from dsv4lab.experiments.stats import grouped
from dsv4lab.report.compare.differences import changes
from dsv4lab.report.compare.pass_rates import Outcomes, Rate
from dsv4lab.report.compare.timings import Timings
from dsv4lab.runs import Run
from dsv4lab.runs.records import UNANSWERED
from dsv4lab.server.external import STARTED_KEY
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, SKIPPED

WORST_FIRST = (FAILED, "interrupted", NOT_JUDGED, PASSED, SKIPPED)


def experiment_of(stage: str) -> Experiment:
    return experiments.every(stage)[stage]


def _origin(run: Run) -> tuple[str, object, str]:
    """What a run has in common with its copies."""
    info = run.read()
    return info["created"], info.get("seed"), run.profile.name


def _by_stage(run: Run) -> dict[str, list[Any]]:
    stages = grouped(run.records.last_attempts(), "stage")
    return {stage: records for (stage,), records in stages.items() if stage}


class Side:
    """The results of some runs that are alike. Each run counts as one more start of the server."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        self.origins = set(map(_origin, runs))
        self._refuse_unlike_runs()
        self.records = [_by_stage(run) for run in runs]
        self.outcomes: Outcomes = defaultdict(lambda: defaultdict(list))
        self.timings: Timings = defaultdict(list)
        self.answered: dict[str, list[bool]] = defaultdict(list)  # by stage
        self.kinds: dict[str, set[str]] = defaultdict(set)  # of request, by stage
        self.stages_with_rows: set[str] = set()  # those that have rates or timings
        for index, stages in enumerate(self.records):
            for stage, records in stages.items():
                self._add(index, experiment_of(stage), records)

    @cached_property
    def statuses(self) -> dict[str, str]:
        """The worst status of each stage that was not skipped."""
        statuses = defaultdict(list)
        for run in self.runs:
            for stage, state in run.read()["stages"].items():
                if state["status"] != SKIPPED:
                    statuses[stage].append(state["status"])
        return {stage: min(each, key=WORST_FIRST.index) for stage, each in statuses.items()}

    def has_asked(self, stage: str) -> bool:
        """Whether the side's first run sent any request in this stage."""
        return any("outcome" in record for record in self.records[0].get(stage, ()))

    def not_in(self, other: Self) -> list[str]:
        """The names of the results that the other side lacks, wholly or in part."""
        names = [name for name in self.timings if name not in other.timings]
        for rate, cells in self.outcomes.items():
            their_cells = other.outcomes.get(rate, {})
            if not cells.keys() & their_cells.keys():
                names.append(rate.name)
            elif len(their_cells) < len(cells):
                names.append(f"some cases of {rate.name}")
        for stage in self.records[0]:
            if stage in self.stages_with_rows or not self.has_asked(stage):
                continue
            if not any(stage in stages for stages in other.records):
                names.append(f"stage {stage}")
            elif absent := sorted(self.kinds[stage] - other.kinds[stage]):
                names.append(f"stage {stage} ({', '.join(absent)})")
        return names

    def _refuse_unlike_runs(self) -> None:
        if len(self.origins) < len(self.runs):
            raise BadInput("A run is named twice on one side. Each counts only once.")
        first, *others = self.runs
        for other in others:
            for change in changes(first, other):
                if change["area"] != "settings" or profile.can_change_a_result(change["what"]):
                    raise BadInput(
                        f"{first.name} and {other.name} are on one side, and differ in "
                        f"{change['what']}. The runs of a side must be alike."
                    )

    def _add(self, index: int, experiment: Experiment, records: list[Any]) -> None:
        """Take in one stage of the run with this index."""
        stage = experiment.name
        for verdict in experiment.verdicts(records):
            self.stages_with_rows.add(stage)
            for is_total, name in ((False, verdict.part), (True, verdict.total)):
                if name:
                    self.outcomes[Rate(is_total, name)][verdict.cell].append(verdict.passed)
        # Someone else's server may have served several runs without a restart.
        process = self.runs[index].read().get("surroundings", {}).get(STARTED_KEY)
        for timing in experiment.durations(records):
            self.stages_with_rows.add(stage)
            start = process or f"{index} {timing.start}"
            self.timings[timing.what].append(timing._replace(start=start))
        for record in records:
            if record["kind"] in experiment.asks:
                self.answered[stage].append(record["outcome"] not in UNANSWERED)
                self.kinds[stage].add(record["kind"])
