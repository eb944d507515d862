"""Checks that the files and folders which the engine's flags and variables name are there."""

import os
from pathlib import Path

from dsv4lab.profile import Profile, launch_paths
from dsv4lab.server import engines
from dsv4lab.server.preflight.problems import Problems, error, warning


def missing(profile: Profile) -> Problems:
    if engines.in_container(profile.engine):  # its paths are those of its image
        return
    for setting, path in launch_paths.needed({"engine": profile.engine.model_dump()}):
        if Path(path).is_absolute() and os.path.exists(path):  # noqa: PTH110
            continue
        message = f"{setting} names {path}, which is not there."
        if launch_paths.names_a_file(setting, path):
            yield error("settings", message)
        elif Path(path).is_relative_to(Path.home()):  # any other may be a URL's path
            yield warning("settings", message)
