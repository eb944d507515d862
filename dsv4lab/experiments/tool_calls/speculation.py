"""The same greedy requests with and without speculative decoding. It must change no outcome."""

from dsv4lab.base.files import Json
from dsv4lab.client import prompts, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, say, tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments import launch, needle
from dsv4lab.experiments.launch.stage import GateSettings, Question
from dsv4lab.experiments.tool_calls.stage import ToolCallSettings
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile.flags import speculation
from dsv4lab.runs.records import UNANSWERED
from dsv4lab.verdicts import Check

COPY_TOKENS = 96
CITED = ("id", "start", "outcome", "http_status")  # what a row keeps of its two records


def _answer(lab: Lab, question: Question, limit: int) -> Json:
    def request(endpoint: Endpoint) -> Json:
        with traffic.watching(endpoint) as seen:
            record = launch.ask_short(lab, endpoint, question, limit)
        return record | {"draft_acceptance": seen["draft_acceptance"]}

    return dict(lab.measure("short", question.model_dump() | {"max_tokens": limit}, request))


def _side(lab: Lab) -> Json:
    """Ask one server every request, and return the records by name."""
    gates, lengths = (
        GateSettings.of(lab.profile),
        ToolCallSettings.of(lab.profile).speculation_lengths,
    )
    found: Json = {}
    grid = {"lengths": lengths, "repeats": 1, "compare_cached": True}
    for t in needle.grid(lab.at({"needle": grid})) if lengths else ():
        found[f"needle {tokens_label(t['target_tokens'])} at {t['depth']:.0%}, {t['cache']}"] = t
    for question in gates.questions:
        found[question.ask] = _answer(lab, question, gates.max_tokens)
    # Copying is where drafts are accepted most, and so where a faulty verification shows.
    text = prompts.generated_filler("en", 0)
    passage = text.piece(0, text.sentence_start(300, 100)).strip()
    opening = " ".join(passage.split()[:4])
    copy = Question(ask=f"Repeat this text exactly:\n{passage}", expect=opening)
    return found | {"copy a passage": _answer(lab, copy, COPY_TOKENS)}


def compare(lab: Lab) -> Frame:
    """Ask the same requests with and without speculation. It costs two restarts of the server."""
    toggle = ToolCallSettings.of(lab.profile).speculation_toggle
    if not toggle or not lab.profile.launches:
        return to_frame([])
    labs = {bool(speculation(each.profile.engine.flags)): each for each in (lab, lab.at(toggle))}
    if len(labs) < 2:
        flag = "engine.flags.speculative-config"
        raise BadInput(f"tool_calls.speculation_toggle must add or remove {flag}.")
    sides, rows = {drafts: _side(each) for drafts, each in labs.items()}, []
    for name, plain in sides[False].items():
        if drafted := sides[True].get(name):
            row = {"request": name, "without": plain["outcome"], "with": drafted["outcome"]}
            row["same_text"] = plain["answer"] == drafted["answer"]
            row["flaw"] = plain.get("flaw") or drafted.get("flaw")
            row["draft_acceptance"] = drafted.get("draft_acceptance")
            row |= {"without_s": plain["seconds"], "with_s": drafted["seconds"]}
            row["stand_in"] = lab.strength == "weak"
            row["records"] = [{key: r.get(key) for key in CITED} for r in (plain, drafted)]
            rows.append(row)
    return to_frame(rows)


def listing(compared: Frame) -> Frame:
    """The comparison without the columns that only `conclude` reads."""
    return compared.drop(columns=["stand_in", "records"], errors="ignore")


def _is_changed(row: Json) -> bool:
    return row["without"] == "pass" and row["with"] in ("wrong", "cut_off")


def _check(row: Json) -> Check:
    """Judge one request. A stand-in may get it wrong both ways, and another model may not."""
    records = row["records"]
    fault = bool(row["flaw"] or _is_changed(row) or any(map(server_fault, records)))
    missing = ""
    if {row["without"], row["with"]} & {"truncated", *UNANSWERED}:
        missing = say("The server refused or truncated the request. Mend the cause.")
    elif row["without"] != "pass" and not row["stand_in"]:
        missing = say("It is not right without speculation either. Mend that first.")
    name = say("with and without speculation: {request}", request=row["request"])
    return Check.on(name, records, planned=1, judged=int(not missing), fault=fault, missing=missing)


def _ran(rows: list[Json]) -> Check:
    """Whether speculation ran. If no draft was accepted, both servers decoded alike."""
    name = say("that speculation ran")
    if any(row["draft_acceptance"] for row in rows):
        return Check.fact(name, True)
    return Check.not_made(
        name,
        say(
            "/metrics showed no accepted draft. Check the drafter, and leave disable-log-stats out."
        ),
    )


def conclude(compared: Rows) -> Conclusion:
    """Judge each request. With no rows, the profile did not ask for this comparison."""
    if not (rows := to_rows(compared)):
        return Conclusion([])
    outcomes = sum(row["with"] == row["without"] for row in rows)
    lines = [
        say(
            "With and without speculation, of {count} requests {outcomes} had the same "
            "outcome and {texts} the same text.",
            count=len(rows),
            outcomes=outcomes,
            texts=sum(r["same_text"] for r in rows),
        )
    ]
    if changed := "; ".join(row["request"] for row in rows if _is_changed(row)):
        lines.append(say("These pass only without speculation: {requests}.", requests=changed))
    if garbled := "; ".join(row["request"] for row in rows if row["flaw"]):
        lines.append(say("These got a garbled reply: {requests}.", requests=garbled))
    if lost := "; ".join(r["request"] for r in rows if any(map(server_fault, r["records"]))):
        lines.append(say("These got no answer: {requests}.", requests=lost))
    return Conclusion(lines, checks=[*map(_check, rows), _ran(rows)])
