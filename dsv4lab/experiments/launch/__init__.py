"""A launch: what is known before it, what its log says, and the gates that the server must pass."""

import re
from collections.abc import Iterator
from pathlib import Path

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.conclusion import Conclusion, clip, say, tokens_label
from dsv4lab.display import Figure
from dsv4lab.experiments import prefill
from dsv4lab.experiments.launch.stage import GateSettings, Question
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.server import engines, kv_budget, preflight
from dsv4lab.tools import diagnosis
from dsv4lab.tools import kv_plan as kv
from dsv4lab.tools.diagnosis import logs
from dsv4lab.verdicts import PASSED, Check

GATES = ("model listed", "short answers", "warm-up")


def problems(profile: Profile) -> Frame:
    """What the preflight finds wrong with the profile."""
    return to_frame(map(vars, preflight.check(profile)), "level", "message")


def kv_plan(profile: Profile) -> kv.Plan | None:
    """Print the KV plan and return it. None where there is no rule for the model or the engine."""
    try:
        found = kv_budget.budget_of(profile)
    except kv.NoRule as error:
        print(error if engines.is_vllm(profile) else "The KV plan is for a vLLM that we launch.")
        return None
    origin = f"that of {found.origin}" if found.origin else "known only after a first launch"
    print(*found.plan.sentences(), f"The memory is {origin}.", sep="\n")
    return found.plan


@display.drawing
def kv_figure(plan: kv.Plan | None) -> Figure | None:
    """Draw the KV cache that a launch needs, against max-num-batched-tokens."""
    if plan is None:
        return None
    figure, (axes,) = display.panels(1, 6)
    top = max(32768, 2 * plan.batched_tokens)
    ticks = [2**power for power in range(9, top.bit_length())]
    batches = sorted({round(512 * (top / 512) ** (step / 60)) for step in range(61)})
    needed_gib = [plan.needed_bytes(batched=n) / kv.GIB for n in batches]
    own_gib = plan.needed_bytes() / kv.GIB
    axes.plot(batches, needed_gib, color=display.BLUE, label="needed")
    axes.plot(plan.batched_tokens, own_gib, "o", color=display.BLUE, label="these flags")
    if plan.kv_bytes is not None:
        usable_gib = max(plan.usable_bytes, 0) / kv.GIB
        axes.axhline(usable_gib, color=display.RED, ls="--", label="available")
    display.log_x(axes, ticks, [tokens_label(tick) for tick in ticks])
    axes.set(xlabel="max-num-batched-tokens", ylabel="KV cache in GiB")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.set_title(f"Computed for one request of {tokens_label(plan.length)} tokens", fontsize=10)
    axes.legend(fontsize=8)
    return figure


def startup_figures(lab: Lab) -> Frame:
    """The start-up figures in the running server's log."""
    paths = [Path(lab.server().log)] if lab.profile.launches else []
    return to_frame(diagnosis.diagnose_file(log).figures for log in paths)


def milestones(lab: Lab) -> list[Json]:
    """Check that the log has the lines that the profile requires. Returns one row, or none."""
    required = lab.profile.engine.milestones
    if not (required and lab.profile.launches):
        return []
    missing = logs.first_missing(Path(lab.server().log), required)
    detail = f"All {len(required)} are in the log, in order."
    detail = f"The log has no '{missing}' in its turn." if missing else detail
    return [{"gate": "milestones", "status": "failed" if missing else "passed", "detail": detail}]


def ask_short(lab: Lab, endpoint: Endpoint, question: Question, max_tokens: int) -> Json:
    """Ask and judge a short question. The answer must hold what is expected, and be in form."""
    given, copies = f"{question.ask} {question.expect}", question.expect in question.ask
    reply = endpoint.ask(question.ask, max_tokens).inspected(given, lab.strength, copies=copies)
    alone = rf"(?<![A-Za-z0-9]){re.escape(question.expect)}(?![A-Za-z0-9]|[.,]\d)"
    if reply.garbled:
        return reply.record("wrong")
    if re.search(alone, reply.text, re.IGNORECASE):
        return reply.record("pass")
    return reply.record("cut_off" if reply.finish_reason == "length" else "wrong")


def gates(lab: Lab) -> Frame:
    """Run every gate: first the log's milestones, and then the server's answers."""
    return to_frame([*milestones(lab), *answer_gates(lab)])


