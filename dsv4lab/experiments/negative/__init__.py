"""Negative cases: failures that the profile declares, provoked for real and captured.

    negative_cases:
      long: {provoke: long_prompt, expect: prompt_too_long}

With a limit of 8,192 tokens, that case sends 8,193 words. The server answers HTTP 400, which is
diagnosed as `prompt_too_long`, so the case has "failed as expected" and passes. Had the server
accepted the prompt, the case would have failed the stage. In a notebook:

    cases = negative.run(lab)
    lab.conclude(negative.conclude(cases))

provoking.py has the ways to provoke a failure, and reading.py the verdict.
"""

from typing import cast

from dsv4lab.base import files
from dsv4lab.errors import BadInput
from dsv4lab.experiments.negative.preflight import expected_kinds
from dsv4lab.experiments.negative.provoking import NO_FAILURE, WAYS
from dsv4lab.experiments.negative.reading import conclude, evidence, published, table
from dsv4lab.experiments.negative.records import AS_EXPECTED, NOT_FAILED, OTHERWISE, Case
from dsv4lab.experiments.negative.stage import NegativeCase
from dsv4lab.lab import Lab
from dsv4lab.report.failures import unplanned
from dsv4lab.server import launcher, preflight
from dsv4lab.server.failures import ServerFailed

__all__ = ["conclude", "evidence", "provoke", "published", "run", "table"]

SETTINGS_IN_THE_ID = {"about", "provoke", "expect", "set", "tokens", "depth"}


def run(lab: Lab) -> list[Case]:
    """Provoke every case, and add the failures of this run that nobody asked for."""
    cases = NegativeCase.every(lab.profile)
    # Mistakes in the settings come before the first restart.
    for problem in expected_kinds(lab.profile):
        raise BadInput(problem.message)
    for case in cases.values():
        lab.at(case.set)

    def place(name: str) -> tuple[bool, int]:
        needs_a_restart = bool(cases[name].set)
        return needs_a_restart, list(WAYS).index(cases[name].provoke)

    provoked = [provoke(lab, name) for name in sorted(cases, key=place)]
    return provoked + cast(list[Case], unplanned(lab.run))


def provoke(lab: Lab, name: str) -> Case:
    """Provoke one case, and return its record. One that this run has settled is not repeated."""
    cases = NegativeCase.every(lab.profile)
    case = cases[name]
    changed = lab.at(case.set, planned=True)
    settings = case.model_dump(include=SETTINGS_IN_THE_ID)
    id = files.digest("case", name, settings, changed.backend.identity.answers)
    if settled := _settled(lab, id):
        record = lab.observe(settled, reused=True)
    else:
        seen = _provoke_anew(changed, case)
        print(f"{name}: {seen['result']} ({seen['diagnosis']['kind']})")
        head = Case(kind="case", id=id, name=name, about=case.about, expected=case.expect)
        record = lab.backend.store({**head, **seen})
    return cast(Case, {**record, "declared": list(cases)})


def _settled(lab: Lab, id: str) -> Case | None:
    """The stored record of a case, if there is no reason to provoke it again."""
    stored: list[Case] = lab.run.records.with_id(id)
    # Someone else's server may have changed since.
    is_same_server = launcher.of(lab.profile).starts_server or lab.evidence.is_read
    if stored and is_same_server and stored[-1]["result"] in (AS_EXPECTED, NOT_FAILED):
        return stored[-1]
    return None


def _provoke_anew(lab: Lab, case: NegativeCase) -> Case:
    problems = preflight.check(lab.profile)
    predicted = dict.fromkeys(problem.kind for problem in problems if problem.level == "error")
    try:
        seen = cast(Case, WAYS[case.provoke](lab, case))
    except ServerFailed as error:
        seen = cast(Case, error.record())
    if case.provoke != "truncated_shard":  # that case tests the preflight, so nothing predicts it
        seen["predicted"] = ", ".join(predicted) or "none"
    seen.setdefault("result", _result(seen["diagnosis"]["kind"], case.expect))
    seen["settings"] = lab.backend.differences
    return seen


def _result(kind: str, expected: str) -> str:
    if kind == expected:
        return AS_EXPECTED
    return NOT_FAILED if kind == NO_FAILURE.kind else OTHERWISE
