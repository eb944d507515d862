"""The checks of how programs use a server: with thinking, in conversations, for JSON, with tools.

Most faults here lie in a chat template or a parser, so each chat is asked in four modes: whole and
streamed, with thinking off and on.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from dsv4lab.client import form
from dsv4lab.client.dialect import THINKING_ROOM
from dsv4lab.conclusion import say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import advice, chats, stories
from dsv4lab.experiments.audit.asking import Refused
from dsv4lab.experiments.audit.chats import Chat
from dsv4lab.experiments.audit.findings import HIDDEN, Condition, Fault
from dsv4lab.experiments.audit.judging import DOUBTFUL, UNLIKELY, is_garbled, is_right, is_wrong
from dsv4lab.experiments.audit.records import AuditRecord, CheckName
from dsv4lab.experiments.audit.requests import json_object
from dsv4lab.experiments.audit.state import Audit
from dsv4lab.experiments.needle.stage import NeedleSettings

ANSWER_TOKENS = 192
WEAK_TOKENS = 64  # a weak model may talk on up to any limit
THOUGHTS = 40  # whole, and as many streamed: a fault in 1 reply of 10 is missed 1 time in 4,500
MOST_CUT_OFF = 0.1  # of the replies with thinking
CONFIRMING_MISSES = 4
EARLIEST_OWN_LOOP = 4  # tokens. A loop from the first word on is not the model's own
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


class AskedChat(NamedTuple):
    chat: Chat
    record: AuditRecord


def can_chat(audit: Audit, check: CheckName) -> bool:
    """Whether these chats can tell anything. If not, `check` is told why."""
    if audit.known.story_style != "chat":
        audit.card.skip(check, say("The server takes no chat requests."))
        return False
    return not audit.is_weak or stories.can_write(audit, check)


def has_servers_flaw(audit: Audit, record: AuditRecord) -> bool:
    """Whether a chat's reply is garbled by the server. A weak model may loop by itself."""
    if audit.is_weak and record.get("flaw") == form.LOOP:
        return record["flaw_token"] < EARLIEST_OWN_LOOP
    return is_garbled(record)


def check_thinking(audit: Audit) -> None:
    """Ask many needles with thinking on, whole and streamed, greedy and sampled."""
    like = _chat(audit, chats.PLAIN, thinking=True, streamed=False)
    first_chats = [replace(like, serial=serial) for serial in (-1, -2, -3)]
    asked = [AskedChat(chat, audit.asker.ask(chat)) for chat in first_chats]
    ended = [record for _, record in asked if record["finish_reason"] != "length"]
    audit.known.thinks = any(record["reasoning"] for record in ended)
    if garbled := [each for each in asked if has_servers_flaw(audit, each.record)]:
        _report_thinking(audit, garbled, len(asked))
    elif audit.known.thinks:
        _ask_many_thoughts(audit)
    elif ended or audit.is_weak:
        audit.card.skip("thinking", say("The server shows no reasoning when it is asked to think."))
    else:
        audit.card.leave_open("thinking", RAN_OUT)


def _ask_many_thoughts(audit: Audit) -> None:
    print("Needles with thinking on")
    asked: list[AskedChat] = []
    for round_of_chats in _rounds_of_thoughts(audit):
        records = audit.asker.together(round_of_chats)
        asked += map(AskedChat, round_of_chats, records)
        if garbled := [each for each in asked if _is_garbled_thought(audit, each)]:
            _report_thinking(audit, garbled, len(asked))
            return

    missed = [each for each in asked if is_wrong(each.record)]
    chance = 1 if audit.is_weak else stats.chance(len(missed), len(asked))
    if chance < UNLIKELY:
        _report_thinking(audit, missed, len(asked))
        return
    if chance < DOUBTFUL:
        audit.card.leave_open("thinking", advice.too_many_to_pass(len(missed), len(asked)))
    audit.card.mark_judged("thinking")
    cut_off = sum(record["outcome"] == "cut_off" for _, record in asked)
    if cut_off > MOST_CUT_OFF * len(asked):
        audit.card.leave_open("thinking", RAN_OUT)


