"""How programs use a server: with thinking, in conversations, for JSON, and with tools.

Most faults here lie in a chat template or a parser, so each chat is asked whole and streamed, with
thinking off and on.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from dsv4lab.client import form
from dsv4lab.client.dialect import THINKING_ROOM
from dsv4lab.conclusion import say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import chats, stories
from dsv4lab.experiments.audit.chats import Chat
from dsv4lab.experiments.audit.probes import Refused
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.requests import json_object
from dsv4lab.experiments.audit.state import DOUBTFUL, UNLIKELY, Audit, is_right, is_wrong
from dsv4lab.experiments.needle.stage import NeedleSettings

ANSWER_TOKENS = 192
WEAK_TOKENS = 64  # a weak model may ramble up to any limit
THOUGHTS = 40  # whole, and as many streamed: a fault in 1 reply of 10 is missed 1 time in 4,500
MOST_CUT_OFF = 0.1  # of the replies with thinking
CONFIRMING_MISSES = 4
Asked = tuple[Chat, AuditRecord]
ADVICE = {
    "thinking": say("Try without --speculative-config, then another --reasoning-parser."),
    "conversations": say(
        "Check how the server renders a chat: its --tokenizer-mode or chat template. "
        "Then try a newer release."
    ),
    "structured": say(
        "Try another --reasoning-parser, then another backend in --structured-outputs-config, "
        "then no --speculative-config."
    ),
    "tools": say("Check --tool-call-parser and --tokenizer-mode. Then try a newer release."),
}
RAN_OUT = say("The model ran out of tokens while it thought. Give it more with needle.max_tokens.")


def can_chat(audit: Audit, check: str) -> bool:
    """Whether these chats can tell anything. If not, the check does not apply."""
    if audit.story_style != "chat":
        audit.skip(check, say("The server takes no chat requests."))
        return False
    return audit.lab.strength != "weak" or stories.writes(audit, check)


def _chat(audit: Audit, shape: str, thinking: bool, streamed: bool) -> Chat:
    tokens = THINKING_ROOM if thinking else ANSWER_TOKENS
    if audit.lab.strength == "weak":
        tokens = THINKING_ROOM // 4 if thinking else WEAK_TOKENS
    tokens = max(min(tokens, audit.limit // 2), NeedleSettings.of(audit.lab.profile).max_tokens)
    return Chat(shape, thinking, streamed, tokens)


def _manners(audit: Audit, shape: str) -> list[Chat]:
    """A chat of this shape in each manner that is not known to go wrong."""
    may_think = audit.thinks or audit.lab.strength != "weak"
    thinking = [False, True] if may_think and audit.status("thinking") != "failed" else [False]
    streamed = [False, True] if audit.streams else [False]
    return [_chat(audit, shape, *manner) for manner in itertools.product(thinking, streamed)]


def _find(audit: Audit, check: str, wrong: list[Asked], right: list[Chat]) -> None:
    """Make a finding that names thinking or streaming if only that goes wrong."""
    chat, record = wrong[0]
    condition = chats.CONDITIONS[chat.shape]
    if {each.thinking for each in right} - {each.thinking for each, _ in wrong}:
        text = "{when}, with thinking on" if chat.thinking else "{when}, with thinking off"
        condition = say(text, when=condition)
    if {each.streamed for each in right} - {each.streamed for each, _ in wrong}:
        text = "{when}, when streamed" if chat.streamed else "{when}, when not streamed"
        condition = say(text, when=condition)
    audit.find(check, condition, record, [chat], tries=16, advice=ADVICE[check])


def _stays_wrong(audit: Audit, chat: Chat, record: AuditRecord) -> bool:
    """A flaw is wrong at once. A miss must come again, and a weak model's own is excused."""
    if audit.is_flawed(chat, record):
        return True
    if audit.lab.strength == "weak" or not (record["key"] and is_wrong(record)):
        return False
    others = (replace(chat, serial=serial) for serial in range(1, CONFIRMING_MISSES))
    return all(is_wrong(audit.asker.ask(other)) for other in others)


def _ask(audit: Audit, check: str, manners: list[Chat]) -> list[Asked]:
    """Ask one shape of chat in each manner, and judge it. Empty if the server refuses the shape."""
    asked = []
    for chat in manners:
        try:
            asked.append((chat, audit.asker.ask(chat)))
        except Refused as error:
            why = say(
                "{when}, the server refuses a request: {error}",
                when=chats.CONDITIONS[chat.shape],
                error=error.reason,
            )
            audit.skip(check, why)
    wrong = [(chat, record) for chat, record in asked if _stays_wrong(audit, chat, record)]
    if wrong:
        right = [chat for chat, record in asked if is_right(record)]
        _find(audit, check, wrong, right)
    # Of a reply that was cut off, what there is has been judged by its form.
    elif asked and not any(record["answer"].strip() or is_right(record) for _, record in asked):
        audit.leave_open(check, RAN_OUT)
    return asked


def _ask_shapes(audit: Audit, check: str, shapes: Iterable[str]) -> None:
    """Ask each shape, up to the first that goes wrong."""
    asked: list[Asked] = []
    for shape in shapes:
        asked += _ask(audit, check, _manners(audit, shape))
        if audit.status(check) == "failed":
            return
    if any("flaw" not in record for _, record in asked):
        audit.made.add(check)
    elif asked:
        audit.leave_open(
            check,
            say("Every reply fell into a loop, so this stand-in shows nothing of the server."),
        )


