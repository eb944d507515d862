"""What is known of a launch beforehand, and what its log says afterwards."""

from __future__ import annotations

from pathlib import Path

from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.serving import logs, preflight
from dsv4lab.serving.diagnosis import diagnose_file
from dsv4lab.serving.kv import budget
from dsv4lab.serving.kv.layout import NoRule
from dsv4lab.serving.kv.plan import Plan


def problems(profile: Profile) -> list[Json]:
    return [{"level": p.level, "message": p.message} for p in preflight.check(profile)]


def kv_plan(profile: Profile) -> Plan | None:
    """The plan, which is also put into words. None where there is no rule."""
    try:
        found = budget.of(profile)
    except NoRule as error:
        print(
            error if profile.engine.kind == "vllm" else "The KV plan is for a vLLM that we launch."
        )
        return None
    origin = (
        f"The memory is that of {found.origin}."
        if found.origin
        else "The memory is known only after a first launch."
    )
    print(*found.plan.sentences(), origin, sep="\n")
    return found.plan


def figures(lab: Lab) -> list[Json]:
    """The start-up figures in the running server's log."""
    found = diagnose_file(Path(lab.server().log)).figures if lab.profile.launches else {}
    return [found] if found else []


def milestones(lab: Lab) -> list[Json]:
    """A gate's row, where the profile requires lines of the log."""
    required = lab.profile.engine.milestones
    if not (required and lab.profile.launches):
        return []
    missing = logs.first_missing(Path(lab.server().log), required)
    detail = (
        f"The log has no '{missing}' in its turn."
        if missing
        else f"All {len(required)} are in the log, in order."
    )
    return [{"gate": "milestones", "status": "failed" if missing else "passed", "detail": detail}]
