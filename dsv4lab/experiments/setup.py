"""The stages that measure nothing: those that prepare a launch, and the report."""

from dsv4lab.experiments import REPORT, Experiment, register
from dsv4lab.profile import Profile
from dsv4lab.server import engines


def not_ours(profile: Profile) -> str | None:
    return None if profile.launches else "The server was started by someone else."


def _no_patches(profile: Profile) -> str | None:
    if engines.in_container(profile.engine):
        return "The launch mounts the patches into the container."
    if engines.is_vllm(profile):
        return None
    return not_ours(profile) or "The patches are for vLLM, and this engine is not."


register(Experiment("01", "environment", "Environment", place=90))
for number, name, title, skip, place in (
    ("02", "download", "Download", not_ours, 91),
    ("03", "runtime_tree", "Runtime tree", not_ours, 92),
    ("04", "patches", "Patches", _no_patches, 80),
):
    register(
        Experiment(number, name, title, skip, blocks=lambda _: True, prepares=True, place=place)
    )
register(Experiment("11", REPORT, "Report", place=99))
