"""A sweep of several settings at once, ranked by a figure of load. The winner becomes a profile."""

import itertools
import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import (
    Conclusion,
    Sentence,
    as_sentence,
    clip,
    joined,
    lengths_label,
    say,
    seconds_label,
)
from dsv4lab.errors import BadInput
from dsv4lab.experiments import load
from dsv4lab.experiments.audit.stage import AuditSettings
from dsv4lab.experiments.tuning import rounds, visits
from dsv4lab.experiments.tuning.preflight import tuned_paths
from dsv4lab.experiments.tuning.stage import LOAD_FIGURES, TuningSettings
from dsv4lab.lab import Lab
from dsv4lab.patches import fast
from dsv4lab.server import patching, preflight, weights
from dsv4lab.verdicts import NOT_JUDGED, Check

TEXT = files.data_beside(__file__, "sentences.yaml")
NOTHING = 1e-6  # stands for a figure of zero, which has no logarithm
MOST_AUDITS = 3
SECTION = re.compile(r"^(engine\.flags|model\.overrides)\.")  # left out of a short name
MENDED_BY_A_LAUNCH = "patches_not_built"


@dataclass
class Point:
    """One choice of the settings, and what was found there."""

    settings: Json  # by dotted key
    lab: Lab
    fault: str | None = None  # why it is not ranked
    ruled_out: bool = False  # before any launch
    levels: list[Json] = field(default_factory=list)
    name: str = ""
    judged: bool = True  # False if `fault` only says why there is no verdict
    audit: visits.Audited | None = None
    kernels: bool | None = None  # whether the fast kernels are on, where the points differ in that

    def __post_init__(self) -> None:
        self.name = self.name or ", ".join(f"{k} {v}" for k, v in self.columns.items())

    @property
    def columns(self) -> Json:
        """Its settings, as text under short names."""
        found = {
            SECTION.sub("", key): "unset" if value is None else profile.written(value)
            for key, value in self.settings.items()
        }
        if self.kernels is not None:
            found[fast.ID] = "on" if self.kernels else "off"
        return found

    def submit_to_audit(self) -> None:
        self.audit = visits.audited(self.lab, self.name)
        self.fault = self.audit.fault

    @property
    def awaits_audit(self) -> bool:
        """Whether its audit ended with no verdict."""
        return bool(self.audit and self.audit.check.verdict == NOT_JUDGED)

    def check(self) -> Check:
        """Whether its answers were right in each visit."""
        name = say("the point {name}", name=self.name)
        if not self.judged:
            return Check.not_made(name, as_sentence(clip(str(self.fault), 500)))
        starts = tuple(level["start"] for level in self.levels if level.get("start"))
        visited = len(self.levels)
        return Check(name, visited, visited, fault=bool(self.fault), servers=starts)

    def figure(self, name: str) -> float | None:
        """The geometric mean of a figure over its rounds."""
        levels = rounds.unbiased(self.levels)
        if not (known := [level[name] for level in levels if level.get(name) is not None]):
            return None
        return math.exp(fmean(map(math.log, known))) if min(known) > 0 else fmean(known)


@dataclass
class Result:
    points: list[Point]  # the profile's own first
    rank_by: str
    audited: bool  # whether a winner other than the profile's own has to pass the audit
    scores: rounds.Scores = field(default_factory=dict)
    winner: Point | None = None

    @property
    def sign(self) -> int:
        """1 where a higher figure is better, and -1 for a latency."""
        return -1 if self.rank_by.endswith("_ms") else 1

    @property
    def confirmed(self) -> bool | None:
        """Whether fresh restarts showed the winner to beat the profile's own. None if too few."""
        own = self.points[0].name
        if not self.winner or own not in self.scores:
            return None
        return rounds.beats(self.scores, self.winner.name, own)


def plan(lab: Lab) -> list[Point]:
    """The profile's own point and those of `tuning.keys`, each checked by the preflight."""
    if not (paths := tuned_paths(lab.profile)):
        raise BadInput("Tuning needs tuning.keys, such as {max-num-batched-tokens: [2K, 8K]}.")
    config = weights.config(lab.profile.model)

    def settings(each: Lab) -> Json:
        """As the profile reads them: 2K is 2048, and a key of config.json has the model's value."""
        found = {path: profile.value(each.profile, path) for path in paths}
        unset = [path for path in paths if found[path] is None]
        return found | {path: config.get(path.removeprefix("model.overrides.")) for path in unset}

    points = {(own := Point(settings(lab), lab)).name: own}
    for values in itertools.product(*paths.values()):
        changed = lab.at(dict(zip(paths, values, strict=True)))
        weights.overridden(changed.profile.model, config)
        points.setdefault((point := Point(settings(changed), changed)).name, point)
    for point in points.values():
        _check(point)
    return _with_kernels_labelled(list(points.values()))


