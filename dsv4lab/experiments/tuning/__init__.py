"""A sweep of several settings at once, ranked by a figure of load. The winner becomes a profile."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from dsv4lab import files, profile
from dsv4lab.conclusion import Conclusion, Sentence, clip, joined, lengths_label, say, seconds_label
from dsv4lab.experiments import BadInput, Experiment, Json, Lab, load, not_ours
from dsv4lab.experiments.tuning import rounds, visits
from dsv4lab.profile.fields import LOAD_FIGURES
from dsv4lab.server import preflight, weights

TEXT = files.data_beside(__file__, "sentences.yaml")
NOTHING = 1e-6  # stands for a figure of zero, which has no logarithm
MOST_AUDITS = 3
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
    notes: list[Sentence] = field(default_factory=list)  # of its audit

    def __post_init__(self) -> None:
        self.name = self.name or ", ".join(f"{k} {v}" for k, v in self.columns.items())

    @property
    def columns(self) -> Json:
        """Its settings, as text under short names."""
        short = (
            key.removeprefix("engine.flags.").removeprefix("model.overrides.")
            for key in self.settings
        )
        shown = ("unset" if v is None else profile.written(v) for v in self.settings.values())
        return dict(zip(short, shown, strict=True))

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
    scores: rounds.Scores = field(default_factory=dict)
    winner: Point | None = None
    audited: bool = False

    @property
    def confirmed(self) -> bool | None:
        """Whether fresh restarts showed the winner to beat the profile's own. None if too few."""
        own = self.points[0].name
        if not self.winner or own not in self.scores:
            return None
        return rounds.beats(self.scores, self.winner.name, own)


def plan(lab: Lab) -> list[Point]:
    """The profile's own point and those of `tuning.keys`, each checked by the preflight."""
    if not (paths := preflight.tuned_paths(lab.profile)):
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
    return list(points.values())


def _check(point: Point) -> None:
    errors = preflight.blocking(point.lab.profile, preflight.check(point.lab.profile))
    if certain := [error for error in errors if error.kind != MENDED_BY_A_LAUNCH]:
        point.fault, point.ruled_out = f"{certain[0].kind}: {certain[0].message}", True


def _most_visits(points: list[Point]) -> int:
    left = sum(not point.fault for point in points)
    return sum(min(n + 1, left) for n in rounds.sizes(left, points[0].lab.profile.tuning.rounds))


def cost(points: list[Point]) -> Sentence:
    """What the sweep will take."""
    out = sum(point.ruled_out for point in points)
    return say(TEXT["cost"], points=len(points), out=out, restarts=_most_visits(points))


def measure(points: list[Point], audit: bool | None = None) -> Result:
    """Visit the points in rounds, and audit the winner if the profile enables the audit.

    A leader that turns out wrong has pushed sound points out, so the rounds are then made again
    without it. Visits that were made already cost nothing.
    """
    lab, by_name = points[0].lab, {point.name: point for point in points}
    settings, most, seconds = lab.profile.tuning, _most_visits(points), list[float]()
    result = Result(
        points, settings.rank_by, audited=lab.profile.audit.enabled if audit is None else audit
    )
    sign = -1 if settings.rank_by.endswith("_ms") else 1
    for point in points:
        point.levels, point.fault = [], point.fault if point.ruled_out else None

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
        return sign * math.log(max(point.levels[turn][settings.rank_by], NOTHING))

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
            (best.fault, best.notes), audits = visits.audited(best.lab, best.name), audits + 1
        result.winner = None if best.fault else best
    return result


def _visit(point: Point, turn: int) -> str:
    """Add a level to the point, or its fault, and say which."""
    found, figure = visits.visit(point.lab, point.name, turn), point.lab.profile.tuning.rank_by
    if found.level and found.level.get(figure) is not None:
        point.levels.append(found.level)
        return f"{figure} {found.level[figure]:.4g}"
    point.fault = found.fault or f"its load gave no {figure}"
    return f"not ranked: {clip(point.fault, 300)}"


