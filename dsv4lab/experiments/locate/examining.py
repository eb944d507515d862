"""The order of work: observe each round until an operator is off, and else ask it unobserved."""

from dataclasses import dataclass, field

from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.experiments.locate import observations
from dsv4lab.experiments.locate.asking import in_turn
from dsv4lab.experiments.locate.plans import Plan, Round
from dsv4lab.experiments.locate.records import AS_LAUNCHED, EAGER, OBSERVED, LocateRecord, Way
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.runs.records import Failure
from dsv4lab.server import engines, known_model, launcher, patching, weights
from dsv4lab.server.failures import ServerFailed
from dsv4lab.verdicts import Check

PATCH = "operator_observer"
# Operators are seen only where Python calls them one by one.
ONE_BY_ONE: Json = {"enforce-eager": True, "monokernel": None}
# With these, a rank holds other tokens, layers or experts than the references take it to.
SPLITS = (
    "pipeline-parallel-size",
    "data-parallel-size",
    "decode-context-parallel-size",
    "prefill-context-parallel-size",
)
UNFIT_SWITCHES = ("enable-eplb", "enable-dbo", "enable-lora")
PATIENCE_S = 4 * 3600  # an observed step of the real model reads its whole checkpoint


@dataclass
class Asked:
    """One round, and its record for each way in which it was asked."""

    round: Round
    records: dict[Way, LocateRecord] = field(default_factory=dict)


@dataclass
class Located:
    lab: Lab  # with the profile's own settings
    rounds: list[Asked] = field(default_factory=list)
    left_out: list[Check] = field(default_factory=list)
    served: Json = field(default_factory=dict)  # the last server's settings, without the observer
    failure: Failure | None = None  # of a server that did not start, or was lost

    @property
    def records(self) -> list[LocateRecord]:
        return [record for asked in self.rounds for record in asked.records.values()]

    @property
    def observed(self) -> list[LocateRecord]:
        return [record for record in self.records if "observation" in record]

    @property
    def guilty(self) -> LocateRecord | None:
        """The round in which an operator was off."""
        return next((r for r in self.observed if observations.off(r["observation"])), None)


def require_observable(profile: Profile) -> None:
    """Refuse, before any start, a launch whose operators cannot be judged."""
    if not engines.is_vllm_for_a_gpu(profile):
        raise BadInput(
            "locate goes into a vLLM for an AMD GPU that the workbench starts, and "
            f"{profile.name} has none. To try it without one, use scripts/rehearse.sh --locate."
        )
    if known_model.is_v41(profile):
        raise BadInput("locate has references for DeepSeek-V4 only, and this is V4.1.")
    flags = profile.engine.flags
    unfit = [flag for flag in SPLITS if flags.get(flag) not in (None, 1)]
    unfit += [flag for flag in UNFIT_SWITCHES if flags.get(flag)]
    unfit += ["load-format=dummy"] if flags.get("load-format") == "dummy" else []
    if unfit:
        raise BadInput(f"locate cannot follow a launch with {', '.join(unfit)}. Leave that out.")
    if launcher.of(profile).is_on_this_machine:
        engines.require(profile.engine)
    survey = patching.plan(profile)
    finding = survey.findings[PATCH] if survey else None
    if not finding or finding.status not in ("optional", "fixed_upstream"):
        why = finding.reason if finding else "Its source was not found."
        raise BadInput(f"The observer cannot go into this vLLM. {why}")


def examine(lab: Lab, plans: list[Plan]) -> Located:
    result = Located(lab, left_out=[check for plan in plans for check in plan.left_out])
    try:
        for plan in plans:
            if not _all_is_well_with(plan, result):
                break
    except ServerFailed as error:
        result.failure = error.record()
    finally:
        lab.release()
    return result


def _all_is_well_with(plan: Plan, result: Located) -> bool:
    result.served = plan.lab.backend.differences
    watched = _with_the_observer(plan.lab)
    _prepare(watched)
    planned = plan.rounds(watched)
    rounds = [Asked(round) for round in planned]
    result.rounds += rounds
    for asked, record in zip(rounds, in_turn(watched, planned, OBSERVED), strict=True):
        asked.records[OBSERVED] = record
        observation = record["observation"]
        if observations.off(observation) or "problem" in observation:
            return False

    flags = plan.lab.profile.engine.flags
    if all(flags.get(flag) == value for flag, value in ONE_BY_ONE.items()):
        servers: dict[Way, Lab] = {AS_LAUNCHED: watched}
    else:
        servers = {EAGER: watched, AS_LAUNCHED: plan.lab.at({"engine.max_restarts": 0})}
    for way, lab in servers.items():
        if any(record["outcome"] == "wrong" for record in result.records):
            return False
        if lab is not watched:
            _prepare(lab)
        for asked, record in zip(rounds, in_turn(lab, planned, way), strict=True):
            asked.records[way] = record
    return all(record["outcome"] != "wrong" for record in result.records)


def _with_the_observer(lab: Lab) -> Lab:
    profile = lab.profile
    return lab.at(
        {
            "patches.enable": sorted({*profile.patches.enable, PATCH}),
            "patches.skip": [id for id in patching.skipped(profile) if id != PATCH],
            "engine.flags": ONE_BY_ONE | {"enable-prompt-tokens-details": True},
            "engine.env.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": PATIENCE_S,
            "engine.milestones": [],  # some are of graphs
            "engine.max_restarts": 0,  # a crash is a finding
            "requests.timeout_s": max(profile.requests.timeout_s, PATIENCE_S),
        }
    )


def _prepare(lab: Lab) -> None:
    """Build the patches, and make the canary if that is the model. Nothing is downloaded."""
    if launcher.of(lab.profile).is_on_this_machine:
        lab.backend.build_patches()
    if lab.profile.model.source == "canary":
        weights.fetch(lab.profile.model)
