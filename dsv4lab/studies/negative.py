"""Failures that the profile declares, provoked for real and captured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict

from dsv4lab import files
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.lab import Lab, capture
from dsv4lab.probes import filler, needle
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.profile.schema import NegativeCase
from dsv4lab.serving import diagnosis
from dsv4lab.serving.diagnosis import Diagnosis
from dsv4lab.serving.launch import ServerFailed

AS_EXPECTED, OTHERWISE, NOT_FAILED = "failed as expected", "failed otherwise", "did not fail"
NO_FAILURE = Diagnosis("none")


def _seen(what: str, found: Diagnosis) -> Json:
    return {"what": what, "diagnosis": asdict(found), "excerpt": [], "log": None}


def _launch(lab: Lab, case: NegativeCase) -> Json:
    lab.target().connect()
    return _seen("The server started, and generated a token.", NO_FAILURE)


def _long_prompt(lab: Lab, case: NegativeCase) -> Json:
    def request(endpoint: Endpoint) -> Json:
        if not (case.tokens or endpoint.max_model_len):
            raise BadInput("The server does not state its limit, so the case needs `tokens`.")
        # No word is less than a token, so this many words are over the limit with any tokenizer.
        count = case.tokens or (endpoint.max_model_len or 0) + 1
        words = filler.generated("en", 0).deck.decode().split()
        reply = endpoint.ask(" ".join(words[i % len(words)] for i in range(count)), 1)
        return {"outcome": reply.failure or "pass", **reply.record()}

    record = lab.target().measure("long_prompt", {"words": case.tokens}, request)
    if record["outcome"] == "pass":
        return _seen(f"The server accepted {record['prompt_tokens']} tokens.", NO_FAILURE)
    what = f"HTTP {record['http_status']}" if record["http_status"] else "No answer"
    return _seen(f"{what}: {record['error']}", diagnosis.diagnose_text(record["error"]))


def _needle(lab: Lab, case: NegativeCase) -> Json:
    trial = needle.Trial(case.tokens or 0, case.depth)
    record = needle.ask(lab.target(), lab.profile.needle, trial)
    if record["error"]:
        return _seen(f"No answer: {record['error']}", diagnosis.diagnose_text(record["error"]))
    what = (
        f"HTTP {record['http_status']}: the key was {record['key']}, "
        f"and it answered {record['answer'][:200]!r}."
    )
    if record["outcome"] != "wrong":
        return _seen(what, NO_FAILURE)
    figures = {name: record[name] for name in ("http_status", "prompt_tokens", "seconds")}
    fix = "Nothing in the status or the log shows this. Test needles at the length you will serve."
    return _seen(what, Diagnosis("wrong_answer", figures, [], fix))


PROVOKE: dict[str, Callable[[Lab, NegativeCase], Json]] = {
    "launch": _launch,
    "long_prompt": _long_prompt,
    "needle": _needle,
}


def provoke(lab: Lab, name: str) -> Json:
    """One case's record. A case that has been captured in this run is not provoked again."""
    case = lab.profile.negative_cases[name]
    provoked = lab.at(case.set, planned=True)
    id = files.digest("case", name, case.model_dump(), provoked.target().identity)
    if stored := lab.run.records.with_id(id):
        lab.observe(stored[-1], True)
        return stored[-1]
    try:
        seen = PROVOKE[case.provoke](provoked, case)
    except ServerFailed as error:
        seen = capture(error)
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
    order = sorted(cases, key=lambda name: (bool(cases[name].set), cases[name].provoke == "launch"))
    return [provoke(lab, name) for name in order]


def figures_text(figures: Json) -> str:
    return ", ".join(f"{name} = {value}" for name, value in figures.items())


def table(cases: list[Json]) -> list[Json]:
    return [
        {
            "case": case["name"],
            "settings": figures_text(case["settings"]),
            "expected": case["expected"],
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
        total=len(cases),
    )
    return Conclusion([head, *map(_line, expected)], [_line(c) for c in cases if c not in expected])
