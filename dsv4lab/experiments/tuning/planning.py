"""The points of a tuning, worked out and checked before the first restart."""

from dataclasses import replace

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.points.contest import Contest, Rules
from dsv4lab.experiments.points.keys import OVERRIDES
from dsv4lab.experiments.points.point import Point, grid
from dsv4lab.experiments.points.under_load import Demands
from dsv4lab.experiments.tuning.preflight import tuned_paths
from dsv4lab.experiments.tuning.stage import LATENCY_FIGURES, TuningSettings
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.server import patching, weights


def plan(lab: Lab) -> list[Point]:
    """The profile's own point and those of `tuning.keys`, each checked by the preflight."""
    values = tuned_paths(lab.profile)
    if not values:
        raise BadInput("Tuning needs tuning.keys, such as {max-num-batched-tokens: [2K, 8K]}.")
    config = weights.config(lab.profile.model)
    as_it_is = Point.of(lab, {path: profile.value(lab.profile, path) for path in values})
    by_name: dict[str, Point] = {}
    for point in [as_it_is, *grid(lab, values)]:
        point = Point.of(point.lab, _with_defaults(point.settings, config))
        by_name.setdefault(point.name, point)
    return _with_kernels_labelled([point.checked() for point in by_name.values()])


def rules(settings: Profile) -> Rules:
    """How the profile wants its points to be ranked."""
    tuning = TuningSettings.of(settings)
    demands = Demands(tuning.streams, tuning.rate, tuning.lengths)
    lower_is_better = tuning.rank_by in LATENCY_FIGURES
    return Rules(demands, tuning.rounds, tuning.rank_by, lower_is_better)


def cost(points: list[Point]) -> Sentence:
    """What the tuning will take."""
    return say(
        "Points: {points}, of which the preflight rules out {out}. At most {restarts} restarts.",
        points=len(points),
        out=sum(bool(point.refusal) for point in points),
        restarts=Contest(points, rules(points[0].lab.profile)).most_visits,
    )


def _with_defaults(settings: Json, config: Json) -> Json:
    """A key of config.json that is not overridden has the model's own value."""
    return {
        path: config.get(path.removeprefix(OVERRIDES)) if value is None else value
        for path, value in settings.items()
    }


def _has_kernels(point: Point) -> bool:
    if point.refusal:
        return False
    survey = patching.plan(point.lab.profile)
    return bool(survey and patching.FAST_KERNELS in survey.built)


def _with_kernels_labelled(points: list[Point]) -> list[Point]:
    """Say which points have the fast kernels, if only some do, and add a control without them.

    The kernels' tryout holds for one set of VLLM_ROCM_ variables. A point that changes one loses
    the kernels, so by itself it would not show what its setting does.
    """
    baseline, *others = points
    if not _has_kernels(baseline):
        return points
    if all(_has_kernels(point) for point in others if not point.refusal):
        return points
    if not any(key.startswith("patches.") for key in baseline.settings):
        skip = [*baseline.lab.profile.patches.skip, patching.FAST_KERNELS]
        others.insert(0, replace(baseline, lab=baseline.lab.at({"patches.skip": skip})))
    labelled = []
    for point in [baseline, *others]:
        column = {patching.FAST_KERNELS: "on" if _has_kernels(point) else "off"}
        labelled.append(replace(Point.of(point.lab, point.settings, column), refusal=point.refusal))
    return labelled
