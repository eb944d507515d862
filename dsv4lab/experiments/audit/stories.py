"""The checks `sampling` and `long_answer`: free text, which is judged by its form alone."""

import contextlib
import math
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from dsv4lab.client import form
from dsv4lab.conclusion import say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import advice
from dsv4lab.experiments.audit.asking import Refused
from dsv4lab.experiments.audit.findings import Condition, Fault
from dsv4lab.experiments.audit.judging import UNLIKELY, is_garbled
from dsv4lab.experiments.audit.probes import TEMPERATURE, TOP_P, Probe
from dsv4lab.experiments.audit.records import AuditRecord, CheckName
from dsv4lab.experiments.audit.requests import SHORT_ANSWER_TOKENS
from dsv4lab.experiments.audit.state import Audit

STORY_PROMPT_TOKENS = 128  # at most
SAME_PLACE = 1.1  # loops that start within this ratio of each other start at one place
WHEN_SAMPLING = say(
    "When sampling at temperature {temperature} and top_p {top_p} (greedy is right)",
    temperature=TEMPERATURE,
    top_p=TOP_P,
)
NO_FREE_TEXT = say("This model writes no free text.")


class GarbledStory(NamedTuple):
    probe: Probe
    record: AuditRecord
    round: list[Probe]  # the stories that it was sent with


def can_write(audit: Audit, check: CheckName) -> bool:
    """Whether the model can write a few words greedily. If not, `check` is told why."""
    if audit.lab.profile.model.is_ours:
        audit.card.skip(check, NO_FREE_TEXT)
        return False
    probe = Probe(audit.known.story_style)
    try:
        record = audit.asker.ask(probe)
    except Refused:
        if audit.known.story_style != "chat":
            raise
        audit.known.story_style = "completion"
        return can_write(audit, check)

    text = record["answer"].strip() or record["reasoning"].strip()
    has_words = " " in text or not text.isascii() or record["finish_reason"] != "length"
    # A stand-in that knows only needles may go on with one letter or sign.
    if audit.is_weak and not has_words and record.get("flaw") in (None, form.LOOP):
        audit.card.skip(check, NO_FREE_TEXT)
        return False
    if is_garbled(record):
        if not audit.card.has_failed("short"):
            when = say("When asked for free text, alone and greedily")
            to_try = advice.unless_leak(record, advice.CHECK_THE_STACK)
            audit.fail("short", Condition(Fault.FREE_TEXT, when), record, [probe], advice=to_try)
        return False
    if not text:
        why = say("The model thinks although it was told not to, and wrote no text.")
        audit.card.leave_open(check, why)
        return False
    if record["reasoning"]:  # a token has 3 characters or more
        audit.asker.writer.story_room = len(record["reasoning"]) // 3 + SHORT_ANSWER_TOKENS
    return True


def check_sampling(audit: Audit) -> None:
    """Ask many short sampled stories. None may be garbled, but for the model's own rare errors."""
    samples = audit.settings.samples
    if not samples:
        audit.card.skip("sampling", say("audit.samples is 0."))
        return
    if not can_write(audit, "sampling"):
        return
    print(f"{samples} sampled stories")
    sampled = Probe(audit.known.story_style, sampled=True)
    garbled, asked = _ask_stories(audit, sampled, samples)
    if garbled and _may_be_the_models_own(garbled, asked):
        # A weak model errs only in the far tail of its tokens, and top_k cuts that off.
        flaw = garbled[0].record["flaw"]
        with contextlib.suppress(Refused):
            garbled, asked = _ask_stories(audit, replace(sampled, narrow=True), 2 * samples)
        if not garbled:
            line = say(
                "A sampled story had {flaw}. That did not come again among the 20 likeliest "
                "tokens, so it is taken for the model's own slip.",
                flaw=form.describe(flaw),
            )
            audit.card.note(line)

    if garbled:
        _report_sampling(audit, garbled, asked)
    elif _sampled_stories_end_at_once(audit):
        why = say(
            "Sampled stories end after a word or two, unlike a greedy one, so they show nothing. "
            "Read them in the table of requests."
        )
        audit.card.leave_open("sampling", why)
    else:
        audit.card.mark_judged("sampling")


def _may_be_the_models_own(garbled: list[GarbledStory], asked: int) -> bool:
    """Whether these flaws are of the kinds, and as rare, as a model makes when it samples."""
    are_rare = stats.chance(len(garbled), asked, form.SLIP_RATE) >= UNLIKELY / 10
    return are_rare and all(story.record["flaw"] in form.SLIPS for story in garbled)


def _ask_stories(audit: Audit, like: Probe, count: int) -> tuple[list[GarbledStory], int]:
    """Ask so many stories like this one, or until one is garbled by the server's fault.

    Returns the garbled stories, and how many were asked.
    """
    streams = audit.known.streams
    size = max(streams, 1)
    model_may_err = like.sampled and not like.narrow
    garbled: list[GarbledStory] = []
    for start in range(0, count, size):
        probes = [replace(like, words=n, serial=n + 2) for n in range(start, start + size)]
        records = audit.asker.together(probes) if streams else map(audit.asker.ask, probes)
        for probe, record in zip(probes, records, strict=True):
            if is_garbled(record):
                garbled.append(GarbledStory(probe, record, probes))
        asked = start + size
        if garbled and not (model_may_err and _may_be_the_models_own(garbled, asked)):
            return garbled, asked
    return garbled, math.ceil(count / size) * size


