"""Measures a sweep, one arm after another: its values, then its baseline and winners again."""

import contextlib
from collections import Counter
from dataclasses import replace
from typing import Any

from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.points import on_ray
from dsv4lab.experiments.points.tour import Outcome, Runner, Tour, Visit, in_turn
from dsv4lab.experiments.sweep import analysis
from dsv4lab.experiments.sweep.design import Arm, arms, cell_size, whole_cell
from dsv4lab.experiments.sweep.frontier import FrontierSearch
from dsv4lab.experiments.sweep.questions import Questions
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.experiments.sweep.stage import RaySettings
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.runs.records import UNJUDGED, Timing
from dsv4lab.server import engines
from dsv4lab.tools.diagnosis import Diagnosis


def measure(lab: Lab) -> list[Series]:
    """Run the profile's sweep. Each arm's results include the needles of its earlier sweeps."""
    design = arms(lab)
    results = run_arms(lab, design)
    return [_with_earlier(arm, series) for arm, series in zip(design, results, strict=True)]


def run_arms(lab: Lab, design: list[Arm]) -> list[Series]:
    """Run these arms. The results hold only what this sweep asked for."""
    with (
        _runner(lab) as runner,
        Tour("sweeping, in prompt tokens", size_of=_prompt_tokens, runner=runner) as tour,
    ):
        return [_ArmRun(arm, design[index + 1 :], tour).run() for index, arm in enumerate(design)]


def _prompt_tokens(record: Any) -> int:
    return int(record.get("target_tokens", 0))


def _runner(lab: Lab) -> contextlib.AbstractContextManager[Runner]:
    """Ray if the profile has its address, and else this machine."""
    if address := RaySettings.of(lab.profile).address:
        return on_ray.runner(lab, address, _needs)
    return contextlib.nullcontext(in_turn)


def _needs(profile: Profile) -> on_ray.Needs:
    settings = RaySettings.of(profile)
    gpus = settings.gpus_per_point
    if gpus is None:
        is_on_a_cpu = profile.engine.install or profile.engine.flags.get("device") == "cpu"
        gpus = 0 if is_on_a_cpu else engines.gpus_wanted(profile.engine)
    return on_ray.Needs(gpus, settings.cpus_per_point)


class _ArmRun:
    """The measuring of one arm. The later arms count only towards the time left."""

    def __init__(self, arm: Arm, later: list[Arm], tour: Tour) -> None:
        self.arm = arm
        self.later = later
        self.tour = tour
        self.settings = arm.settings
        self.series = Series(
            arm.name,
            arm.key,
            values=list(arm.points),
            lengths=arm.settings.lengths,
            default=arm.default,
            planned=cell_size(arm.settings),
            engine=arm.engine,
        )

    def run(self) -> Series:
        if self.arm.engine:
            with self.arm.baseline_lab.run.editing() as info:
                info.setdefault("arms", {})[self.arm.name] = self.arm.engine
        if self.settings.search == "frontier":
            self._search()
        else:
            self._whole_grid()
        timings = stats.usable(self.series.timings)
        if self.arm.times_again and timings:
            self._expect(num_values=0)
            again = Questions(timing_lengths=self.settings.timing_lengths, phase=stats.AGAIN)
            self._visit([timings[0]["value"]], again)
            self._confirm()
        return self.series

    def _whole_grid(self) -> None:
        """Ask everything at every value. The baseline is first, since its server may be up."""
        values = sorted(self.arm.points, key=lambda value: value != self.arm.baseline)
        cells = [whole_cell(self.settings, length) for length in self.settings.lengths]
        self._expect(len(values))
        self._visit(values, Questions(cells, self.settings.timing_lengths))

    def _search(self) -> None:
        """Search for the frontier, one value at a time. Each step depends on the one before."""
        search = FrontierSearch(self.settings)
        for index, value in enumerate(self.arm.points):
            cells = search.cells(is_default=value == self.arm.default)
            if cells or self.settings.timing_lengths:
                self._expect(len(self.arm.points) - index, search.open_lengths)
                questions = Questions(cells, self.settings.timing_lengths, stop_at_miss=True)
                search.learn(self._visit([value], questions))

    def _confirm(self) -> None:
        """Time the winners and their rivals again. The order of turns cancels a steady drift."""
        duels = set(analysis.duels(self.series))
        for turn in range(self.settings.confirm_restarts):
            values = {duel.winner for duel in duels} | {duel.rival for duel in duels}
            lengths = sorted({duel.length for duel in duels})
            questions = Questions(timing_lengths=lengths, phase=f"confirm {turn + 1}")
            for value in sorted(values, reverse=turn % 2 == 1):
                self._visit([value], questions)
            duels = {duel for duel in duels if not stats.lost_a_turn(*self.series.turns(*duel))}

    def _visit(self, values: list[str], questions: Questions) -> list[NeedleRecord]:
        """Ask at these values, and add the results to the series. Returns the new trials."""
        is_fresh = questions.phase != stats.SWEEP
        visits = [
            Visit(self.arm.points[value], questions.ask, self.arm.labels(value), is_fresh)
            for value in values
        ]
        outcomes = {}
        for visit, outcome in self.tour.make_all(visits):
            outcomes[visit.point.name] = outcome
            self.tour.write(_line(self.arm, visit.point.name, questions.phase, outcome))
        trials = []
        for value in values:  # in the plan's order, though on Ray they end in any
            trials += _trials(outcomes[value])
            self.series.timings += _timings(outcomes[value])
            if failure := outcomes[value].failure:
                self.series.failures[value] = failure
        self.series.trials += trials
        return trials

    def _expect(self, num_values: int, open_lengths: list[int] | None = None) -> None:
        """Tell the tour what is left: so many values of this arm, and all the later arms."""
        requests = Counter(self.arm.work(num_values, open_lengths).requests)
        for arm in self.later:
            requests += arm.work(len(arm.points)).requests
        self.tour.expect(sum(length * count for length, count in requests.items()))


