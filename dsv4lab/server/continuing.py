"""Which stored run a notebook goes on with, when it names none.

A run is tied to its server at its first request. The code that identifies a server is loaded only
when there is such a run to compare with.
"""

import os

from dsv4lab.profile import Profile, can_change_a_result
from dsv4lab.runs import Run, study_runs
from dsv4lab.runs.results import Results
from dsv4lab.server import launcher

PLACES = ("model.dir", "engine.python", "patches.pack", "patches.vllm_dir", "patches.files")
TIES = ("machine", "own_patches", "surroundings", "served_model")  # keys of run.json


def continuable(profile: Profile) -> Run | None:
    """The latest idle run that has these settings and this machine, and may have this server."""
    first_refusal = None
    for run in study_runs(profile.name):
        if not _has_the_settings(run, profile) or run.runner():
            continue
        if not _is_tied_to_a_server(run):
            return run.adopt(profile)
        from dsv4lab.server import own_patches, pinning

        if pinning.moved(run, profile) or own_patches.were_edited(run, profile):
            continue
        change = launcher.load(profile).changed_since(run)
        if not change:
            return run.adopt(profile)
        first_refusal = first_refusal or f"The run {run.name} measured another server: {change}."
        if not launcher.of(profile).starts_server:
            break  # a restart cannot be undone, so an older run saw an older process too
    if first_refusal:
        print(first_refusal)
    return None


def must_ask_again(run: Run, stage: str) -> bool:
    """Whether a stage has concluded on someone else's server, which may have changed since."""
    if launcher.of(run.profile).starts_server:
        return False
    requests = run.requests(stage=stage)
    if not requests:
        return False
    concluded_at = Results(run, stage).concluded_at()
    if any(request["time"] > concluded_at for request in requests):
        return False  # the stage was interrupted, and goes on
    from dsv4lab.server import external

    return not external.is_the_same(run)


def _has_the_settings(run: Run, profile: Profile) -> bool:
    """A folder may differ only if the run's own is gone, as it is when a workspace has moved."""
    changed = run.differences(profile)
    if any(map(can_change_a_result, changed)):
        return False
    for key in changed.keys() & PLACES:
        before = changed[key][0] or "."  # a place that was not set cannot be gone
        paths = before if isinstance(before, list) else [before]
        if any(map(os.path.exists, paths)):
            return False
    return True


def _is_tied_to_a_server(run: Run) -> bool:
    return bool(run.read().keys() & TIES or run.records.of("launch"))