def _sampled_stories_end_at_once(audit: Audit) -> bool:
    """Whether the usual sampled story is far shorter than the greedy one."""

    def length(record: AuditRecord) -> int:
        return len(record["answer"] + record["reasoning"])

    greedy = audit.asker.ask(Probe(audit.known.story_style))
    sampled = [record for record in audit.asker.replies if record["check"] == "sampling"]
    return bool(sampled) and 8 * median(map(length, sampled)) < length(greedy)


def _report_sampling(audit: Audit, garbled: list[GarbledStory], asked: int) -> None:
    """Report garbled stories: as a fault of the streams if greedy ones have it too."""
    streams = audit.known.streams
    seeded = [story for story in garbled if story.probe.serial % 2 == 0]  # these can be replayed
    probe, record, _ = (seeded or garbled)[0]
    if streams > 1 and not is_garbled(audit.asker.ask(probe)):
        greedy, _ = _ask_stories(audit, Probe(audit.known.story_style), 2 * asked)
        # A healthy model may loop when it is greedy.
        if certain := [story for story in greedy if story.record["flaw"] != form.LOOP]:
            text = say(
                "With {streams} concurrent streams of free text, even greedily", streams=streams
            )
            audit.fail(
                "streams",
                Condition(Fault.CONCURRENT, text),
                certain[0].record,
                certain[0].round,
                tries=8,
                advice=advice.fewer_streams(1),
            )
            return
    usual = say(
        "Try another --moe-backend, since a missing SwiGLU clamp does this, then no "
        "--speculative-config."
    )
    audit.fail(
        "sampling",
        Condition(Fault.SAMPLING, WHEN_SAMPLING),
        record,
        [probe],
        tries=8 if seeded else audit.settings.samples,
        advice=advice.unless_leak(record, usual),
    )


def check_long_answer(audit: Audit) -> None:
    """Ask for a long text. It is sampled, since a healthy model often loops when it is greedy."""
    tokens = min(audit.settings.output_tokens, audit.known.limit - STORY_PROMPT_TOKENS)
    if audit.card.has_failed("sampling") or not can_write(audit, "long_answer"):
        return
    print(f"One answer of up to {tokens:,} tokens")
    probe = Probe(audit.known.story_style, output_tokens=tokens, sampled=True)
    record = audit.asker.ask(probe)
    if is_garbled(record):
        sound = _ask_twice_more(audit, probe, record)
        if sound is None:
            return
        record = sound
    written = record["completion_tokens"] or len(record["answer"]) // 4
    is_whole = record["finish_reason"] == "length" or written >= 0.9 * tokens
    if is_whole or written > SHORT_ANSWER_TOKENS:
        audit.card.mark_judged("long_answer")
    if not is_whole:
        _force_on(audit, replace(probe, forced=True), written)


def _ask_twice_more(audit: Audit, like: Probe, garbled: AuditRecord) -> AuditRecord | None:
    """See whether a flaw comes again: first in a shorter answer, then in a whole one.

    Returns the whole answer if it is sound. Otherwise the check has its result.
    """
    shorter = min(garbled["flaw_token"] * 5 // 4 + 256, like.output_tokens)
    narrow = garbled["flaw"] in (form.BROKEN, form.STRAY)
    for words, tokens in enumerate((shorter, like.output_tokens), 1):
        probe = replace(like, words=words, output_tokens=tokens, narrow=narrow)
        record = audit.asker.ask(probe)
        if is_garbled(record) and not _are_a_weak_models_loops(audit, garbled, record):
            _report_long_answer(audit, probe, record, record["flaw_token"], tries=3)
            return None
    if is_garbled(record):
        why = say(
            "The model repeats whole sentences, at no fixed place. A weak one does that by itself."
        )
        audit.card.skip("long_answer", why)
        return None
    flaw = form.describe(garbled["flaw"])
    audit.card.note(say("One long answer had {flaw}, and two more did not.", flaw=flaw))
    return record


def _are_a_weak_models_loops(audit: Audit, *records: AuditRecord) -> bool:
    """Whether loops are a weak model's own: of whole sentences, and not late at one place."""
    starts = [record["flaw_token"] for record in records]
    at_one_place = min(starts) > SHORT_ANSWER_TOKENS and max(starts) <= SAME_PLACE * min(starts)
    return audit.is_weak and all(record["rambles"] for record in records) and not at_one_place


def _force_on(audit: Audit, like: Probe, written: int) -> None:
    """Force a model that ended early to go on.

    It may then loop by itself, but it would start anywhere. A server's fault starts at one place.
    """
    starts: list[int] = []
    for words in range(3):
        probe = replace(like, words=words)
        try:
            record = audit.asker.ask(probe)
        except Refused:
            break
        if not is_garbled(record):
            if record["finish_reason"] == "length":
                audit.card.mark_judged("long_answer")
                return
            break
        starts.append(record["flaw_token"])
        is_early = min(starts) < SAME_PLACE * written + SHORT_ANSWER_TOKENS
        if is_early or max(starts) > SAME_PLACE * min(starts):
            break
    else:
        _report_long_answer(audit, probe, record, min(starts), tries=1)
        return
    why = say(
        "The model ended after {tokens:,} tokens, and what it wrote when forced on cannot be "
        "judged.",
        tokens=written,
    )
    audit.card.skip("long_answer", why)


def _report_long_answer(
    audit: Audit, probe: Probe, record: AuditRecord, flaw_token: int, tries: int
) -> None:
    text = say("Late in a long answer, after about {tokens:,} output tokens", tokens=flaw_token)
    usual = say("Try without --speculative-config, then --enforce-eager.")
    condition = Condition(Fault.LONG_ANSWER, text)
    to_try = advice.unless_leak(record, usual)
    audit.fail("long_answer", condition, record, [probe], tries=tries, advice=to_try)
