"""The same greedy requests with and without speculative decoding. It must change no outcome."""

from __future__ import annotations

from dsv4lab.conclusion import Conclusion, say, tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.probes import filler, metrics, needle, scoring
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.profile.schema import Question
from dsv4lab.serving.kv.plan import speculation

COPY_TOKENS = 96


def _answer(target: Target, question: Question, limit: int) -> Json:
    def request(endpoint: Endpoint) -> Json:
        before = metrics.read(endpoint)
        reply = endpoint.ask(question.ask, limit)
        accepted = metrics.changes(before, metrics.read(endpoint))["draft_acceptance"]
        outcome = scoring.judge_short(reply, question.expect)
        return {"outcome": outcome, "draft_acceptance": accepted, **reply.record()}

    return target.measure("short", question.model_dump() | {"max_tokens": limit}, request)


def _side(lab: Lab) -> dict[str, Json]:
    profile, target = lab.profile, lab.target()
    lengths = profile.tool_calls.speculation_lengths
    grid = profile.needle.model_copy(
        update={"lengths": lengths, "repeats": 1, "compare_cached": True}
    )
    trials = needle.grid(target, grid)
    found = {
        f"needle {tokens_label(t['target_tokens'])} at {t['depth']:.0%}, {t['cache']}": t
        for t in trials
    }
    found |= {q.ask: _answer(target, q, profile.gates.max_tokens) for q in profile.gates.questions}
    # Copying is where drafts are accepted most, and so where a faulty verification shows.
    text = filler.generated("en", 0)
    passage = text.piece(0, text.sentence_start(300, 100)).strip()
    copy = Question(
        ask=f"Repeat this text exactly:\n{passage}", expect=" ".join(passage.split()[:4])
    )
    return found | {"copy a passage": _answer(target, copy, COPY_TOKENS)}


def compare(lab: Lab) -> list[Json]:
    """A row for each request. It costs a restart, and the next stage another."""
    toggle = lab.profile.tool_calls.speculation_toggle
    if not toggle or not lab.profile.launches:
        return []
    labs = {bool(speculation(each.profile.engine.flags)): each for each in (lab, lab.at(toggle))}
    if len(labs) < 2:
        raise BadInput(
            "tool_calls.speculation_toggle must add or remove engine.flags.speculative-config."
        )
    sides = {drafts: _side(each) for drafts, each in labs.items()}
    return [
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
    ]


def conclude(rows: list[Json]) -> Conclusion:
    if not rows:
        return Conclusion([])
    broken = [row["request"] for row in rows if row["without"] == "pass" and row["with"] != "pass"]
    same = {
        "outcomes": sum(row["with"] == row["without"] for row in rows),
        "texts": sum(row["same_text"] for row in rows),
    }
    text = (
        "With and without speculation, of {count} requests {outcomes} had the same outcome and "
        "{texts} the same text."
    )
    conclusion = Conclusion([say(text, count=len(rows), **same)], passed=not broken)
    if broken:
        conclusion.lines.append(
            say("These pass only without speculation: {requests}.", requests="; ".join(broken))
        )
    if not any(row["draft_acceptance"] for row in rows):
        conclusion.warnings.append(
            say("/metrics showed no accepted draft, so speculation may not have been exercised.")
        )
    return conclusion
