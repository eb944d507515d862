"""The mistakes in this experiment's settings that can be found before a launch."""

from dsv4lab.base.typed import values
from dsv4lab.experiments.points.keys import swept_path
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.profile import Profile, change
from dsv4lab.server import launcher, weights
from dsv4lab.server.preflight import engine
from dsv4lab.server.preflight.problems import Problems
from dsv4lab.server.preflight.settings import try_overrides


def _values(profile: Profile) -> Problems:
    """Try each value in each arm. A mistake raises."""
    if not launcher.of(profile).starts_server:
        return []
    arms = [change(profile, arm) for arm in SweepSettings.of(profile).arms.values()]
    for arm in arms or [profile]:
        sweep = SweepSettings.of(arm)
        try_overrides(arm)
        path = None
        if config := weights.known_config(arm.model):
            path = swept_path(arm, config, sweep.key, "topk_sweep.key") if sweep.values else None
        elif sweep.key == "index_topk":
            path = "model.overrides.index_topk"
        if path:
            for value in sweep.values:
                change(arm, {path: value})
    return []


def _index_topk(profile: Profile) -> Problems:
    sweep = SweepSettings.of(profile)
    if sweep.key != "index_topk":
        return []
    return engine.index_topk(profile, [values.count(value) for value in sweep.values])


CHECKS = (_values,)
LAUNCH_CHECKS = (_index_topk,)
