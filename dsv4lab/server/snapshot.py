"""What a run's server is started with, beyond its profile: the patched files, and the variables.

A run needs no patches stage to be patched, so each start keeps these for `bundle` and `compare`.
"""

import contextlib
import os
from collections.abc import Mapping

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, LabError
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.server import engines, identity, launcher, patching
from dsv4lab.server.machine.variables import OF_ONE_MACHINE, STEERING
from dsv4lab.workspace import NO_TELEMETRY

FILE = "launched.json"


def read(run: Run) -> Json:
    """The snapshot's `files` and `variables`. Empty for a run with no start, or an older one."""
    path = run.path / FILE
    return files.read_json(path) if path.exists() else {}


def keep(run: Run) -> None:
    """Store what the run's own profile starts now. Call it before each start of a server."""
    with contextlib.suppress(BadInput):  # the preflight reports patches that do not fit
        survey = patching.plan(run.profile)
        content = patching.content(survey)
        stored = read(run)
        is_unchanged = stored.get("content") == content
        snapshot = {
            "content": content,
            "variables": steering(run.profile, os.environ),
            "files": stored["files"] if is_unchanged else patching.stored_files(survey),
        }
        files.write_json(run.path / FILE, privacy.mask(snapshot))


def variables(run: Run) -> dict[str, str]:
    """The variables that steered the engine, and came from the user's shell."""
    if snapshot := read(run):
        return dict(snapshot["variables"])
    report = run.path / "env_report.json"
    if not report.exists():
        return {}
    return steering(run.profile, files.read_json(report).get("variables", {}))


def steering(profile: Profile, exported: Mapping[str, str]) -> dict[str, str]:
    """Those of a shell's variables that change what the engine computes, and hold no secret."""
    if not launcher.of(profile).is_on_this_machine:
        return {}
    masked = privacy.mask_variables(dict(exported))
    chosen = {}
    for name in sorted(filter(STEERING.fullmatch, exported)):
        if not (
            name in NO_TELEMETRY or OF_ONE_MACHINE.search(name) or privacy.MASK in masked[name]
        ):
            chosen[name] = exported[name]
    return chosen


def rebuilt(run: Run) -> list[Json] | None:
    """The patched files of a run that stored none. None unless they are surely the same here."""
    if not engines.is_vllm(run.profile):
        return []
    with contextlib.suppress(LabError):
        survey = patching.plan(run.profile)
        if survey and (not was_started(run) or _has_the_same_content(run)):
            return patching.stored_files(survey)
    return None


def _has_the_same_content(run: Run) -> bool:
    pinned = run.read().get("content", {}).values()
    return bool(pinned) and identity.of(run, run.profile).content in pinned


def was_started(run: Run) -> bool:
    """Whether the run has results from a server that the workbench started."""
    was_used = run.read().get("content") or run.records.of("launch")
    return launcher.of(run.profile).starts_server and bool(was_used)
