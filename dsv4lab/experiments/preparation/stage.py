"""Where the stages that prepare a run, and its report, stand in it."""

from dsv4lab.experiments import REPORT, Experiment, not_ours
from dsv4lab.profile import Profile
from dsv4lab.server import launcher


def _no_patches(profile: Profile) -> str | None:
    from dsv4lab.server import engines

    if reason := not_ours(profile):
        return reason
    if not launcher.of(profile).is_on_this_machine:
        return "The launch mounts the patches into the container."
    if not engines.is_vllm(profile):
        return "The patches are for vLLM, and this engine is not."
    return None


Experiment("01", "environment", "Environment").register()
Experiment("02", "download", "Download", not_ours, blocks=lambda _: True, prepares=True).register()
Experiment(
    "03", "runtime_tree", "Runtime tree", not_ours, blocks=lambda _: True, prepares=True
).register()
# The launch's preflight refuses a server that lacks a needed patch, and honours --force.
Experiment("04", "patches", "Patches", _no_patches, prepares=True).register()
Experiment("11", REPORT, "Report").register()
