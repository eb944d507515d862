"""What a preflight could not examine.

`dsv4lab check` is a first step, so the engine and the weights may not be here yet. It then judges
what it can read, and lists the rest.
"""

from collections.abc import Iterator

from dsv4lab.conclusion import say
from dsv4lab.profile import Profile
from dsv4lab.server import engines, kv_budget, weights
from dsv4lab.tools.kv_plan import NoRule
from dsv4lab.verdicts import Check


def of_the_weights(profile: Profile) -> Iterator[Check]:
    if not weights.are_here(profile.model):
        yield Check.not_offered(say("the weights"), say("They are not here yet."))


def engine_not_installed() -> Check:
    why = say("The engine is not installed here yet.")
    return Check.not_offered(say("the engine's flags and patches"), why)


def engine_in_doubt() -> Check:
    why = say("It is not known whether this engine answers rightly.")
    return Check.not_made(say("the engine's flags and patches"), why)


def of_the_kv_budget(profile: Profile) -> Iterator[Check]:
    if not engines.is_vllm(profile):
        return
    name = say("the KV budget")
    try:
        plan = kv_budget.budget_of(profile).plan
    except NoRule as why:
        yield Check.not_offered(name, str(why))
        return
    if plan.kv_bytes is not None and not plan.has_room:
        yield Check.not_made(name, say("It probably does not fit. Only a launch can tell."))
    elif plan.fits is None:
        yield Check.not_offered(name, say("Only a launch can tell whether it fits."))
