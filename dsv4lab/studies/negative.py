"""Failures that the profile declares, provoked for real and captured."""

from __future__ import annotations

from dsv4lab import files
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.files import Json
from dsv4lab.lab import Lab, capture
from dsv4lab.runs import Run
from dsv4lab.serving import preflight
from dsv4lab.serving.diagnosis import Diagnosis
from dsv4lab.serving.launch import ServerFailed
from dsv4lab.studies.provocations import WAYS

AS_EXPECTED, OTHERWISE, NOT_FAILED = "failed as expected", "failed otherwise", "did not fail"
UNPLANNED = "unplanned"


def provoke(lab: Lab, name: str) -> Json:
    """One case's record. A case that has been captured in this run is not provoked again."""
    case = lab.profile.negative_cases[name]
    provoked = lab.at(case.set, planned=True)
    id = files.digest("case", name, case.model_dump(), provoked.target().identity)
    stored = lab.run.records.with_id(id)
    if stored and stored[-1]["diagnosis"]["kind"] != "unknown":  # as a kill from outside leaves it
        lab.observe(stored[-1], True)
        return stored[-1]
    foreseen = [p.kind for p in preflight.check(provoked.profile) if p.level == "error"]
    try:
        seen = WAYS[case.provoke](provoked, case)
    except ServerFailed as error:
        seen = capture(error)
    if case.provoke == "truncated_shard":  # there the preflight is what is put to the test
        foreseen = [seen["diagnosis"]["kind"]]
    seen["predicted"] = ", ".join(dict.fromkeys(foreseen)) or "none"
    kind = seen["diagnosis"]["kind"]
    result = AS_EXPECTED if kind == case.expect else NOT_FAILED if kind == "none" else OTHERWISE
    print(f"{name}: {result} ({kind})")
    head = {"kind": "case", "id": id, "stage": lab.stage, "name": name, "about": case.about}
    return lab.run.records.add(
        head
        | {"expected": case.expect, "result": result, "settings": provoked.differences()}
        | seen
    )


def run(lab: Lab) -> list[Json]:
    """Every case, those that can use the running server first."""
    cases = lab.profile.negative_cases
    for case in cases.values():
        lab.at(case.set)  # a mistake in any case is reported before the first restart
    ways = list(WAYS)
    order = sorted(cases, key=lambda name: (bool(cases[name].set), ways.index(cases[name].provoke)))
    return [*(provoke(lab, name) for name in order), *unplanned(lab.run)]


def unplanned(run: Run) -> list[Json]:
    """The failures that nobody asked for, in the shape of cases. Like ones are counted together."""
    found: dict[str, Json] = {}
    for failure in (f for f in run.records.of("failure") if not f["planned"]):
        key = files.digest(failure["stage"], failure["settings"], failure["diagnosis"]["kind"])
        name = f"{failure['stage']} {len(found) + 1}"
        case = found.setdefault(key, failure | {"name": name, "result": UNPLANNED, "times": 0})
        case["times"] += 1
    return list(found.values())


def figures_text(figures: Json) -> str:
    return ", ".join(f"{name} = {value}" for name, value in figures.items())


def table(cases: list[Json]) -> list[Json]:
    return [
        {
            "case": case["name"],
            "settings": figures_text(case["settings"]),
            "expected": case.get("expected"),
            "preflight": case.get("predicted"),
            "found": case["diagnosis"]["kind"],
            "result": case["result"],
            "figures": figures_text(case["diagnosis"]["figures"]),
        }
        for case in cases
    ]


def evidence(case: Json) -> str:
    found = Diagnosis(**case["diagnosis"])
    parts = [case.get("about"), case["what"], str(found) * (found.kind != "none")]
    if case["excerpt"]:
        parts.append("\n".join([f"The end of logs/{case['log']}:", *case["excerpt"]]))
    return "\n\n".join(part.strip() for part in parts if part)


def _line(case: Json) -> Sentence:
    facts = {"name": case["name"], "kind": case["diagnosis"]["kind"]}
    if case["result"] == UNPLANNED:
        text = "Unplanned, in the stage {stage}: {kind} (times: {times}). {what}"
        return say(
            text, kind=facts["kind"], **{key: case[key] for key in ("stage", "times", "what")}
        )
    if case["result"] == NOT_FAILED:
        return say("{name} did not fail. {what}", name=case["name"], what=case["what"])
    if case["result"] == OTHERWISE:
        text = "{name} failed with {kind}, where {expected} was expected."
        return say(text, expected=case["expected"], **facts)
    if figures := figures_text(case["diagnosis"]["figures"]):
        return say("{name} failed as expected, with {kind}: {figures}.", figures=figures, **facts)
    return say("{name} failed as expected, with {kind}.", **facts)


def conclude(cases: list[Json]) -> Conclusion:
    expected = [case for case in cases if case["result"] == AS_EXPECTED]
    head = say(
        "{count} of {total} declared cases failed as expected.",
        count=len(expected),
        total=sum(case["result"] != UNPLANNED for case in cases),
    )
    return Conclusion([head, *map(_line, expected)], [_line(c) for c in cases if c not in expected])
