"""A launch: what is known before it, what its log says, and the gates that the server must pass.

    lab = dsv4lab.open(stage="launch")
    launch.problems(lab.profile)  # what the preflight finds, before anything starts
    gates = launch.gates(lab)  # starts the server
    lab.conclude(launch.conclude(gates))

With the default settings, a healthy server gives three rows like these:

    model listed   passed  /v1/models answers 200 with the model's name
    short answers  passed  What is the capital of France? -> 'Paris', 3 times alike.
    warm-up        passed  509 tokens in 0.41 s

gating.py runs the gates and concludes on them. kv_cache.py shows the plan of the KV cache.
"""

from pathlib import Path

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Badge, Conclusion, say
from dsv4lab.experiments.launch import gating
from dsv4lab.experiments.launch.gating import conclude
from dsv4lab.experiments.launch.kv_cache import kv_figure, kv_plan
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.server import launcher, preflight
from dsv4lab.tools import diagnosis

__all__ = ["conclude", "gates", "kv_figure", "kv_plan", "problems", "published", "startup_figures"]


def problems(profile: Profile) -> Frame:
    """What the preflight finds wrong with the profile."""
    return to_frame(map(vars, preflight.check(profile)), "level", "message")


def startup_figures(lab: Lab) -> Frame:
    """The start-up figures in the running server's log. Someone else's server has none."""
    if not launcher.of(lab.profile).starts_server:
        return to_frame([])
    return to_frame([diagnosis.diagnose_file(Path(lab.server().log)).figures])


def gates(lab: Lab) -> Frame:
    """Run every gate: first the log's milestones, and then the server's answers."""
    return to_frame([*gating.read_milestones(lab), *gating.ask_server(lab)])


def published(lab: Lab, study: Json) -> Conclusion | None:
    """Show what a published study says of its launch."""
    startup = study.get("startup", [])
    flags = [{"flag": flag, "value": value} for flag, value in study.get("flags", {}).items()]
    lab.table("startup", "Start-up figures", startup)
    lab.table("flags", "Main flags", flags)
    if checks := study.get("gates"):
        lab.table("gates", "Gates", checks)
        return _published_gates(checks)
    if startup:
        return Conclusion([say("The study reports a healthy start with these figures.")])
    return Conclusion([]) if flags else None


def _published_gates(checks: list[Json]) -> Conclusion:
    passed = {check["check"]: check["outcome"] == "pass" for check in checks}
    badges = [Badge(name=name, status="passed" if ok else "failed") for name, ok in passed.items()]
    line = say("{passed} of {total} checks passed.", passed=sum(passed.values()), total=len(passed))
    return Conclusion([line], badges=badges)