def _rounds_of_thoughts(audit: Audit) -> list[list[Chat]]:
    """The needles to ask with thinking on. Every second one is sampled, if sampling works."""
    may_sample = not audit.card.has_failed("sampling")
    size = max(audit.known.streams, 1)
    rounds = []
    for mode in _in_each_mode(audit, chats.PLAIN):
        if not mode.thinking:
            continue
        like = replace(mode, reasons=not audit.is_weak)
        many = [replace(like, serial=n, sampled=may_sample and n % 2 > 0) for n in range(THOUGHTS)]
        rounds += [many[start : start + size] for start in range(0, THOUGHTS, size)]
    return rounds


def _is_garbled_thought(audit: Audit, asked: AskedChat) -> bool:
    """A model that samples makes some kinds of flaw by itself. Those count only as misses."""
    may_be_the_models_own = asked.chat.sampled and asked.record.get("flaw") in form.SLIPS
    return has_servers_flaw(audit, asked.record) and not may_be_the_models_own


def _report_thinking(audit: Audit, wrong: list[AskedChat], asked: int) -> None:
    chat, record = wrong[0]
    text = say("With thinking on ({count} of {asked} replies)", count=len(wrong), asked=asked)
    condition = Condition(Fault.THINKING, text)
    audit.fail("thinking", condition, record, [chat], tries=2 * THOUGHTS, advice=ADVICE["thinking"])


def check_conversations(audit: Audit) -> None:
    print("Conversations of several shapes")
    shapes = list(chats.CONVERSATIONS)
    if not audit.is_weak:
        shapes += chats.RARE_CONVERSATIONS
    _ask_shapes(audit, "conversations", shapes)


def check_structured(audit: Audit) -> None:
    """Ask for JSON. Once a reply shows that the server enforces a schema, every reply must hold."""
    print("Structured output")
    card = audit.card
    shapes = ["json_schema"] if audit.is_weak else list(chats.FORMATS)
    is_enforced = False
    for shape in shapes:
        modes = [replace(chat, held_to_format=is_enforced) for chat in _in_each_mode(audit, shape)]
        asked = _ask_modes(audit, "structured", modes)
        if card.has_failed("structured"):
            return
        parsed = [json_object(record["answer"]) for _, record in asked]
        objects = [each for each in parsed if each]
        if objects:
            card.mark_judged("structured")
        elif asked:
            why = say("{when}, the server writes no JSON.", when=chats.CONDITIONS[shape])
            card.skip("structured", why)
        if shape == "json_schema" and any("city" in each for each in objects):
            is_enforced = True
            strict = [replace(chat, held_to_format=True) for chat, _ in asked]
            _ask_modes(audit, "structured", strict)
        if card.has_failed("structured"):
            return


def check_tools(audit: Audit) -> None:
    print("Chats with tools")
    card = audit.card
    shapes = list(chats.TOOL_USES)
    if card.has_failed("conversations"):  # a result comes after earlier turns
        shapes.remove("tool result")
        card.leave_open("tools", HIDDEN)
    _ask_shapes(audit, "tools", shapes)
    if card.has_judged("tools") and not card.has_failed("tools") and not audit.is_weak:
        _look_for_lost_calls(audit)


def _look_for_lost_calls(audit: Audit) -> None:
    """A call that comes in one mode must come in the others. A streaming parser can lose it."""
    asked = _ask_modes(audit, "tools", _in_each_mode(audit, "tool call"))
    with_a_call = [chat for chat, record in asked if record.get("called")]
    without_a_call = [chat for chat, record in asked if not record.get("called")]
    if not with_a_call:
        audit.card.skip("tools", say("The model called no tool, so no call was seen."))
        return
    wrong = []
    for chat in without_a_call:
        repeats = _repeats_of(replace(chat, must_call=True))
        if all(is_garbled(audit.asker.ask(repeat)) for repeat in repeats):
            wrong.append(AskedChat(repeats[0], audit.asker.ask(repeats[0])))
    if wrong:
        _report_shape(audit, "tools", wrong, with_a_call)


