"""What a run's server is started with, beyond its profile: the patched files, and the variables.

A run needs no patches stage to be patched, so each start keeps these for `bundle` and `compare`.
"""

import contextlib
import os
import re
from collections.abc import Mapping

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, LabError
from dsv4lab.patches import status
from dsv4lab.runs import Run
from dsv4lab.server import engines, patching, provenance
from dsv4lab.workspace import NO_TELEMETRY

FILE = "launched.json"
STEERS = re.compile(r"(VLLM|AITER|HSA|HIP|HIPBLASLT|ROCBLAS|NCCL|RCCL|TORCH|PYTORCH|TRITON)_\w+")
OF_ONE_MACHINE = re.compile(r"_(VISIBLE_DEVICES|IP|IFNAME|HCA|PORT|PATH|DIR|ROOT|HOME)$")


def read(run: Run) -> Json:
    """Its `files` and `variables`. Empty for a run that has started no server, or an older one."""
    path = run.path / FILE
    return files.read_json(path) if path.exists() else {}


def keep(run: Run) -> None:
    """Store what the run's own profile starts now. Call it before each start of a server."""
    with contextlib.suppress(BadInput):  # the preflight reports patches that do not fit
        survey, stored = patching.plan(run.profile), read(run)
        now = {"content": patching.content(survey), "variables": _steering(run, os.environ)}
        if stored.get("content") == now["content"]:
            patched = stored["files"]
        else:
            patched = status.stored_files(survey) if survey else []
        files.write_json(run.path / FILE, privacy.mask(now | {"files": patched}))


def variables(run: Run) -> dict[str, str]:
    """The variables that steered the engine, and came from the user's shell."""
    if launched := read(run):
        return dict(launched["variables"])
    report = run.path / "env_report.json"
    return _steering(run, files.read_json(report).get("variables", {})) if report.exists() else {}


def _steering(run: Run, exported: Mapping[str, str]) -> dict[str, str]:
    """Those of a shell's variables that change what the engine computes, and hold no secret."""
    if not run.profile.launches or engines.in_container(run.profile.engine):
        return {}
    names = [name for name in exported if STEERS.fullmatch(name) and name not in NO_TELEMETRY]
    steering = {name: exported[name] for name in sorted(names) if not OF_ONE_MACHINE.search(name)}
    masked = privacy.mask_variables(steering)
    return {name: text for name, text in steering.items() if privacy.MASK not in masked[name]}


def rebuilt(run: Run) -> list[Json] | None:
    """The patched files of a run that stored none. None unless they are surely the same here."""
    if not engines.is_vllm(run.profile):
        return []
    pinned = run.read().get("content", {}).values()
    with contextlib.suppress(LabError):
        survey = patching.plan(run.profile)
        if survey and not was_started(run):
            return status.stored_files(survey)
        if survey and pinned and provenance.identity(run, run.profile).content in pinned:
            return status.stored_files(survey)
    return None


def was_started(run: Run) -> bool:
    """Whether the run has results from a server that the workbench started."""
    used = run.read().get("content") or run.records.of("launch")
    return run.profile.launches and bool(used)