def thinking(audit: Audit) -> None:
    """Ask many needles with thinking on, whole and streamed, greedy and sampled."""
    first = [replace(_chat(audit, chats.PLAIN, True, False), serial=-n) for n in (1, 2, 3)]
    records = [audit.asker.ask(chat) for chat in first]
    ended = [record for record in records if record["finish_reason"] != "length"]
    audit.thinks = any(record["reasoning"] for record in ended)
    flawed = [(c, r) for c, r in zip(first, records, strict=True) if audit.is_flawed(c, r)]
    if flawed:
        _thinks_wrongly(audit, flawed, len(first))
    elif audit.thinks:
        _many_thoughts(audit)
    elif ended or audit.lab.strength == "weak":
        audit.skip("thinking", say("The server shows no reasoning when it is asked to think."))
    else:
        audit.leave_open("thinking", RAN_OUT)


def _many_thoughts(audit: Audit) -> None:
    print("Needles with thinking on")
    may_sample = audit.status("sampling") != "failed"
    asked: list[Asked] = []
    for manner in (chat for chat in _manners(audit, chats.PLAIN) if chat.thinking):
        like = replace(manner, reasons=audit.lab.strength != "weak")
        many = [replace(like, serial=n, sampled=may_sample and n % 2 > 0) for n in range(THOUGHTS)]
        size = max(audit.streams, 1)
        for start in range(0, THOUGHTS, size):
            some = many[start : start + size]
            asked += zip(some, audit.asker.together(some), strict=True)
            flawed = [(c, r) for c, r in asked if audit.is_flawed(c, r) and not _is_slip(c, r)]
            if flawed:
                return _thinks_wrongly(audit, flawed, len(asked))
    missed = [(chat, record) for chat, record in asked if is_wrong(record)]
    chance = 1 if audit.lab.strength == "weak" else stats.chance(len(missed), len(asked))
    if chance < UNLIKELY:
        return _thinks_wrongly(audit, missed, len(asked))
    if chance < DOUBTFUL:
        audit.leave_open(
            "thinking",
            say(
                "Of {asked} needles, {count} were missed. That is more than a sound model "
                "misses, and may still be chance. Run `dsv4lab canary` on this stack, or ask "
                "more with `dsv4lab needle`.",
                count=len(missed),
                asked=len(asked),
            ),
        )
    audit.made.add("thinking")
    if sum(record["outcome"] == "cut_off" for _, record in asked) > MOST_CUT_OFF * len(asked):
        audit.leave_open("thinking", RAN_OUT)
    return None


def _is_slip(chat: Chat, record: AuditRecord) -> bool:
    """A model that samples may slip by itself. Such slips are counted as misses."""
    return chat.sampled and record["flaw"] in form.SLIPS


def _thinks_wrongly(audit: Audit, wrong: list[Asked], asked: int) -> None:
    chat, record = wrong[0]
    condition = say("With thinking on ({count} of {asked} replies)", count=len(wrong), asked=asked)
    audit.find("thinking", condition, record, [chat], tries=2 * THOUGHTS, advice=ADVICE["thinking"])


def conversations(audit: Audit) -> None:
    print("Conversations of several shapes")
    shapes = list(chats.CONVERSATIONS)
    if audit.lab.strength != "weak":
        shapes += chats.RARE_CONVERSATIONS
    _ask_shapes(audit, "conversations", shapes)


def structured(audit: Audit) -> None:
    """Ask for JSON. Once a reply shows that the server enforces a schema, every reply must hold."""
    print("Structured output")
    is_enforced = False
    for shape in ["json_schema"] if audit.lab.strength == "weak" else chats.FORMATS:
        manners = [replace(chat, held_to_format=is_enforced) for chat in _manners(audit, shape)]
        asked = _ask(audit, "structured", manners)
        objects = [found for _, record in asked if (found := json_object(record["answer"]))]
        if audit.status("structured") == "failed":
            return
        if objects:
            audit.made.add("structured")
        elif asked:
            audit.skip(
                "structured",
                say("{when}, the server writes no JSON.", when=chats.CONDITIONS[shape]),
            )
        if shape == "json_schema" and any("city" in found for found in objects):
            is_enforced = True
            _ask(audit, "structured", [replace(chat, held_to_format=True) for chat, _ in asked])
        if audit.status("structured") == "failed":
            return


def tools(audit: Audit) -> None:
    print("Chats with tools")
    shapes = list(chats.TOOL_USES)
    if audit.status("conversations") == "failed":  # a result comes after earlier turns
        shapes.remove("tool result")
        audit.leave_open("tools", say("An earlier finding would hide its result."))
    _ask_shapes(audit, "tools", shapes)
    if "tools" in audit.made and audit.status("tools") != "failed" and audit.lab.strength != "weak":
        _lost_calls(audit)


def _lost_calls(audit: Audit) -> None:
    """A call that comes in one manner must come in the others. A streaming parser can lose it."""
    calling, silent = [], []
    for chat, record in _ask(audit, "tools", _manners(audit, "tool call")):
        if record.get("called"):
            calling.append(chat)
        else:
            silent.append(replace(chat, must_call=True))
    if not calling:
        audit.skip("tools", say("The model called no tool, so no call was seen."))
        return
    wrong = []
    for chat in silent:
        again = [replace(chat, serial=serial) for serial in range(1, CONFIRMING_MISSES)]
        if all("flaw" in audit.asker.ask(other) for other in again):
            wrong.append((again[0], audit.asker.ask(again[0])))
    if wrong:
        _find(audit, "tools", wrong, calling)
