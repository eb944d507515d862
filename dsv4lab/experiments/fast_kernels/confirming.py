"""Asks the canary with a tryout's kernels on. No run gets them by itself unless it has passed."""

from dsv4lab import experiments, verdicts
from dsv4lab import profile as profiles
from dsv4lab.conclusion import as_sentence
from dsv4lab.errors import Failed
from dsv4lab.lab import for_command
from dsv4lab.patches.tryouts import Tryout
from dsv4lab.profile import Profile
from dsv4lab.server import patching


def obstacle() -> str | None:
    """The reason why no kernel can be confirmed, if there is one."""
    if "canary" in experiments.every():
        return None
    return (
        "The kernels are switched on only after the canary has passed with them, and the "
        "experiment canary is not installed."
    )


def ask_the_canary(profile: Profile, tryout: Tryout, command: list[str]) -> None:
    """Store the canary's verdict in the tryout. It gets a run of its own, as another model."""
    from dsv4lab.experiments import canary

    tryout.canary = None  # the kernels of a tryout that has failed it would not be built
    tryout.save()
    switched = profiles.change(profile, {"patches.kernels": tryout.name, "canary.enabled": True})
    with for_command(switched, "canary", command, only=["canary"]) as lab:
        if patching.FAST_KERNELS not in patching.require(canary.serving(lab).profile).built:
            raise Failed("The patches or the software changed during the trial. Run it again.")
        print(f"Asking the canary with the kernels on: {lab.run.path}")
        result = canary.examine(lab)
        canary.show(lab, result)
        conclusion = canary.conclude(result)
        lab.results.conclude(conclusion)

    lines = [*conclusion.warnings, *conclusion.facts["not_covered"]]
    if conclusion.verdict == verdicts.PASSED:
        tryout.canary = True
    elif conclusion.verdict == verdicts.FAILED:
        tryout.canary = False
        lines = conclusion.lines
    tryout.canary_said = [as_sentence(line).to_json() for line in lines]
    tryout.save()
