"""One visit to a point: a fresh start, the checks of its answers, and one level of load."""

from dataclasses import dataclass
from operator import itemgetter

from dsv4lab.conclusion import Sentence, tokens_label
from dsv4lab.experiments import Endpoint, Json, Lab, audit, launch, load, needle, rates, stats
from dsv4lab.records import UNANSWERED
from dsv4lab.server.launch import ServerFailed

DEPTHS = (0.0, 0.5)
USUAL_TOKENS = 1024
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


def _fault(text: str, answered: bool) -> Json:
    """A wrong answer is final. After no answer, the next run of the notebook tries again."""
    return {"fault": text, "final": answered}


def _wrong_answer(lab: Lab, turn: int) -> Json | None:
    """Ask the gates of each start, and the needles of the first."""
    for gate in launch.answer_gates(lab):
        if gate["status"] == "failed":
            wrong = any(last["outcome"] == "wrong" for last in lab.run.records.of("short")[-1:])
            return _fault(f"{gate['gate']}: {gate['detail']}", wrong)
    trials = [needle.Trial(tokens, depth) for tokens in lengths(lab) for depth in DEPTHS]
    for trial in () if turn else trials:
        if not stats.is_right(record := needle.ask(lab, trial)):
            what = f"needle at {tokens_label(trial.tokens)}: {record['outcome']}"
            said = record["error"] or stats.excerpt(record)
            return _fault(f"{what}, {said}", record["outcome"] not in UNANSWERED)
    return None


def _under_load(lab: Lab, turn: int, start: str) -> Json:
    settings, lab = lab.profile.tuning, lab.at(None)
    lab.labels = lab.labels | {"visit": len(lab.run.records.of("visit"))}  # never an older level
    load.warm_up(lab, settings.streams)
    if settings.rate:
        level = rates.level(lab, settings.rate, turn)
    else:
        level = load.level(lab, settings.streams, turn)
    if load.is_broken([level]):
        return _fault("under load, {flaw}: {text!r}".format_map(level["flaws"][0]), True)
    if level["failed"]:
        return _fault(f"under load, {level['failed']} requests failed: {level['errors'][0]}", False)
    if lab.endpoint.start != start:
        return _fault("the server was lost on the way", False)
    return {"level": level["id"], "fault": None, "final": True}


def visit(lab: Lab, point: str, turn: int) -> Visit:
    """Visit a point. One that is stored needs no start."""
    lab = lab.target({"point": point}, fresh=turn > 0, observe=lambda *_: None)

    def request(endpoint: Endpoint) -> Json:
        head = {"outcome": "done", "log": lab.server().log}
        return head | (_wrong_answer(lab, turn) or _under_load(lab, turn, endpoint.start))

    question = {"turn": turn, "lengths": lengths(lab)}
    question |= lab.profile.tuning.model_dump(include={"streams", "rate"})
    question |= lab.profile.load.model_dump(mode="json", include=WORKLOAD)
    try:
        record = lab.measure("visit", question, request, valid=itemgetter("final"))
    except ServerFailed as error:
        return Visit(fault=f"{error.diagnosis.kind}: {error.what}")
    if record["fault"]:
        return Visit(fault=record["fault"])
    level = lab.run.records.with_id(record["level"])[-1]
    return Visit(load.with_goodput(lab, level), log=record["log"])


def audited(lab: Lab, point: str) -> tuple[str | None, list[Sentence]]:
    """Audit a point. Returns its first finding, and what the audit left out or doubts."""
    try:
        done = audit.examine(lab.target({"point": point}))
    except ServerFailed as error:
        return f"{error.diagnosis.kind}: {error.what}", []
    if done.findings:
        return f"audit: {done.findings[0].line}", []
    return None, audit.conclude(done).warnings
