"""The mistakes in this experiment's settings that can be found before a launch."""

from dsv4lab.base.typed import values
from dsv4lab.experiments.points.keys import OVERRIDES, swept_path
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.model import TOPK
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
        try_overrides(arm)
        sweep = SweepSettings.of(arm)
        path = _path(arm, sweep.key) if sweep.values else None
        if path:
            for value in sweep.values:
                change(arm, {path: value})
    return []


def _path(profile: Profile, key: str) -> str | None:
    """The setting that is swept. None if only config.json can tell, and it is not here yet."""
    if config := weights.known_config(profile.model):
        return swept_path(profile, config, key, "topk_sweep.key")
    return OVERRIDES + TOPK if key == TOPK else None


def _index_topk(profile: Profile) -> Problems:
    sweep = SweepSettings.of(profile)
    if sweep.key != TOPK:
        return []
    return engine.index_topk(profile, [values.count(value) for value in sweep.values])


CHECKS = (_values,)
LAUNCH_CHECKS = (_index_topk,)
