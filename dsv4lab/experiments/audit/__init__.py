"""The audit: under which condition does a server that is up give wrong answers?

It needs of the model only that it finds a needle. In a notebook:

    print(*audit.cost(lab))
    result = audit.examine(lab)  # makes every check
    lab.conclude(audit.conclude(result))  # "With 3 concurrent streams, the reply has a loop ..."

examining.py makes the checks in order. This module says what they cost, and reads their result.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dsv4lab import display, verdicts
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, Sentence, clip, joined, lengths_label, say, seconds_label
from dsv4lab.display import Figure
from dsv4lab.experiments import row_of, stats
from dsv4lab.experiments.audit import cache_use, chats, decoding, replay, streams, usage
from dsv4lab.experiments.audit.examining import CHECKS, OF_CHATS, examine
from dsv4lab.experiments.audit.probes import TEXT
from dsv4lab.experiments.audit.requests import SHORT_ANSWER_TOKENS
from dsv4lab.experiments.audit.state import Audit, is_right
from dsv4lab.experiments.needle.indexer import idle_indexer
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.profile.flags import speculation
from dsv4lab.verdicts import Check

__all__ = [
    "conclude",
    "cost",
    "examine",
    "example",
    "figure",
    "listing",
    "replay",
    "show",
    "table",
]
# About so many tokens has each of the small prompts.
STORY_TOKENS, CHAT_TOKENS, TOOL_TOKENS, OTHER_STREAM_TOKENS = 24, 44, 200, 70
THOUGHT_TOKENS = 100
ABOUT = {
    "thinking": say("many needles with thinking on, whole and streamed"),
    "conversations": say("a needle in chats of several shapes"),
    "structured": say("JSON, asked for with response_format"),
    "tools": say("chats with tools offered, called and answered"),
    "cache_use": say("needles again at the end, when the cache has been used"),
}


def cost(lab: Lab) -> list[Sentence]:
    """What the audit of a healthy server asks for. The time comes from this run's needles."""
    audit = Audit(lab)
    settings, groups = audit.settings, audit.counts
    first_long = [min(group[0], streams.LONGEST_TOKENS) for group in groups[2:3]]
    sizes = [n for group in groups for n in group] + [group[-1] for group in groups[2:]]
    sizes += streams.sizes(audit, [group[0] for group in groups], settings.streams)
    sizes += [groups[0][0], *first_long, *first_long]
    again = [n for group in groups for n in group] + first_long * decoding.CUTS
    stories = -(-settings.samples // settings.streams) * settings.streams + 2
    shapes = len(chats.CONVERSATIONS | chats.RARE_CONVERSATIONS | chats.FORMATS) + 1
    talks = 4 * shapes + 2 * usage.THOUGHTS + 3
    texts = decoding.short_texts(audit) + 1
    sizes += [STORY_TOKENS] * (stories + texts) + [CHAT_TOKENS] * talks
    sizes += [TOOL_TOKENS] * 4 * len(chats.TOOL_USES) + [decoding.DECODED_TOKENS] * texts
    sizes += [OTHER_STREAM_TOKENS] * settings.streams
    written = stories * SHORT_ANSWER_TOKENS + min(settings.output_tokens, audit.limit)
    written += talks * THOUGHT_TOKENS + texts * decoding.DECODED_TOKENS
    written += settings.streams * OTHER_STREAM_TOKENS
    requests = len(sizes) + len(again)
    lines = [
        say(
            "The audit sends about {requests:,} requests, with {prompt:,} tokens to prefill "
            "and about {output:,} to write. It asks up to {again:,} tokens again, which a "
            "prefix cache makes cheap.",
            requests=requests,
            prompt=sum(sizes),
            again=sum(again),
            output=written,
        )
    ]
    timed = [r for r in stats.cold(lab.run.records.of("needle")) if r["outcome"] == "pass"]
    if rates := {r["target_tokens"]: r["seconds"] / r["target_tokens"] for r in timed}:
        seconds = sum(n * rates[min(rates, key=lambda seen: abs(seen - n))] for n in sizes)
        lines.append(
            say(
                "Going by this run's needles, the prefills take about {time}.",
                time=seconds_label(max(seconds, 1)),
            )
        )
    return [
        *lines,
        say(
            "A server without /tokenize gets one more prefill of each length. Confirming a "
            "miss, or narrowing down a finding, takes more requests of that size or smaller."
        ),
    ]


def example(lab: Lab) -> str:
    """The first prompt that the audit sends."""
    audit = Audit(lab)
    return audit.asker.request(audit.needle(audit.counts[0][0])).prompt


def _statuses(audit: Audit) -> dict[str, verdicts.Verdict]:
    """Each check's status. That of drafts applies only where the server is known to speculate."""
    speculates = "drafts" in audit.made or speculation(audit.lab.profile.engine.flags)
    return {check: audit.status(check) for check in ((*CHECKS, "drafts") if speculates else CHECKS)}


def listing(audit: Audit) -> Frame:
    """A row for each needle and story."""
    names = ("check", "streams", "prompt_tokens", "cached_tokens", "completion_tokens", "outcome")
    rows = [{**r, "answer": clip(r["answer"], 200)} for r in audit.asker.records.values()]
    return to_frame(rows, *names, "flaw", "key", "answer", "seconds", "error")


def table(audit: Audit) -> Frame:
    """A row for each check."""
    return to_frame(
        {"check": check, "asks": ABOUT.get(check) or say(TEXT[f"about {check}"]), "status": status}
        for check, status in _statuses(audit).items()
    )


@display.drawing
def figure(audit: Audit) -> Figure | None:
    """Draw each reply by its check and its length, and mark those that were not right."""
    if not (records := [r for r in audit.asker.records.values() if r["prompt_tokens"]]):
        return None
    rows = [check for check in CHECKS if any(record["check"] == check for record in records)]
    drawn, (axes,) = display.panels(1, 7, 0.4 * len(rows) + 1.2)
    right: Json = {"label": "right", "marker": "o", "color": display.BLUE, "alpha": 0.5}
    wrong: Json = {"label": "not right", "marker": "x", "color": display.RED, "mew": 2}
    for passed, look in ((True, right), (False, wrong)):
        if chosen := [record for record in records if is_right(record) == passed]:
            places = [(r["prompt_tokens"] or 0) + (r["completion_tokens"] or 0) for r in chosen]
            heights = [rows.index(r["check"]) + (-0.15 if passed else 0.15) for r in chosen]
            axes.plot(places, heights, ls="", **look)
    low, high = (max(int(end), 1).bit_length() for end in axes.dataLim.intervalx)
    ticks = [2**power for power in range(low - 1, high + 1)]
    display.log_x(axes, ticks, [lengths_label([tick]) for tick in ticks])
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="tokens of the prompt and the reply", ylim=(len(rows) - 0.5, -0.5))
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return drawn