def _chat(audit: Audit, shape: str, thinking: bool, streamed: bool) -> Chat:
    if audit.is_weak:
        tokens = THINKING_ROOM // 4 if thinking else WEAK_TOKENS
    else:
        tokens = THINKING_ROOM if thinking else ANSWER_TOKENS
    tokens = min(tokens, audit.known.limit // 2)
    tokens = max(tokens, NeedleSettings.of(audit.lab.profile).max_tokens)
    return Chat(shape, thinking, streamed, tokens)


def _in_each_mode(audit: Audit, shape: str) -> list[Chat]:
    """A chat of this shape in each mode that is not known to go wrong."""
    may_think = (audit.known.thinks or not audit.is_weak) and not audit.card.has_failed("thinking")
    thinking_modes = [False, True] if may_think else [False]
    streaming_modes = [False, True] if audit.known.streams else [False]
    return [
        _chat(audit, shape, thinking, streamed)
        for thinking in thinking_modes
        for streamed in streaming_modes
    ]


def _repeats_of(chat: Chat) -> list[Chat]:
    """The same chat with other passkeys, to confirm a miss."""
    return [replace(chat, serial=serial) for serial in range(1, CONFIRMING_MISSES)]


def _ask_shapes(audit: Audit, check: CheckName, shapes: Iterable[str]) -> None:
    """Ask each shape, up to the first that goes wrong."""
    asked: list[AskedChat] = []
    for shape in shapes:
        asked += _ask_modes(audit, check, _in_each_mode(audit, shape))
        if audit.card.has_failed(check):
            return
    if any(not is_garbled(record) for _, record in asked):
        audit.card.mark_judged(check)
    elif asked:
        why = say("Every reply fell into a loop, so this stand-in shows nothing of the server.")
        audit.card.leave_open(check, why)


def _ask_modes(audit: Audit, check: CheckName, modes: list[Chat]) -> list[AskedChat]:
    """Ask one shape of chat in each mode, and judge it. Empty if the server refuses the shape."""
    asked = []
    for chat in modes:
        try:
            asked.append(AskedChat(chat, audit.asker.ask(chat)))
        except Refused as error:
            why = say(
                "{when}, the server refuses a request: {error}",
                when=chats.CONDITIONS[chat.shape],
                error=error.reason,
            )
            audit.card.skip(check, why)
    if wrong := [each for each in asked if _stays_wrong(audit, each)]:
        right = [chat for chat, record in asked if is_right(record)]
        _report_shape(audit, check, wrong, right)
    # Of a reply that was cut off, what there is has been judged by its form.
    elif asked and not any(record["answer"].strip() or is_right(record) for _, record in asked):
        audit.card.leave_open(check, RAN_OUT)
    return asked


def _stays_wrong(audit: Audit, asked: AskedChat) -> bool:
    """A flaw is wrong at once. A miss must come again, and a weak model's miss is excused."""
    chat, record = asked
    if has_servers_flaw(audit, record):
        return True
    if audit.is_weak or not (record["key"] and is_wrong(record)):
        return False
    return all(is_wrong(audit.asker.ask(repeat)) for repeat in _repeats_of(chat))


def _report_shape(
    audit: Audit, check: CheckName, wrong: list[AskedChat], right: list[Chat]
) -> None:
    """Report a shape of chat. It names thinking or streaming, if only one mode goes wrong."""
    chat, record = wrong[0]
    when = chats.CONDITIONS[chat.shape]
    if {each.thinking for each in right} - {each.chat.thinking for each in wrong}:
        if chat.thinking:
            when = say("{when}, with thinking on", when=when)
        else:
            when = say("{when}, with thinking off", when=when)
    if {each.streamed for each in right} - {each.chat.streamed for each in wrong}:
        if chat.streamed:
            when = say("{when}, when streamed", when=when)
        else:
            when = say("{when}, when not streamed", when=when)
    condition = Condition(Fault.CHAT_SHAPE, when)
    audit.fail(check, condition, record, [chat], tries=16, advice=ADVICE[check])