def _has_kernels(point: Point) -> bool:
    survey = None if point.ruled_out else patching.plan(point.lab.profile)
    return bool(survey and fast.ID in survey.built)


def _with_kernels_labelled(points: list[Point]) -> list[Point]:
    """Say which points have the fast kernels, if only some do, and add a control without them.

    The kernels' trial holds for one set of VLLM_ROCM_ variables. A point that changes one loses
    the kernels, so by itself it would not show what its setting does.
    """
    own = points[0]
    if not _has_kernels(own) or all(_has_kernels(p) for p in points if not p.ruled_out):
        return points
    if not any(key.startswith("patches.") for key in own.settings):
        without = own.lab.at({"patches.skip": [*own.lab.profile.patches.skip, fast.ID]})
        points = [own, Point(own.settings, without), *points[1:]]
    return [replace(point, name="", kernels=_has_kernels(point)) for point in points]


def _check(point: Point) -> None:
    problems = preflight.check(point.lab.profile)
    errors = preflight.blocking(point.lab.profile, problems, point.lab.backend.compares_patches)
    if certain := [error for error in errors if error.kind != MENDED_BY_A_LAUNCH]:
        point.fault, point.ruled_out = f"{certain[0].kind}: {certain[0].message}", True


def _most_visits(points: list[Point]) -> int:
    left = sum(not point.fault for point in points)
    return sum(
        min(n + 1, left)
        for n in rounds.sizes(left, TuningSettings.of(points[0].lab.profile).rounds)
    )


def cost(points: list[Point]) -> Sentence:
    """What the sweep will take."""
    out = sum(point.ruled_out for point in points)
    return say(
        "Points: {points}, of which the preflight rules out {out}. At most {restarts} restarts.",
        points=len(points),
        out=out,
        restarts=_most_visits(points),
    )


def measure(points: list[Point], audit: bool | None = None) -> Result:
    """Visit the points in rounds, and audit the winner if the profile enables the audit.

    A leader that turns out wrong has pushed sound points out, so the rounds are then made again
    without it. Visits that were made already cost nothing.
    """
    lab, by_name = points[0].lab, {point.name: point for point in points}
    settings, most, seconds = TuningSettings.of(lab.profile), _most_visits(points), list[float]()
    audit = AuditSettings.of(lab.profile).enabled if audit is None else audit
    result = Result(points, settings.rank_by, audit)
    for point in points:
        point.levels, point.fault = [], point.fault if point.ruled_out else None
        point.judged, point.audit = True, None

    def score(name: str, turn: int) -> float | None:
        point, began = by_name[name], time.monotonic()
        if not (point.fault or point.levels):
            _check(point)  # again: a launch may have told the KV plan how much memory there is
        if not point.fault and len(point.levels) <= turn:
            print(f"Round {turn + 1}: {name}")
            said = _visit(point, turn)
            seconds.append(time.monotonic() - began)
            left_s = max(most - len(seconds), 0) * fmean(seconds)
            print(f"  {said} (at most about {seconds_label(left_s)} left)")
        if point.fault:
            return None
        return result.sign * math.log(max(point.levels[turn][settings.rank_by], NOTHING))

    audits = 0
    while not result.winner and audits < MOST_AUDITS:
        out = {point.name for point in points if point.fault}
        result.scores = rounds.run(list(by_name), settings.rounds, score, lab.run.seed)
        if any(point.fault and point.levels and point.name not in out for point in points):
            continue
        best = next((by_name[name] for name in rounds.ranking(result.scores)), None)
        if not (best and best.figure(settings.rank_by)):
            break
        if result.audited and best is not points[0]:
            print(f"Auditing {best.name}.")
            best.submit_to_audit()
            audits += 1
        result.winner = None if best.fault else best
    return result


def _visit(point: Point, turn: int) -> str:
    """Add a level to the point, or its fault, and say which."""
    found, figure = (
        visits.visit(point.lab, point.name, turn),
        TuningSettings.of(point.lab.profile).rank_by,
    )
    if found.level and found.level.get(figure) is not None:
        point.levels.append(found.level)
        return f"{figure} {found.level[figure]:.4g}"
    point.fault = found.fault or f"its load gave no {figure}"
    point.judged = bool(found.fault) and found.judged
    return f"not ranked: {clip(point.fault, 300)}"


def save(lab: Lab, what: str, name: str = "tuned") -> Sentence:
    """Write the lab's profile into the run's folder, and say how to use it. `what` is new in it."""
    about = f"{lab.profile.name} with {what}, from the run {lab.run.name}."
    changes: Json = {"name": f"{lab.profile.name[:50]}-{name}", "about": about}
    changes |= {"tuning.keys": {}, "gemms.enabled": False}
    profile.save(profile.change(lab.profile, changes), path := lab.run.path / f"{name}.yaml")
    return say("To use it: dsv4lab run {path}", path=str(path))


