"""Which point is the fastest under load, among those whose answers are right.

contest = Contest(points, Rules(Demands(streams=8, rate=None, lengths=[]), num_rounds=4))
contest.run(audit)  # the module experiments.audit, or None for no audit
contest.winner      # a Contender, or None
contest.confirmed   # whether fresh restarts showed it to beat the first point
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, Sentence, as_sentence, clip, joined, say
from dsv4lab.experiments.load.records import Level, figure_of
from dsv4lab.experiments.points import rounds, under_load
from dsv4lab.experiments.points.point import Point
from dsv4lab.experiments.points.tour import Tour, Visit, carry_out
from dsv4lab.experiments.points.under_load import Demands
from dsv4lab.lab import Lab
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, Check

THROUGHPUT = "output_throughput"
NEARLY_ZERO = 1e-6  # stands for a figure of zero, which has no logarithm
MOST_AUDITS = 3
# A winner's profile does not hold the contests again. An experiment that is removed has no key.
SWITCHED_OFF: Json = {"tuning.keys": {}, "gemms.enabled": False}


class Rules(NamedTuple):
    demands: Demands
    num_rounds: int
    rank_by: str = THROUGHPUT  # a figure of a level of load
    lower_is_better: bool = False


class Auditor(Protocol):
    """The module experiments.audit. It is optional, so whoever builds on it passes it in."""

    def examine(self, lab: Lab, /) -> Any: ...

    def conclude(self, audit: Any, /) -> Conclusion: ...


@dataclass
class Audited:
    """What the audit of a point came to."""

    check: Check
    fault: str | None = None  # its first finding
    notes: list[Sentence] = field(default_factory=list)  # what it left out or doubts


@dataclass
class Contender:
    """A point, and what was found there."""

    point: Point
    levels: list[Level] = field(default_factory=list)  # one for each round that it was in
    fault: str | None = None  # why it is not ranked
    judged: bool = True  # False if `fault` only says why there is no verdict
    audit: Audited | None = None

    @property
    def name(self) -> str:
        return self.point.name

    @property
    def ruled_out(self) -> bool:
        """Whether the preflight refused it, so that it was never launched."""
        return bool(self.point.refusal)

    @property
    def awaits_audit(self) -> bool:
        """Whether its audit ended with no verdict."""
        return bool(self.audit and self.audit.check.verdict == NOT_JUDGED)

    def submit_to(self, auditor: Auditor) -> None:
        self.audit = _audited(self.point, auditor)
        self.fault = self.audit.fault

    def check(self) -> Check:
        """Whether its answers were right in each visit."""
        name = say("the point {name}", name=self.name)
        if not self.judged:
            return Check.not_made(name, as_sentence(clip(str(self.fault), 500)))
        starts = tuple(level["start"] for level in self.levels if level.get("start"))
        num_visits = len(self.levels)
        return Check(name, num_visits, num_visits, fault=bool(self.fault), servers=starts)

    def figure(self, name: str) -> float | None:
        """The geometric mean of a figure over its rounds."""
        figures = [figure_of(level, name) for level in rounds.unbiased(self.levels)]
        known = [figure for figure in figures if figure is not None]
        if not known:
            return None
        if min(known) <= 0:
            return fmean(known)
        return math.exp(fmean(map(math.log, known)))


class Contest:
    """The first point is the baseline: the profile as it is."""

    def __init__(self, points: list[Point], rules: Rules) -> None:
        self.rules = rules
        self.contenders = [Contender(point, fault=point.refusal) for point in points]
        self.baseline = self.contenders[0]
        self.scores: rounds.Scores = {}
        self.winner: Contender | None = None
        self.is_audited = False  # whether a winner other than the baseline must pass the audit
        self._by_name = {contender.name: contender for contender in self.contenders}

    @property
    def most_visits(self) -> int:
        """Each round visits its contenders, and the baseline."""
        num_points = sum(not contender.ruled_out for contender in self.contenders)
        sizes = rounds.sizes(num_points, self.rules.num_rounds)
        return sum(min(size + 1, num_points) for size in sizes)

    @property
    def confirmed(self) -> bool | None:
        """Whether fresh restarts showed the winner to beat the baseline. None if too few."""
        if not self.winner or self.baseline.name not in self.scores:
            return None
        return rounds.beats(self.scores, self.winner.name, self.baseline.name)

    def run(self, auditor: Auditor | None) -> None:
        """Visit the points in rounds, and audit a winner that is not the baseline.

        A leader that turns out wrong has pushed sound points out, so the rounds are then made again
        without it. Visits that were made already cost nothing.
        """
        self.is_audited = auditor is not None
        for _ in range(MOST_AUDITS):
            leader = self._leader()
            if not leader or not leader.figure(self.rules.rank_by):
                return
            if auditor and leader is not self.baseline:
                print(f"Auditing {leader.name}.")
                leader.submit_to(auditor)
            if not leader.fault:
                self.winner = leader
                return

    def _leader(self) -> Contender | None:
        """Make the rounds, again and again until no point that had a score drops out of them."""
        with Tour("visiting the points", self.most_visits) as tour:
            while True:
                sound = [contender for contender in self.contenders if not contender.fault]
                self.scores = rounds.run(
                    list(self._by_name),
                    self.rules.num_rounds,
                    lambda name, turn: self._score(tour, self._by_name[name], turn),
                    self.baseline.point.lab.run.seed,
                )
                if not any(contender.fault and contender.levels for contender in sound):
                    break
        ranking = rounds.ranking(self.scores)
        return self._by_name[ranking[0]] if ranking else None

    def _score(self, tour: Tour, contender: Contender, turn: int) -> float | None:
        """A contender's score in this round, which it is visited for if need be."""
        if not contender.fault and not contender.levels:
            # Checked again, since a launch may have told the KV plan how much memory there is.
            contender.point = contender.point.checked()
            contender.fault = contender.point.refusal
        if not contender.fault and len(contender.levels) <= turn:
            self._visit(tour, contender, turn)
        if contender.fault:
            return None
        figure = figure_of(contender.levels[turn], self.rules.rank_by) or 0
        score = math.log(max(figure, NEARLY_ZERO))
        return -score if self.rules.lower_is_better else score

    def _visit(self, tour: Tour, contender: Contender, turn: int) -> None:
        """Add a level to the contender, or else a fault."""
        rank_by = self.rules.rank_by
        tour.write(f"Round {turn + 1}: {contender.name}")
        measured = under_load.measure(tour, contender.point, self.rules.demands, turn)
        figure = figure_of(measured.level, rank_by) if measured.level else None
        if measured.level and figure is not None:
            contender.levels.append(measured.level)
            tour.write(f"  {rank_by} {figure:.4g}")
        else:
            contender.fault = measured.fault or f"its load gave no {rank_by}"
            contender.judged = bool(measured.fault) and measured.judged
            tour.write(f"  not ranked: {clip(contender.fault, 300)}")