def _trials(outcome: Outcome[Any]) -> list[NeedleRecord]:
    return [record for record in outcome.results if record["kind"] == "needle"]


def _timings(outcome: Outcome[Any]) -> list[Timing]:
    return [record for record in outcome.results if record["kind"] != "needle"]


def _line(arm: Arm, value: str, phase: str, outcome: Outcome[Any]) -> str:
    """One visit in one line, such as "index_topk 512: needles 4/4, TTFT 1.20 s"."""
    parts = []
    if trials := _trials(outcome):
        parts.append("needles " + stats.Cell(trials).label.replace("\n", ", "))
    for timings in stats.grouped(_timings(outcome), "target_tokens").values():
        parts += [f"TTFT {block.typical_s:.2f} s" for block in stats.blocks(timings).values()]
    if failure := outcome.failure:
        parts.append(f"{failure['what']}\n{Diagnosis(**failure['diagnosis'])}")
    suffix = "" if phase == stats.SWEEP else f" ({phase})"
    return f"{arm.name} {arm.key} {value}{suffix}: {', '.join(parts)}".lstrip()


def _with_earlier(arm: Arm, series: Series) -> Series:
    """The series, with the needles that earlier sweeps of this arm asked."""
    base = arm.baseline_lab
    trials = {trial["id"]: trial for trial in series.trials}
    records = base.run.records.last_attempts("needle", base.stage)
    earlier_values = [record["value"] for record in records if record.get("arm") == arm.name]
    for value in dict.fromkeys(earlier_values):
        with contextlib.suppress(BadInput):  # a value of another key
            lab = arm.points[value].lab if value in arm.points else base.at({arm.path: value})
            for trial in needle.answered(lab.target(arm.labels(value))):
                # This sweep does not ask it again, so one with no verdict could never be settled.
                if trial["outcome"] not in UNJUDGED:
                    trials[trial["id"]] = trial
    values = list(dict.fromkeys([*series.values, *(trial["value"] for trial in trials.values())]))
    with contextlib.suppress(ValueError):  # they are not numbers
        values = sorted(values, key=float)
    lengths = sorted({*series.lengths, *(trial["target_tokens"] for trial in trials.values())})
    return replace(series, values=values, lengths=lengths, trials=list(trials.values()))