def _gain(result: Result, winner: Point) -> Sentence:
    """How the winner stands against the profile's own settings."""
    if winner is (own := result.points[0]):
        return say("That is the profile's own setting.")
    if own.fault:
        return say("The profile's own setting is not ranked: {fault}", fault=clip(own.fault, 300))
    ours, theirs = (point.figure(result.rank_by) or 0.0 for point in (winner, own))
    verdict = {True: "confirmed", False: "within_noise", None: "too_few"}[result.confirmed]
    return say(
        "It has {ours:.4g}, against {theirs:.4g} with the profile's own setting. {verdict}",
        ours=ours,
        theirs=theirs,
        verdict=say(TEXT[verdict]),
    )


def _caveats(result: Result) -> Iterator[Sentence]:
    for point in result.points:
        if point.audit:
            yield from point.audit.notes
        if point.fault and point.judged and not point.ruled_out:
            yield say(
                "{name} is not ranked: {fault}", name=point.name, fault=clip(point.fault, 500)
            )
        for level in point.levels if point is result.winner else ():
            yield from (
                say("{name}: {line}", name=point.name, line=line) for line in load.caveats(level)
            )


def _checks(result: Result) -> list[Check]:
    """A tried setting that is wrong fails nothing while another wins. The profile's own does."""
    visited = [point for point in result.points if not point.ruled_out]
    if not (winner := result.winner):
        checks = [point.check() for point in visited]
        if all(point.judged for point in visited):
            checks.append(Check.fact(say("a point that can be ranked"), False))
        return checks
    checks = [p.check() for p in visited if p is result.points[0] or not p.check().fault]
    if winner.audit:
        return [*checks, winner.audit.check]
    why = say("It is the profile's own setting." if result.audited else "audit.enabled is not set.")
    return [*checks, Check.not_offered(say("the audit of {name}", name=winner.name), why)]


def conclude(lab: Lab, result: Result) -> Conclusion:
    """Name the winner, and write it as a profile. It fails when no point can be ranked."""
    points, warnings = result.points, list(dict.fromkeys(_caveats(result)))
    ranked = sum(bool(point.levels) and not point.fault for point in points)
    out, levels = sum(p.ruled_out for p in points), sum(len(p.levels) for p in points)
    counts = say(
        "Points: {points}. Ranked: {ranked}. Ruled out with no launch: {out}. Levels of load: "
        "{levels}.",
        levels=levels,
        points=len(points),
        ranked=ranked,
        out=out,
    )
    checks = _checks(result)
    (lab.run.path / "tuned.yaml").unlink(missing_ok=True)
    if not (winner := result.winner):
        lines = [
            say(
                "No winner was found that passed its checks and had a {figure} above zero.",
                figure=result.rank_by,
            ),
            counts,
        ]
        return Conclusion(lines, warnings, checks=checks)
    if winner.awaits_audit:
        line = say(
            "The best {figure} observed is with {name}. Its audit was not judged, so it is "
            "not known to be right, and no profile was written.",
            figure=result.rank_by,
            name=winner.name,
        )
        return Conclusion([line, counts], warnings, checks=checks, headlines=[("Tuning", line)])
    settings, is_own, gain = (
        TuningSettings.of(lab.profile),
        winner is points[0],
        _gain(result, winner),
    )
    where = say("{rate:g} requests a second", rate=settings.rate or 0)
    where = where if settings.rate else say("streams = {streams}", streams=settings.streams)
    best = say(
        "The best {figure} observed at {where} is with {name}.",
        figure=result.rank_by,
        where=where,
        name=winner.name,
    )
    checked = TEXT["checked_and_audited" if result.audited and not is_own else "checked"]
    lines = [best, gain, say(checked, lengths=lengths_label(visits.lengths(lab))), counts]
    if winner.kernels is not None:
        lines.append(
            say(
                "The fast kernels were tried only with the profile's own settings, so some "
                "points ran without them. To see what a setting does by itself, compare the "
                "points with fast_kernels off."
            )
        )
    lines.append(save(winner.lab, winner.name))
    facts = {"winner": winner.settings, "confirmed": result.confirmed}
    facts["figures"] = {name: winner.figure(name) for name in LOAD_FIGURES}
    figure = say("tokens a second") if result.rank_by == "output_throughput" else result.rank_by
    if is_own:
        plain = say(
            "Of {count} combinations of settings under load, the profile's own did best in "
            "{figure}.",
            count=ranked,
            figure=figure,
        )
    else:
        plain = joined(
            [
                say(
                    "Of {count} combinations of settings under load, {name} did best in {figure}.",
                    count=ranked,
                    name=winner.name,
                    figure=figure,
                ),
                gain,
            ]
        )
    topic = "What to use" if result.confirmed or is_own else "Tuning"
    return Conclusion(lines, warnings, checks=checks, headlines=[(topic, plain)], facts=facts)