def show(lab: Lab, audit: Audit) -> None:
    """Show the checks and every request, and keep them for the report."""
    lab.table("checks", "Checks", table(audit))
    lab.figure("replies", "Replies by check and length", figure(audit))
    lab.table("requests", "Every request", listing(audit), folded=True)


def _checks(audit: Audit) -> Iterator[Check]:
    """A typed check for each of the audit's, and one for each part that does not apply."""
    every = [*audit.asker.records.values(), *audit.asker.others]
    for name, status in _statuses(audit).items():
        # The needles of each length are also those of `token_count`.
        labels = ("short", "length") if name == "token_count" else (name,)
        records = [record for record in every if record["check"] in labels]
        asked = [record for record in records if record["kind"] != "audit_round"]
        answered = [record for record in asked if not record["error"]]
        reasons = [why for check, why in audit.left_open if check == name]
        parts = [why for check, why in audit.skipped if check == name]
        # A request that the server does not offer is listed as such, and is not planned.
        planned = max(len(answered if parts else asked), 1)
        check = Check.on(
            name,
            records,
            planned=planned,
            judged=planned if status == verdicts.PASSED else min(len(answered), planned),
            fault=status == verdicts.FAILED,
            missing=joined(reasons) if reasons else "",
        )
        if status == verdicts.SKIPPED:
            yield replace(check, planned=0, judged=0, not_applying=joined(parts))
        else:
            yield check
            part = say("a part of {check}", check=name)
            yield from (Check.not_offered(part, why) for why in parts)