def _audited(point: Point, auditor: Auditor) -> Audited:
    def examine(lab: Lab) -> Iterator[Any]:
        yield auditor.examine(lab)

    name = say("the audit of {name}", name=point.name)
    outcome = carry_out(Visit(point, examine, {"point": str(point.name)}))
    if outcome.failure:
        return Audited(Check.fact(name, False), outcome.fault)
    (audit,) = outcome.results
    conclusion = auditor.conclude(audit)
    if conclusion.verdict == FAILED:
        first = audit.findings[0].line if audit.findings else " ".join(conclusion.lines)
        return Audited(Check.fact(name, False), f"audit: {first}")
    if conclusion.verdict == PASSED:
        return Audited(Check.fact(name, True), notes=[*conclusion.warnings, *conclusion.gaps()])
    why = joined(conclusion.gaps() or [say("Run the audit on it.")])
    return Audited(Check.not_made(name, why), notes=conclusion.warnings)


def save(lab: Lab, what: str, name: str) -> Sentence:
    """Write the lab's profile into the run's folder, and say how to use it. `what` is new in it."""
    changes = {key: off for key, off in SWITCHED_OFF.items() if profile.value(lab.profile, key)}
    changes["name"] = f"{lab.profile.name[:50]}-{name}"
    changes["about"] = f"{lab.profile.name} with {what}, from the run {lab.run.name}."
    path = lab.run.path / f"{name}.yaml"
    profile.save(profile.change(lab.profile, changes), path)
    return say("To use it: dsv4lab run {path}", path=str(path))
