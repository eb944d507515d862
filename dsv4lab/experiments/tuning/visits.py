"""One visit to a point: a fresh start, the checks of its answers, and one level of load."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, joined, say, tokens_label
from dsv4lab.experiments import audit, launch, load, needle, rates, stats
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.tuning.stage import TuningSettings
from dsv4lab.lab import Lab
from dsv4lab.server.launch import ServerFailed
from dsv4lab.verdicts import FAILED, PASSED, Check

DEPTHS = (0.0, 0.5)
USUAL_TOKENS = 1024
WORKLOAD = {*load.SHAPE, "output_tokens_at", "rounds", "arrivals", "duration_s"}


@dataclass
class Visit:
    """The level that was measured, or why the point cannot be ranked."""

    level: Json | None = None
    fault: str | None = None
    log: str | None = None
    judged: bool = True  # False if the point showed no fault, and the evidence is too thin to rank


@dataclass
class Audited:
    """What the audit of a point came to."""

    check: Check
    fault: str | None = None  # its first finding
    notes: list[Sentence] = field(default_factory=list)  # what it left out or doubts


def lengths(lab: Lab) -> list[int]:
    """The lengths of the needles that a point must find."""
    shortest = NeedleSettings.of(lab.profile).lengths[:1] or [needle.fitting(lab, USUAL_TOKENS, 0)]
    return TuningSettings.of(lab.profile).lengths or shortest


def _fault(text: str, *, final: bool, judged: bool = True) -> Json:
    """A wrong answer is final. After anything else, the next run of the notebook tries again."""
    return {"fault": text, "final": final, "judged": judged}


def _fault_of(text: str, record: Any) -> Json:
    is_wrong = record["outcome"] == "wrong" or bool(record.get("flaw"))
    return _fault(text, final=is_wrong, judged=is_wrong or server_fault(record))


def _wrong_answer(lab: Lab, turn: int) -> Json | None:
    """Ask the gates of each start, and the needles of the first."""
    for gate in launch.answer_gates(lab):
        if gate["status"] == FAILED:
            text = f"{gate['gate']}: {gate['detail']}"
            last = lab.run.records.of("short")[-1:]
            if last and last[0]["outcome"] != "pass" and last[0]["start"] == lab.endpoint.start:
                return _fault_of(text, last[0])
            return _fault(text, final=False)
    if turn:
        return None
    for tokens, depth in itertools.product(lengths(lab), DEPTHS):
        record = needle.ask(lab, needle.Trial(tokens, depth))
        if not stats.is_right(record):
            said = record["error"] or stats.excerpt(record)
            text = f"needle at {tokens_label(tokens)}: {record['outcome']}, {said}"
            return _fault_of(text, record)
    return None


def _unsound(level: Json) -> Json | None:
    """Why a level of load cannot be ranked. None if its checks pass."""
    found = Conclusion([], checks=load.checks(level))
    if found.verdict == PASSED:
        return None
    if found.verdict != FAILED:
        return _fault(" ".join(found.gaps()), final=False, judged=False)
    return _fault(" ".join(load.findings([level])), final=not level["failed"])


def _under_load(lab: Lab, turn: int, start: str) -> Json:
    settings, lab = TuningSettings.of(lab.profile), lab.at(None)
    lab.labels = lab.labels | {"visit": len(lab.run.records.of("visit"))}  # never an older level
    load.warm_up(lab, settings.streams)
    if settings.rate:
        level = rates.level(lab, settings.rate, turn)
    else:
        level = load.level(lab, settings.streams, turn)
    if fault := _unsound(level):
        return fault
    if lab.endpoint.start != start:
        return _fault("the server was lost on the way", final=False)
    return {"level": level["id"], "fault": None, "final": True}


def visit(lab: Lab, point: str, turn: int) -> Visit:
    """Visit a point. One that is stored needs no start."""
    lab = lab.target({"point": point}, fresh=turn > 0, observe=lambda *_: None)

    def request(endpoint: Endpoint) -> Json:
        head = {"outcome": "done", "log": lab.server().log}
        return head | (_wrong_answer(lab, turn) or _under_load(lab, turn, endpoint.start))

    def level_of(record: Any) -> Json:
        return load.up_to_date(lab, lab.run.records.with_id(record["level"])[-1])

    def is_settled(record: Any) -> bool:
        """An earlier release kept levels that are not sound, and those are measured again."""
        return bool(record["final"] and (record["fault"] or not _unsound(level_of(record))))

    question = {"turn": turn, "lengths": lengths(lab)}
    question |= TuningSettings.of(lab.profile).model_dump(include={"streams", "rate"})
    question |= LoadSettings.of(lab.profile).model_dump(mode="json", include=WORKLOAD)
    try:
        record = lab.measure("visit", question, request, valid=is_settled)
    except ServerFailed as error:
        return Visit(fault=f"{error.diagnosis.kind}: {error.what}")
    if record["fault"]:
        return Visit(fault=record["fault"], judged=record.get("judged", True))
    return Visit(level_of(record), log=record["log"])


def audited(lab: Lab, point: str) -> Audited:
    """Audit a point."""
    name = say("the audit of {name}", name=point)
    try:
        done = audit.examine(lab.target({"point": point}))
    except ServerFailed as error:
        return Audited(Check.fact(name, False), f"{error.diagnosis.kind}: {error.what}")
    found = audit.conclude(done)
    if found.verdict == FAILED:
        first = done.findings[0].line if done.findings else " ".join(found.lines)
        return Audited(Check.fact(name, False), f"audit: {first}")
    if found.verdict == PASSED:
        return Audited(Check.fact(name, True), notes=[*found.warnings, *found.gaps()])
    why = joined(found.gaps() or [say("Run the audit on it.")])
    return Audited(Check.not_made(name, why), notes=found.warnings)
