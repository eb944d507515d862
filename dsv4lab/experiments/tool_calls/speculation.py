"""The same greedy requests with and without speculative decoding. It must change no outcome."""

from typing import Any

from dsv4lab.client import prompts, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.conclusion import Conclusion, say, tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments import launch, needle
from dsv4lab.files import Json
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile.schema import Question, speculation

COPY_TOKENS = 96


def _answer(lab: Lab, question: Question, limit: int) -> Any:
    def request(endpoint: Endpoint) -> Json:
        before = traffic.read_metrics(endpoint)
        reply = endpoint.ask(question.ask, limit)
        accepted = traffic.metric_changes(before, traffic.read_metrics(endpoint))[
            "draft_acceptance"
        ]
        outcome = launch.judge_short(reply, question.expect)
        return reply.record(outcome) | {"draft_acceptance": accepted}

    return lab.measure("short", question.model_dump() | {"max_tokens": limit}, request)


def _side(lab: Lab) -> dict[str, Any]:
    gates, lengths = lab.profile.gates, lab.profile.tool_calls.speculation_lengths
    grid = {"lengths": lengths, "repeats": 1, "compare_cached": True}
    trials = needle.grid(lab.at({"needle": grid})) if lengths else []
    found = {
        f"needle {tokens_label(t['target_tokens'])} at {t['depth']:.0%}, {t['cache']}": t
        for t in trials
    }
    found |= {
        question.ask: _answer(lab, question, gates.max_tokens) for question in gates.questions
    }
    # Copying is where drafts are accepted most, and so where a faulty verification shows.
    text = prompts.generated_filler("en", 0)
    passage = text.piece(0, text.sentence_start(300, 100)).strip()
    opening = " ".join(passage.split()[:4])
    copy = Question(ask=f"Repeat this text exactly:\n{passage}", expect=opening)
    return found | {"copy a passage": _answer(lab, copy, COPY_TOKENS)}


def compare(lab: Lab) -> Frame:
    """A row for each request. It costs a restart, and the next stage another."""
    toggle = lab.profile.tool_calls.speculation_toggle
    if not toggle or not lab.profile.launches:
        return to_frame([])
    labs = {bool(speculation(each.profile.engine.flags)): each for each in (lab, lab.at(toggle))}
    if len(labs) < 2:
        raise BadInput(
            "tool_calls.speculation_toggle must add or remove engine.flags.speculative-config."
        )
    sides = {drafts: _side(each) for drafts, each in labs.items()}
    return to_frame(
        {
            "request": name,
            "without": plain["outcome"],
            "with": sides[True][name]["outcome"],
            "same_text": plain["answer"] == sides[True][name]["answer"],
            "draft_acceptance": sides[True][name].get("draft_acceptance"),
            "without_s": plain["seconds"],
            "with_s": sides[True][name]["seconds"],
        }
        for name, plain in sides[False].items()
        if name in sides[True]
    )


def conclude(compared: Rows) -> Conclusion:
    if not (rows := to_rows(compared)):
        return Conclusion([])
    outcomes = sum(row["with"] == row["without"] for row in rows)
    text = (
        "With and without speculation, of {count} requests {outcomes} had the same outcome and "
        "{texts} the same text."
    )
    lines = [say(text, count=len(rows), outcomes=outcomes, texts=sum(r["same_text"] for r in rows))]
    if broken := "; ".join(r["request"] for r in rows if r["without"] == "pass" != r["with"]):
        lines.append(say("These pass only without speculation: {requests}.", requests=broken))
    idle = say("/metrics showed no accepted draft, so speculation may not have been exercised.")
    return Conclusion(lines, [] if any(r["draft_acceptance"] for r in rows) else [idle], not broken)
