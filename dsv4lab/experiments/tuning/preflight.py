"""The mistakes in this experiment's settings that can be found before a launch."""

from dsv4lab.errors import BadInput
from dsv4lab.experiments.points.keys import swept_path
from dsv4lab.experiments.tuning.stage import TuningSettings
from dsv4lab.profile import Profile, change
from dsv4lab.server import launcher, weights
from dsv4lab.server.preflight.problems import Problems


def tuned_paths(profile: Profile) -> dict[str, list[object]]:
    """The values of tuning.keys, by the dotted setting that each key names."""
    keys = TuningSettings.of(profile).keys
    config = weights.known_config(profile.model) or {"index_topk": None}
    paths = {swept_path(profile, config, key, "tuning.keys"): keys[key] for key in keys}
    if len(paths) < len(keys):
        raise BadInput("tuning.keys names one setting twice, in two spellings.")
    return paths


def _values(profile: Profile) -> Problems:
    """Try each value that the tuning names. A mistake raises."""
    if launcher.of(profile).starts_server:
        for path, listed in tuned_paths(profile).items():
            for value in listed:
                change(profile, {path: value})
    return []


CHECKS = (_values,)