def _longest_prompt(audit: Audit) -> int:
    answered = [record for record in audit.asker.records.values() if not record["error"]]
    return max(record["prompt_tokens"] or record["target_tokens"] for record in answered)


def _not_tried(audit: Audit) -> Sentence:
    records = [record for record in audit.asker.records.values() if "flaw" not in record]
    return say(
        "Not tried: prompts over {prompt:,} tokens, answers over {answer:,} tokens, more than "
        "{streams} streams, a cache that has been used further, and long prompts with tools "
        "or JSON.",
        prompt=_longest_prompt(audit),
        answer=max(record["completion_tokens"] or 0 for record in records),
        streams=audit.settings.streams if audit.status("streams") == verdicts.PASSED else 1,
    )


def _excused(audit: Audit) -> list[Sentence]:
    """What explains the wrong replies in the figure of an audit that passed."""
    records = audit.asker.records.values()
    count = sum(record["check"] in OF_CHATS and "flaw" in record for record in records)
    return (
        [
            say(
                "Chats with a flaw that the model may make by itself, and which is excused: "
                "{count}.",
                count=count,
            )
        ]
        if count
        else []
    )


def conclude(audit: Audit) -> Conclusion:
    """Give the verdict, and store each finding's request. The facts are the command's JSON."""
    lines, findings, notes = [], [], list(audit.notes)
    for finding in audit.findings:
        lines.append(finding.line)
        findings.append({"check": finding.check, "message": finding.line, "request": None})
        if finding.rounds:
            findings[-1]["request"] = path = str(replay.save(audit.lab, finding))
            lines.append(
                say("To send that again: dsv4lab audit --url URL --replay {path}", path=path)
            )
    checks, statuses = list(_checks(audit)), _statuses(audit)
    verdict = verdicts.decide(checks)
    made = sum(status == verdicts.PASSED for status in statuses.values())
    if findings:
        lines.insert(
            0, say("The server gives wrong answers. Findings: {count}.", count=len(findings))
        )
    elif verdict == verdicts.PASSED:
        longest = _longest_prompt(audit)
        lines = [
            say(
                "The audit found nothing wrong in {made} checks, with prompts of up to "
                "{longest:,} tokens.",
                made=made,
                longest=longest,
            ),
            cache_use.reach(audit),
        ]
        lines += [
            _not_tried(audit),
            say(
                "It cannot see a rare fault, or a model that has only become less accurate. "
                "For that, use the accuracy notebook."
            ),
        ]
        notes += idle_indexer(audit.lab.profile, longest) + _excused(audit)
    else:
        lines = [
            say(
                "The audit could not judge every check. It found nothing wrong in {made} of "
                "{total}.",
                made=made,
                total=len(statuses),
            )
        ]
    facts: Json = {"findings": findings}
    facts["skipped"] = [{"check": check, "message": why} for check, why in audit.skipped]
    facts["not_judged"] = [{"check": check, "message": why} for check, why in audit.left_open]
    facts["checks"] = [{"check": check, "status": status} for check, status in statuses.items()]
    badge = {"name": "audit", "status": verdict}
    return Conclusion(lines, notes, badges=[badge], facts=facts, checks=checks)


def paired(first: list[Any], second: list[Any]) -> Iterator[Json]:
    old, new = (
        next((r["statuses"] for r in records if r["kind"] == "audit_checks"), Json())
        for records in (first, second)
    )
    for check in (check for check in old if check in new):
        pair = old[check], new[check]
        if {verdicts.PASSED, verdicts.FAILED}.intersection(pair):
            verdict = stats.SAME if pair[0] == pair[1] else stats.TURNS.get(pair, stats.UNLIKE)
            yield row_of(f"audit, {check}", pair, verdict)
