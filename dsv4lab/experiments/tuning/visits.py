"""One visit to a point: a fresh start, the checks of its answers, and one level of load."""

from dataclasses import dataclass

from dsv4lab.conclusion import tokens_label
from dsv4lab.experiments import Endpoint, Json, Lab, audit, launch, load, needle, rates, stats
from dsv4lab.server.launch import ServerFailed

DEPTHS = (0.0, 0.5)
USUAL_TOKENS = 1024
WARM_UP_TOKENS = 16
WORKLOAD = {*load.SHAPE, "output_tokens_at", "rounds", "arrivals", "duration_s"}


@dataclass
class Visit:
    """The level that was measured, or why the point cannot be ranked."""

    level: Json | None = None
    fault: str | None = None
    log: str | None = None


def lengths(lab: Lab) -> list[int]:
    """The lengths of the needles that a point must find."""
    shortest = lab.profile.needle.lengths[:1] or [needle.fitting(lab, USUAL_TOKENS, 0)]
    return lab.profile.tuning.lengths or shortest


def _wrong_answer(lab: Lab) -> str | None:
    """The gates are asked of each start. A needle is stored, and so is asked at the first."""
    for gate in launch.answer_gates(lab):
        if gate["status"] == "failed":
            return f"{gate['gate']}: {gate['detail']}"
    for trial in (needle.Trial(tokens, depth) for tokens in lengths(lab) for depth in DEPTHS):
        if not stats.is_right(record := needle.ask(lab, trial)):
            said = record["error"] or stats.excerpt(record)
            return f"needle at {tokens_label(trial.tokens)}: {record['outcome']}, {said}"
    return None


def _level(lab: Lab, turn: int) -> Json:
    """Warm up with the same batch, which compiles its kernels, and then measure."""
    settings = lab.profile.tuning
    warming = lab.at({"load": {"output_tokens": WARM_UP_TOKENS, "output_tokens_at": {}}})
    warming.labels = lab.labels | {"warms": lab.endpoint.start}
    load.level(warming, settings.streams, requests=settings.streams)
    if settings.rate:
        return rates.level(lab, settings.rate, turn)
    return load.level(lab, settings.streams, turn)


def _bad_load(level: Json) -> str | None:
    if level["failed"]:
        return f"under load, {level['failed']} requests failed: {level['errors'][0]}"
    if load.is_broken([level]):
        return "under load, {flaw}: {text!r}".format_map(level["flaws"][0])
    return None


def visit(lab: Lab, point: str, turn: int) -> Visit:
    """Visit a point. One that is stored needs no start."""
    lab = lab.target({"point": point}, fresh=turn > 0, observe=lambda *_: None)

    def request(endpoint: Endpoint) -> Json:
        found: Json = {"outcome": "done", "log": lab.server().log}
        if fault := _wrong_answer(lab):
            return found | {"fault": fault}
        level = _level(lab, turn)
        lost = None if lab.endpoint.start == endpoint.start else "the server was lost on the way"
        return found | {"level": level["id"], "fault": lost or _bad_load(level)}

    question = {"turn": turn, "lengths": lengths(lab)}
    question |= lab.profile.tuning.model_dump(include={"streams", "rate"})
    question |= lab.profile.load.model_dump(mode="json", include=WORKLOAD)
    try:
        record = lab.measure("visit", question, request)
    except ServerFailed as error:
        return Visit(fault=f"{error.diagnosis.kind}: {error.what}")
    stored = lab.run.records.with_id(record.get("level", ""))
    return Visit(
        load.with_goodput(lab, stored[-1]) if stored else None, record["fault"], record["log"]
    )


def audited(lab: Lab, point: str) -> str | None:
    """Audit a point, and return its first finding."""
    try:
        findings = audit.examine(lab.target({"point": point})).findings
    except ServerFailed as error:
        return f"{error.diagnosis.kind}: {error.what}"
    return f"audit: {findings[0].line}" if findings else None