def answer_gates(lab: Lab) -> list[Json]:
    """Run the gates that ask the server. After one fails, the rest are "not reached"."""
    rows = [{"gate": name, "status": "not reached", "detail": ""} for name in GATES]
    for row, (passed, detail) in zip(rows, _checks(lab), strict=True):
        status = "not asked" if passed is None else "passed" if passed else "failed"
        row.update(status=status, detail=detail)
        if status == "failed":
            break
    return rows


def _checks(lab: Lab) -> Iterator[tuple[bool | None, str]]:
    listed = [card["id"] for card in lab.endpoint.models()]
    yield lab.endpoint.model in listed, "/v1/models answers 200 with the model's name"
    results = [_short(lab, question) for question in GateSettings.of(lab.profile).questions]
    yield all(ok for ok, _ in results) if results else None, " ".join(text for _, text in results)
    warm = prefill.warm_up(lab, GateSettings.of(lab.profile).warmup_tokens)
    detail = warm["error"] or f"{warm['prompt_tokens']} tokens in {warm['ttft_s']:.2f} s"
    yield warm["outcome"] == "pass", detail


def _short(lab: Lab, question: Question) -> tuple[bool, str]:
    settings, answers = GateSettings.of(lab.profile), []

    def request(endpoint: Endpoint) -> Json:
        return ask_short(lab, endpoint, question, settings.max_tokens)

    for repeat in range(settings.repeats):
        # A gate speaks of this start of the server, so an earlier start's answer is never reused.
        asked = {**question.model_dump(), "repeat": repeat, "gates": lab.endpoint.start}
        record = lab.measure("short", asked | {"max_tokens": settings.max_tokens}, request)
        if (outcome := record["outcome"]) != "pass":
            got = record["error"] or repr(clip(record["answer"], 200))
            why = f"{outcome}, with {record['flaw']}" if "flaw" in record else outcome
            return False, f"{question.ask} -> {got} ({why}; expected {question.expect})."
        answers.append(record["answer"].strip())
    first, *others = (clip(answer, 100) for answer in dict.fromkeys(answers))
    if others:
        return False, f"{question.ask} -> unstable: {first!r}, then {others[0]!r}."
    return True, f"{question.ask} -> {first!r}, {len(answers)} times alike."


def conclude(gates: Rows) -> Conclusion:
    """Sum up the gates. Each is a check, and one that was not run is not judged."""
    rows = to_rows(gates)
    statuses = dict.fromkeys(GATES, "not reached") | {row["gate"]: row["status"] for row in rows}
    badges = [{"name": row["gate"], "status": row["status"]} for row in rows]
    found = Conclusion([], badges=badges)
    failed = [row for row in rows if row["status"] == "failed"]
    for gate, status in statuses.items():
        if status in ("passed", "failed"):
            found.checks.append(Check.fact(say(gate), status == "passed"))
        elif status == "not asked":
            found.checks.append(Check.not_offered(say(gate), say("gates.questions is empty.")))
        else:
            found.checks.append(Check.not_made(say(gate), say("Not every gate was run.")))
    for row in failed[:1]:
        found.lines.append(
            say("The gate '{gate}' failed: {detail}", gate=say(row["gate"]), detail=row["detail"])
        )
    if set(statuses.values()) == {"passed"}:
        found.lines.append(
            say("The server lists its model, answers rightly and stably, and is warm.")
        )
    elif found.verdict == PASSED:
        found.lines.append(say("The server lists its model, and is warm."))
    return found


def published(lab: Lab, study: Json) -> Conclusion | None:
    startup = study.get("startup", [])
    flags = [{"flag": flag, "value": value} for flag, value in study.get("flags", {}).items()]
    lab.table("startup", "Start-up figures", startup)
    lab.table("flags", "Main flags", flags)
    if not (checks := study.get("gates")):
        line = say("The study reports a healthy start with these figures.")
        return Conclusion([line] if startup else []) if startup or flags else None
    lab.table("gates", "Gates", checks)
    right = {check["check"]: check["outcome"] == "pass" for check in checks}
    badges = [{"name": name, "status": "passed" if ok else "failed"} for name, ok in right.items()]
    line = say("{passed} of {total} checks passed.", passed=sum(right.values()), total=len(right))
    return Conclusion([line], badges=badges)
