"""What the cases show: their table, each one's evidence, and the verdict."""

from typing import cast

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.experiments.negative.records import (
    AS_EXPECTED,
    NOT_FAILED,
    NOT_PROVOKED,
    OTHERWISE,
    Case,
)
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.report.failures import UNPLANNED
from dsv4lab.server.failures import failure
from dsv4lab.tools.diagnosis import KINDS, Diagnosis
from dsv4lab.verdicts import Check

# Every sound stack has these failures, since they are refusals of what cannot work.
GUARDS = ("prompt_too_long", "weights_corrupt", "weights_missing")
REFUSALS = ("prompt_too_long", "request_refused")


def table(cases: list[Case]) -> Frame:
    return to_frame(
        {
            "case": case["name"],
            "settings": _listed(case["settings"]),
            "expected": case.get("expected"),
            "preflight": case.get("predicted"),
            "found": _kind(case),
            "result": case["result"],
            "figures": _listed(case["diagnosis"]["figures"]),
        }
        for case in cases
    )


def evidence(case: Case) -> str:
    """What happened in one case, its diagnosis and the end of its log, as text."""
    parts = [case.get("about"), case["what"]]
    if _kind(case) != "none":
        parts.append(str(Diagnosis(**case["diagnosis"])))
    if case["excerpt"]:
        parts.append("\n".join([f"The end of logs/{case['log']}:", *case["excerpt"]]))
    return "\n\n".join(part.strip() for part in parts if part)


def conclude(cases: list[Case]) -> Conclusion:
    """Give the verdict. A case that the profile declares, and that is not here, is not judged."""
    provoked = [case for case in cases if case["result"] != UNPLANNED]
    as_expected = [case for case in cases if case["result"] == AS_EXPECTED]
    others = [case for case in cases if case["result"] != AS_EXPECTED]
    provoked_names = [case["name"] for case in provoked]
    declared_names = [name for case in provoked for name in case.get("declared", ())]
    names = list(dict.fromkeys(provoked_names + declared_names))

    checks = [_check(case) for case in provoked]
    not_run = [name for name in names if name not in provoked_names]
    if not names:
        not_run = [say("the cases")]
    checks += [Check.not_made(name, say("`negative.run` provokes every case.")) for name in not_run]
    score = say(
        "{count} of {total} declared cases failed as expected.",
        count=len(as_expected),
        total=len(names),
    )
    lines = [score, *map(_line, as_expected)]
    conclusion = Conclusion(lines, [_line(case) for case in others], checks=checks)
    if as_expected:
        headline = say("Provoked on purpose: {kinds}.", kinds=_kinds(as_expected))
        conclusion.headlines.append(("Failures", headline))
    return conclusion


def published(lab: Lab, study: Json) -> Conclusion | None:
    """Show the failures of a published study. Its author met them, and declared nothing."""
    if "negative_cases" not in study:
        return None
    cases = [_published_case(entry) for entry in study["negative_cases"]]
    lab.table("cases", "Cases", table(cases)[["case", "settings", "found", "figures"]])
    lines = [
        say("{name}: {cause}", name=case["name"], cause=say(KINDS[case["expected"]].cause))
        for case in cases
    ]
    conclusion = Conclusion(lines, checks=conclude(cases).checks)
    if cases:
        headline = say("The study reports: {kinds}.", kinds=_kinds(cases))
        conclusion.headlines.append(("Failures", headline))
    return conclusion


def _published_case(entry: Json) -> Case:
    case = cast(Case, failure("", Diagnosis(entry["kind"], entry.get("figures", {}))))
    case["name"] = entry["name"]
    case["settings"] = entry.get("settings", {})
    case["expected"] = entry["kind"]
    case["result"] = AS_EXPECTED
    return case


def _check(case: Case) -> Check:
    """Judge one case. A server that lacks another server's fault neither passes nor fails it."""
    name = case["name"]
    result = case["result"]
    if result == AS_EXPECTED:
        return Check.fact(name, True)
    if result == NOT_FAILED and case["expected"] not in GUARDS:
        return Check.not_offered(name, say("This server does not have that failure."))
    has_broken_unchanged = result == OTHERWISE and not case["settings"]
    if result == NOT_FAILED or (has_broken_unchanged and _kind(case) not in REFUSALS):
        return Check.fact(name, False)
    why = say("Its failure was not shown. Change the case, or what it expects.")
    return Check.not_made(name, why)


def _line(case: Case) -> Sentence:
    name = case["name"]
    kind = _kind(case)
    if case["result"] == UNPLANNED:
        return say(
            "Unplanned, in the stage {stage}: {kind} (times: {times}). {what}",
            stage=case["stage"],
            kind=kind,
            times=case["times"],
            what=case["what"],
        )
    if case["result"] == NOT_FAILED:
        return say("{name} did not fail. {what}", name=name, what=case["what"])
    if case["result"] == NOT_PROVOKED:
        return say("{name} was not provoked. {what}", name=name, what=case["what"])
    if case["result"] == OTHERWISE:
        return say(
            "{name} failed with {kind}, where {expected} was expected.",
            name=name,
            kind=kind,
            expected=case["expected"],
        )
    if figures := _listed(case["diagnosis"]["figures"]):
        return say(
            "{name} failed as expected, with {kind}: {figures}.",
            name=name,
            kind=kind,
            figures=figures,
        )
    return say("{name} failed as expected, with {kind}.", name=name, kind=kind)


def _kind(case: Case) -> str:
    return str(case["diagnosis"]["kind"])


def _kinds(cases: list[Case]) -> str:
    return ", ".join(dict.fromkeys(map(_kind, cases)))


def _listed(values: Json) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())
