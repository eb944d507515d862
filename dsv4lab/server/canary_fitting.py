"""Adjusts a profile that was written for the real model, so that it serves the canary."""

from dsv4lab import experiments
from dsv4lab.base.files import Json
from dsv4lab.profile import Profile, Settings, change
from dsv4lab.profile.flags import speculation, speculation_flags
from dsv4lab.server.weights import canary

RECALL_TOKENS = 8192  # beyond this the canary misses needles on a sound stack too


def fit(profile: Profile, settings: Settings) -> Profile:
    """The profile with every stage kept within what the canary can do. `settings` still win."""
    limits = canary_engine(profile)
    for section in experiments.sections():
        limits |= section.for_the_canary(profile, RECALL_TOKENS)
    fitted = change(change(profile, limits), settings)
    return change(fitted, {"model.id": with_drafter(str(fitted.model.id), fitted)})


def canary_engine(profile: Profile) -> Json:
    """The changes that let the profile's engine serve the canary."""
    changes: Json = {}
    if flags := left_out(profile):
        changes["engine.flags"] = dict.fromkeys(flags)  # null removes a flag
    if not _drafter(profile):
        changes["engine.milestones"] = [
            line for line in profile.engine.milestones if line not in canary.DRAFTER_MILESTONES
        ]
    return changes


def left_out(profile: Profile) -> list[str]:
    """The profile's flags that the canary cannot honour."""
    flags = profile.engine.flags
    unfit = [flag for flag in flags if flag.partition(".")[0] in canary.UNFIT_FLAGS]
    return unfit if canary_can_speculate(profile) else speculation_flags(flags) + unfit


def canary_can_speculate(profile: Profile) -> bool:
    """Whether the profile speculates, with no weights or with a drafter that the canary has."""
    method = str(speculation(profile.engine.flags).get("method"))
    return method.startswith(("ngram", "suffix")) or bool(_drafter(profile))


def with_drafter(id: str, profile: Profile) -> str:
    """A canary's id with the drafter that the profile needs, such as canary-small-mtp."""
    shape, _ = canary.split(id)
    drafter = _drafter(profile)
    return f"{shape}-{drafter}" if drafter else id


def _drafter(profile: Profile) -> str | None:
    """Which of the canary's drafters the profile's speculation needs."""
    config = speculation(profile.engine.flags)
    if config.get("model"):  # a drafter with weights of its own is for the real model
        return None
    for drafter in canary.DRAFTER_LAYERS:
        if str(config.get("method")).endswith(drafter):  # vLLM also takes deepseek_mtp for mtp
            return drafter
    return None
