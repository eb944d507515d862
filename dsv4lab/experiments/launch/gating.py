"""The gates: quick checks that a server must pass before anything is measured on it."""

import re
from pathlib import Path
from typing import Literal, TypedDict

from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.conclusion import Conclusion, Sentence, as_sentence, clip, say
from dsv4lab.experiments import prefill
from dsv4lab.experiments.launch.stage import GateSettings, Question
from dsv4lab.frames import Rows, to_rows
from dsv4lab.lab import Lab
from dsv4lab.runs.records import Request
from dsv4lab.server import launcher
from dsv4lab.tools.diagnosis import logs
from dsv4lab.verdicts import PASSED, Check

# "not asked": the profile has no question. "not reached": an earlier gate failed.
Status = Literal["passed", "failed", "not asked", "not reached"]

# The gates' names, as runs store them
MILESTONES = "milestones"
MODEL_LISTED = "model listed"
SHORT_ANSWERS = "short answers"
WARM_UP = "warm-up"


class Gate(TypedDict):
    gate: str
    status: Status
    detail: str  # what was seen


def read_milestones(lab: Lab) -> list[Gate]:
    """The gate of the lines that the profile requires in the log. Empty if it requires none."""
    required = lab.profile.engine.milestones
    if not (required and launcher.of(lab.profile).starts_server):
        return []
    if missing := logs.first_missing(Path(lab.server().log), required):
        return [_gate(MILESTONES, False, f"The log has no '{missing}' in its turn.")]
    return [_gate(MILESTONES, True, f"All {len(required)} are in the log, in order.")]


def ask_server(lab: Lab) -> list[Gate]:
    """Run the gates that ask the server, in turn. After one fails, the rest are not reached."""
    gates: list[Gate] = []
    for name, run in SERVER_GATES.items():
        if any(gate["status"] == "failed" for gate in gates):
            gates.append(Gate(gate=name, status="not reached", detail=""))
        else:
            gates.append(run(lab))
    return gates


def _gate(name: str, passed: bool, detail: str) -> Gate:
    return Gate(gate=name, status="passed" if passed else "failed", detail=detail)


def _model_listed(lab: Lab) -> Gate:
    listed = [card["id"] for card in lab.endpoint.models()]
    detail = "/v1/models answers 200 with the model's name"
    return _gate(MODEL_LISTED, lab.endpoint.model in listed, detail)


def _short_answers(lab: Lab) -> Gate:
    questions = GateSettings.of(lab.profile).questions
    if not questions:
        return Gate(gate=SHORT_ANSWERS, status="not asked", detail="")
    results = [_ask_repeatedly(lab, question) for question in questions]
    all_passed = all(passed for passed, _ in results)
    return _gate(SHORT_ANSWERS, all_passed, " ".join(detail for _, detail in results))


def _warm_up(lab: Lab) -> Gate:
    record = prefill.warm_up(lab, GateSettings.of(lab.profile).warmup_tokens)
    detail = record["error"] or f"{record['prompt_tokens']} tokens in {record['ttft_s']:.2f} s"
    return _gate(WARM_UP, record["outcome"] == "pass", detail)


SERVER_GATES = {MODEL_LISTED: _model_listed, SHORT_ANSWERS: _short_answers, WARM_UP: _warm_up}


def _ask_repeatedly(lab: Lab, question: Question) -> tuple[bool, str]:
    """Whether a question gets the same right answer each time, and what the answers were."""
    settings = GateSettings.of(lab.profile)

    def request(endpoint: Endpoint) -> Json:
        return ask_short(lab, endpoint, question, settings.max_tokens)

    answers = []
    for repeat in range(settings.repeats):
        asked = {
            "ask": question.ask,
            "expect": question.expect,
            "repeat": repeat,
            "gates": lab.endpoint.start,  # so the answer of an earlier start is never reused
            "max_tokens": settings.max_tokens,
        }
        record: Request = lab.measure("short", asked, request)
        if record["outcome"] != "pass":
            return False, _describe_failure(question, record)
        answers.append(record["answer"].strip())

    first, *others = (clip(answer, 100) for answer in dict.fromkeys(answers))
    if others:
        return False, f"{question.ask} -> unstable: {first!r}, then {others[0]!r}."
    return True, f"{question.ask} -> {first!r}, {len(answers)} times alike."


def _describe_failure(question: Question, record: Request) -> str:
    answer = record["error"] or repr(clip(record["answer"], 200))
    why: str = record["outcome"]
    if "flaw" in record:
        why += f", with {record['flaw']}"
    return f"{question.ask} -> {answer} ({why}; expected {question.expect})."


def ask_short(lab: Lab, endpoint: Endpoint, question: Question, max_tokens: int) -> Json:
    """Ask and judge a short question. The answer must hold what is expected, and not be garbled."""
    reply = endpoint.ask(question.ask, max_tokens)
    reply = reply.inspected(
        f"{question.ask} {question.expect}", lab.strength, copies=question.expect in question.ask
    )
    if reply.garbled:
        return reply.record("wrong")
    if holds(reply.text, question.expect):
        return reply.record("pass")
    return reply.record("cut_off" if reply.finish_reason == "length" else "wrong")


def holds(answer: str, expected: str) -> bool:
    as_a_whole_word = rf"(?<![A-Za-z0-9]){re.escape(expected)}(?![A-Za-z0-9]|[.,]\d)"
    return bool(re.search(as_a_whole_word, answer, re.IGNORECASE))


# The conclusion


def conclude(gates: Rows) -> Conclusion:
    """Sum up the gates. Each is a check, and one that was not run is not judged."""
    rows: list[Gate] = to_rows(gates)
    statuses: dict[str, Status] = dict.fromkeys(SERVER_GATES, "not reached")
    statuses.update((row["gate"], row["status"]) for row in rows)
    conclusion = Conclusion(
        [],
        badges=[{"name": row["gate"], "status": row["status"]} for row in rows],
        checks=[_check(name, status) for name, status in statuses.items()],
    )

    failed = [row for row in rows if row["status"] == "failed"]
    if failed:
        conclusion.lines.append(
            say(
                "The gate '{gate}' failed: {detail}",
                gate=_label(failed[0]["gate"]),
                detail=failed[0]["detail"],
            )
        )
    if set(statuses.values()) == {"passed"}:
        conclusion.lines.append(
            say("The server lists its model, answers rightly and stably, and is warm.")
        )
    elif conclusion.verdict == PASSED:
        conclusion.lines.append(say("The server lists its model, and is warm."))
    return conclusion


def _check(name: str, status: Status) -> Check:
    if status in ("passed", "failed"):
        return Check.fact(_label(name), status == "passed")
    if status == "not asked":
        return Check.not_offered(_label(name), say("gates.questions is empty."))
    return Check.not_made(_label(name), say("Not every gate was run."))


def _label(name: str) -> Sentence:
    """A gate's name in words that the report can translate."""
    labels = {
        MILESTONES: say("milestones"),
        MODEL_LISTED: say("model listed"),
        SHORT_ANSWERS: say("short answers"),
        WARM_UP: say("warm-up"),
    }
    return labels.get(name) or as_sentence(name)