def save(lab: Lab, point: Point, name: str = "tuned") -> str:
    """Write a point as a profile in the run's folder, and return the file's path."""
    about = f"{lab.profile.name} with {point.name}, from the run {lab.run.name}."
    changes: Json = {"name": f"{lab.profile.name[:50]}-{name}", "about": about}
    changes |= {"tuning.keys": {}, "gemms.enabled": False}
    profile.save(profile.change(point.lab.profile, changes), path := lab.run.path / f"{name}.yaml")
    return str(path)


def gain(result: Result) -> Iterator[Sentence]:
    """How the winner stands against the profile's own settings."""
    own, winner = result.points[0], result.winner
    if winner is own:
        yield say(TEXT["own_is_best"])
    elif winner and own.fault:
        yield say(TEXT["own_is_out"], fault=clip(own.fault, 300))
    elif winner:
        ours, theirs = (point.figure(result.rank_by) or 0.0 for point in (winner, own))
        verdict = {True: "confirmed", False: "within_noise", None: "too_few"}[result.confirmed]
        yield say(TEXT["gain"], ours=ours, theirs=theirs, verdict=say(TEXT[verdict]))


def caveats(result: Result) -> Iterator[Sentence]:
    text = "{name}: {line}"
    for point in result.points:
        yield from point.notes
        if point.fault and not point.ruled_out:
            yield say(TEXT["not_ranked"], name=point.name, fault=clip(point.fault, 500))
        for level in point.levels if point is result.winner else ():
            yield from (say(text, name=point.name, line=line) for line in load.caveats(level))


def conclude(lab: Lab, result: Result) -> Conclusion:
    """Name the winner, and write it as a profile. It fails when no point can be ranked."""
    out = sum(point.ruled_out for point in result.points)
    ranked = [point for point in result.points if point.levels and not point.fault]
    counts = {"points": len(result.points), "ranked": len(ranked), "out": out}
    starts = sum(len(point.levels) for point in result.points)
    lines, warnings = (
        [say(TEXT["counts"], levels=starts, **counts)],
        [*dict.fromkeys(caveats(result))],
    )
    if not (winner := result.winner):
        (lab.run.path / "tuned.yaml").unlink(missing_ok=True)
        return Conclusion([say(TEXT["no_winner"], figure=result.rank_by), *lines], warnings, False)
    settings, path = lab.profile.tuning, save(lab, winner)
    where = say("{rate:g} requests a second", rate=settings.rate or 0)
    where = where if settings.rate else say("streams = {streams}", streams=settings.streams)
    best = say(TEXT["best"], figure=result.rank_by, where=where, name=winner.name)
    audited = result.audited and winner is not result.points[0]
    checked = TEXT["checked_and_audited" if audited else "checked"]
    lines = [best, *gain(result), say(checked, lengths=lengths_label(visits.lengths(lab))), *lines]
    lines.append(say(TEXT["written"], path=path))
    facts = {"winner": winner.settings, "confirmed": result.confirmed}
    facts["figures"] = {name: winner.figure(name) for name in LOAD_FIGURES}
    topic = "What to use" if result.confirmed or winner is result.points[0] else "Tuning"
    figure = say(TEXT["throughput"]) if result.rank_by == "output_throughput" else result.rank_by
    plain = say(TEXT["did_best"], count=len(ranked), name=winner.name, figure=figure)
    if winner is result.points[0]:
        plain = say(TEXT["own_did_best"], count=len(ranked), figure=figure)
    headlines = [(topic, plain if winner is result.points[0] else joined([plain, *gain(result)]))]
    return Conclusion(lines, warnings, headlines=headlines, facts=facts)


Experiment(
    "09c",
    "tuning",
    "Tuning",
    not_ours,
    needs=("tuning.keys",),
    outlives_its_server=True,
    place=12,
    workload=load.workload,
).register()
