"""Which operator is wrong? Each is compared with a float32 reference, inside the engine.

    result = locate.examine(lab)                       # the canary's questions
    result = locate.examine(lab, replay="wrong.json")  # a request, on the profile's own model
    locate.show(lab, result)
    lab.conclude(locate.conclude(result))

The verdict reads: "The first operator that is off is the indexer's top-k (indexer_topk): layer 2,
in the prefill, from token 2,051." patches/observer/ does the comparing. plans.py has what is asked,
examining.py the order of work, and concluding.py the verdict.
"""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.typed import values
from dsv4lab.client import replay as replays
from dsv4lab.errors import BadInput
from dsv4lab.experiments.locate import examining, plans
from dsv4lab.experiments.locate.concluding import conclude
from dsv4lab.experiments.locate.examining import Located
from dsv4lab.experiments.locate.exhibits import show, table
from dsv4lab.experiments.locate.plans import Plan
from dsv4lab.experiments.needle import prompting
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile

__all__ = ["conclude", "examine", "show", "table"]


def examine(lab: Lab, replay: str | Path | None = None, needle: str | int | None = None) -> Located:
    """Observe the requests of a file, or a needle of this length, or else the canary's."""
    return examining.examine(lab, planner(lab.profile, replay, needle)(lab))


def planner(
    profile: Profile, replay: str | Path | None, needle: str | int | None
) -> Callable[[Lab], list[Plan]]:
    """What makes the plans. A mistake is refused here, so a command makes no run for it."""
    if replay is not None and needle is not None:
        raise BadInput("Give either a file to replay or a needle's length, not both.")
    examining.require_observable(profile)
    if replay is not None:
        requests = replays.read(files.expand(replay))
        return lambda lab: [plans.of_replay(lab, requests)]
    if needle is not None:
        tokens = _tokens(needle)
        prompting.check_lengths([tokens], profile.engine.max_model_len)
        return lambda lab: [plans.of_needle(lab, tokens)]
    if not importlib.util.find_spec("dsv4lab.experiments.canary"):
        raise BadInput("The canary is not installed. Give a file to replay, or a needle's length.")
    from dsv4lab.experiments.locate import of_canary

    return of_canary.plans


def _tokens(length: str | int) -> int:
    try:
        return values.count(length)
    except ValueError as error:
        raise BadInput(f"The needle's length: {error}.") from None
