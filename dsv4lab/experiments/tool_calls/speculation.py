"""The same greedy requests with and without speculative decoding, which must change no outcome.

    compared = speculation.compare(lab)  # a row for each needle, each gate's question and one copy
    lab.conclude(speculation.conclude(compared))

The profile's `tool_calls.speculation_toggle` says how to turn speculation on or off.
"""

from typing import TypedDict

from dsv4lab.base.files import Json
from dsv4lab.client import metrics, prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, say, tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments.launch import gating
from dsv4lab.experiments.launch.stage import GateSettings, Question
from dsv4lab.experiments.needle import asking as needles
from dsv4lab.experiments.tool_calls.stage import ToolCallSettings
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile.flags import speculation
from dsv4lab.runs.records import UNANSWERED, Request
from dsv4lab.server import launcher
from dsv4lab.verdicts import Check

COPY_TOKENS = 96

# One request, asked both ways. "with" is a keyword, so this cannot be written as a class.
Pair = TypedDict(
    "Pair",
    {
        "request": str,
        "without": str,  # its outcome without speculation
        "with": str,
        "same_text": bool,
        "flaw": str | None,
        "draft_acceptance": object,  # a share, where it was watched
        "without_s": float,
        "with_s": float,
        "stand_in": bool,
        "records": list[Request],  # of both, only the keys that a check needs
    },
)


def compare(lab: Lab) -> Frame:
    """Ask the same requests with and without speculation. It costs two restarts of the server."""
    toggle = ToolCallSettings.of(lab.profile).speculation_toggle
    if not toggle or not launcher.of(lab.profile).starts_server:
        return to_frame([])
    toggled = lab.at(toggle)
    if _speculates(lab) == _speculates(toggled):
        raise BadInput(
            "tool_calls.speculation_toggle must add or remove engine.flags.speculative-config."
        )
    as_it_is = _ask_all(lab)  # first, since its server may be running
    as_toggled = _ask_all(toggled)
    plain, drafted = (as_toggled, as_it_is) if _speculates(lab) else (as_it_is, as_toggled)
    names = [name for name in plain if name in drafted]
    return to_frame(_pair(lab, name, plain[name], drafted[name]) for name in names)


def listing(compared: Frame) -> Frame:
    """The comparison without the columns that only `conclude` reads."""
    return compared.drop(columns=["stand_in", "records"], errors="ignore")


def _speculates(lab: Lab) -> bool:
    return bool(speculation(lab.profile.engine.flags))


def _ask_all(lab: Lab) -> dict[str, Request]:
    """Ask one server every request, and return the records by name."""
    records: dict[str, Request] = {}
    if lengths := ToolCallSettings.of(lab.profile).speculation_lengths:
        grid = {"lengths": lengths, "repeats": 1, "compare_cached": True}
        for trial in needles.ask_planned(lab.at({"needle": grid})):
            length = tokens_label(trial["target_tokens"])
            records[f"needle {length} at {trial['depth']:.0%}, {trial['cache']}"] = trial
    gates = GateSettings.of(lab.profile)
    for question in gates.questions:
        records[question.ask] = _ask_short(lab, question, gates.max_tokens)
    records["copy a passage"] = _ask_short(lab, _copying_question(), COPY_TOKENS)
    return records


def _copying_question() -> Question:
    """Copying is where drafts are accepted most, and so where a faulty verification shows."""
    filler = prompts.generated_filler("en", 0)
    passage = filler.piece(0, filler.sentence_start(300, 100)).strip()
    opening = " ".join(passage.split()[:4])
    return Question(ask=f"Repeat this text exactly:\n{passage}", expect=opening)


def _ask_short(lab: Lab, question: Question, max_tokens: int) -> Request:
    def request(endpoint: Endpoint) -> Json:
        with metrics.watching(endpoint) as server_figures:
            result = gating.ask_short(lab, endpoint, question, max_tokens)
        return result | {"draft_acceptance": server_figures["draft_acceptance"]}

    asked = {"ask": question.ask, "expect": question.expect, "max_tokens": max_tokens}
    record: Request = lab.measure("short", asked, request)
    return record


def _pair(lab: Lab, name: str, plain: Request, drafted: Request) -> Pair:
    return {
        "request": name,
        "without": plain["outcome"],
        "with": drafted["outcome"],
        "same_text": plain["answer"] == drafted["answer"],
        "flaw": plain.get("flaw") or drafted.get("flaw"),
        "draft_acceptance": drafted.get("draft_acceptance"),
        "without_s": plain["seconds"],
        "with_s": drafted["seconds"],
        "stand_in": lab.strength == "weak",
        "records": [_cited(plain), _cited(drafted)],
    }


def _cited(record: Request) -> Request:
    return Request(
        id=record["id"],
        start=record.get("start", ""),
        outcome=record["outcome"],
        http_status=record.get("http_status"),
    )


# The conclusion


def conclude(compared: Rows) -> Conclusion:
    """Judge each request. With no rows, the profile did not ask for this comparison."""
    pairs: list[Pair] = to_rows(compared)
    if not pairs:
        return Conclusion([])
    lines = [
        say(
            "With and without speculation, of {count} requests {outcomes} had the same "
            "outcome and {texts} the same text.",
            count=len(pairs),
            outcomes=sum(pair["with"] == pair["without"] for pair in pairs),
            texts=sum(pair["same_text"] for pair in pairs),
        )
    ]
    if regressed := "; ".join(pair["request"] for pair in pairs if _is_a_regression(pair)):
        lines.append(say("These pass only without speculation: {requests}.", requests=regressed))
    if garbled := "; ".join(pair["request"] for pair in pairs if pair["flaw"]):
        lines.append(say("These got a garbled reply: {requests}.", requests=garbled))
    if lost := "; ".join(pair["request"] for pair in pairs if _was_lost(pair)):
        lines.append(say("These got no answer: {requests}.", requests=lost))
    return Conclusion(lines, checks=[*map(_check, pairs), _speculation_ran(pairs)])


def _is_a_regression(pair: Pair) -> bool:
    return pair["without"] == "pass" and pair["with"] in ("wrong", "cut_off")


def _was_lost(pair: Pair) -> bool:
    return any(map(server_fault, pair["records"]))


def _check(pair: Pair) -> Check:
    """Judge one request. A stand-in may get it wrong both ways, and another model may not."""
    missing = ""
    if {pair["without"], pair["with"]} & {"truncated", *UNANSWERED}:
        missing = say("The server refused or truncated the request. Mend the cause.")
    elif pair["without"] != "pass" and not pair["stand_in"]:
        missing = say("It is not right without speculation either. Mend that first.")
    return Check.on(
        say("with and without speculation: {request}", request=pair["request"]),
        pair["records"],
        planned=1,
        judged=0 if missing else 1,
        fault=bool(pair["flaw"]) or _is_a_regression(pair) or _was_lost(pair),
        missing=missing,
    )


def _speculation_ran(pairs: list[Pair]) -> Check:
    """If no draft was accepted, both servers decoded alike, and the comparison shows nothing."""
    name = say("that speculation ran")
    if any(pair["draft_acceptance"] for pair in pairs):
        return Check.fact(name, True)
    why = say(
        "/metrics showed no accepted draft. Check the drafter, and leave disable-log-stats out."
    )
    return Check.not_made(name, why)
