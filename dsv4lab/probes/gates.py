"""The checks that a fresh server must pass, each only after the one before."""

from __future__ import annotations

from collections.abc import Iterator

from dsv4lab.conclusion import Conclusion, say
from dsv4lab.files import Json
from dsv4lab.probes import prefill, scoring
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.profile.schema import Gates, Needle, Question

NAMES = ("model listed", "short answers", "warm-up")


def run(target: Target, settings: Gates, wording: Needle) -> list[Json]:
    """A row for each gate: passed, failed, or not reached."""
    rows = [{"gate": name, "status": "not reached", "detail": ""} for name in NAMES]
    for row, (passed, detail) in zip(rows, _checks(target, settings, wording), strict=True):
        row.update(status="passed" if passed else "failed", detail=detail)
        if not passed:
            break
    return rows


def _checks(target: Target, settings: Gates, wording: Needle) -> Iterator[tuple[bool, str]]:
    listed = [card["id"] for card in target.endpoint.models()]
    yield target.endpoint.model in listed, "/v1/models answers 200 with the model's name"
    results = [_short(target, settings, question) for question in settings.questions]
    yield (
        all(passed for passed, _ in results),
        " ".join(text for _, text in results) or "none asked",
    )
    warm = prefill.warm_up(target, wording, settings.warmup_tokens)
    yield (
        warm["outcome"] == "pass",
        warm["error"] or f"{warm['prompt_tokens']} tokens in {warm['ttft_s']:.2f} s",
    )


def _short(target: Target, settings: Gates, question: Question) -> tuple[bool, str]:
    def request(endpoint: Endpoint) -> Json:
        reply = endpoint.ask(question.ask, settings.max_tokens)
        return {"outcome": scoring.judge_short(reply, question.expect), **reply.record()}

    answers = []
    for repeat in range(settings.repeats):
        # A gate speaks of this start of the server, so an earlier start's answer is never reused.
        asked = {**question.model_dump(), "repeat": repeat, "gates": target.endpoint.start}
        record = target.measure("short", asked | {"max_tokens": settings.max_tokens}, request)
        if record["outcome"] != "pass":
            got = record["error"] or repr(record["answer"][:200])
            return (
                False,
                f"{question.ask} -> {got} ({record['outcome']}; expected {question.expect}).",
            )
        answers.append(record["answer"].strip())
    distinct = list(dict.fromkeys(answers))
    if len(distinct) > 1:
        return (
            False,
            f"{question.ask} -> unstable: {distinct[0][:100]!r}, then {distinct[1][:100]!r}.",
        )
    return True, f"{question.ask} -> {answers[0][:100]!r}, {len(answers)} times alike."


def conclude(rows: list[Json]) -> Conclusion:
    for row in rows:
        if row["status"] == "failed":
            line = say(
                "The gate '{gate}' failed: {detail}", gate=say(row["gate"]), detail=row["detail"]
            )
            return Conclusion([line], passed=False)
    return Conclusion([say("The server lists its model, answers rightly and stably, and is warm.")])
