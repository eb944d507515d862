"""Ties a run to its machine, so that the figures of two machines are never mixed.

run.json keeps the hardware and the engine's versions:

    "machine": {"hardware": "1 x MI300X", "python": "3.12.3", "vllm": "0.28.0", ...}
"""

from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.server import launcher, own_patches


def machine(profile: Profile) -> Json | None:
    """The hardware and the engine's versions. None until there is an engine of ours to ask."""
    return launcher.load(profile).machine()


def pin(run: Run) -> None:
    """Tie the run to this machine and to the user's patches. Raises if it is tied to others."""
    if how := moved(run, run.profile):
        raise BadInput(
            f"The run {run.name} was measured in another environment: {how}. Start a new run."
        )
    unpinned = None if run.read().get("machine") else machine(run.profile)
    if unpinned:
        with run.editing() as info:
            info["machine"] = unpinned
    own_patches.keep(run, run.profile)


def moved(run: Run, profile: Profile) -> str | None:
    """How this machine differs from the one that the run's results came from."""
    then = run.read().get("machine")
    now = machine(profile) if then else None
    if not (then and now):
        return None
    changed = [name for name in then if then[name] != now.get(name)]  # a newer fact does not count
    return "; ".join(f"{name} was {then[name]} and is {now.get(name)}" for name in changed) or None


def other_engine(run: Run, profile: Profile) -> Json:
    """The versions in which this profile's engine differs from the run's own."""
    if profile.engine.python == run.profile.engine.python:
        return {}
    of_the_run = machine(run.profile) or {}
    of_the_profile = machine(profile) or {}
    return {name: value for name, value in of_the_profile.items() if of_the_run.get(name) != value}
