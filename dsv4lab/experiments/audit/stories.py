"""Free text, judged by its form alone: greedy against sampled, and one long answer."""

import contextlib
from dataclasses import replace
from statistics import median

from dsv4lab.client import form
from dsv4lab.conclusion import say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit.probes import TEMPERATURE, TOP_P, Probe, Refused
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.requests import SHORT_ANSWER_TOKENS
from dsv4lab.experiments.audit.state import UNLIKELY, Audit

Flawed = tuple[Probe, AuditRecord, list[Probe]]  # with the round that it was in
STORY_PROMPT_TOKENS = 128  # at most
SAME_PLACE = 1.1  # loops that start within this ratio of each other start at one place
WHEN_SAMPLING = say(
    "When sampling at temperature {temperature} and top_p {top_p} (greedy is right)",
    temperature=TEMPERATURE,
    top_p=TOP_P,
)


def writes(audit: Audit, check: str) -> bool:
    """Whether the model can write a few words greedily. If not, the check cannot be made."""
    if audit.lab.profile.model.is_ours:
        audit.skip(check, say("This model writes no free text."))
        return False
    try:
        record = audit.asker.ask(probe := Probe(audit.story_style))
    except Refused:
        if audit.story_style != "chat":
            raise
        audit.story_style = "completion"
        return writes(audit, check)
    said = record["answer"].strip() or record["reasoning"].strip()
    is_words = " " in said or not said.isascii() or record["finish_reason"] != "length"
    # A stand-in that knows only needles may go on with one letter or sign.
    is_mute = audit.lab.strength == "weak" and not is_words
    if is_mute and record.get("flaw") in (None, form.LOOP):
        audit.skip(check, say("This model writes no free text."))
    elif "flaw" in record:
        if audit.status("short") != "failed":
            audit.find(
                "short", say("When asked for free text, alone and greedily"), record, [probe]
            )
    elif not said:
        audit.leave_open(
            check, say("The model thinks although it was told not to, and wrote no text.")
        )
    else:
        if record["reasoning"]:  # a token has 3 characters or more
            audit.asker.story_room = len(record["reasoning"]) // 3 + SHORT_ANSWER_TOKENS
        return True
    return False


def _are_slips(flawed: list[Flawed], asked: int) -> bool:
    """Whether these flaws are of the kinds, and as rare, as a model makes by itself."""
    are_rare = stats.chance(len(flawed), asked, form.SLIP_RATE) >= UNLIKELY / 10
    return are_rare and all(record["flaw"] in form.SLIPS for _, record, _ in flawed)


def _flawed(audit: Audit, like: Probe, count: int) -> tuple[list[Flawed], int]:
    """Ask so many stories like this one, or until their flaws tell. Also how many it asked."""
    size = max(audit.streams, 1)
    flawed: list[Flawed] = []
    for start in range(0, count, size):
        probes = [replace(like, words=n, serial=n + 2) for n in range(start, start + size)]
        records = audit.asker.together(probes) if audit.streams else map(audit.asker.ask, probes)
        pairs = zip(probes, records, strict=True)
        flawed += [(probe, record, probes) for probe, record in pairs if "flaw" in record]
        may_slip = like.sampled and not like.narrow
        if flawed and not (may_slip and _are_slips(flawed, start + size)):
            return flawed, start + size
    return flawed, -(-count // size) * size


def _stop_at_once(audit: Audit) -> bool:
    """Whether the usual sampled story is far shorter than the greedy one."""

    def length(record: AuditRecord) -> int:
        return len(record["answer"] + record["reasoning"])

    greedy = audit.asker.ask(Probe(audit.story_style))
    sampled = [record for record in audit.asker.records.values() if record["check"] == "sampling"]
    return bool(sampled) and 8 * median(map(length, sampled)) < length(greedy)


def sampling(audit: Audit) -> None:
    if not audit.settings.samples:
        return audit.skip("sampling", say("audit.samples is 0."))
    if not writes(audit, "sampling"):
        return None
    print(f"{audit.settings.samples} sampled stories")
    like = Probe(audit.story_style, sampled=True)
    flawed, asked = _flawed(audit, like, audit.settings.samples)
    if flawed and _are_slips(flawed, asked):
        # A weak model slips only in the far tail of its tokens, and top_k cuts that off.
        with contextlib.suppress(Refused):
            again, asked = _flawed(audit, replace(like, narrow=True), 2 * audit.settings.samples)
            audit.notes += (
                []
                if again
                else [
                    say(
                        "A sampled story had {flaw}. That did not come again among the 20 "
                        "likeliest tokens, so it is taken for the model's own slip.",
                        flaw=say(flawed[0][1]["flaw"]),
                    )
                ]
            )
            flawed = again
    if not flawed and _stop_at_once(audit):
        return audit.leave_open(
            "sampling",
            say(
                "Sampled stories end after a word or two, unlike a greedy one, so they show "
                "nothing. Read them in the table of requests."
            ),
        )
    if not flawed:
        return audit.made.add("sampling")
    probe, record, _ = min(flawed, key=lambda each: each[0].serial % 2)  # a seeded one if we can
    if audit.streams > 1 and "flaw" not in audit.asker.ask(probe):
        greedy, _ = _flawed(audit, Probe(audit.story_style), 2 * asked)
        for _, shown, probes in [each for each in greedy if each[1]["flaw"] != form.LOOP][:1]:
            condition = say(
                "With {streams} concurrent streams of free text, even greedily",
                streams=audit.streams,
            )
            advice = say(
                "Try --enforce-eager, then no --speculative-config, then --max-num-seqs {right}.",
                right=1,
            )
            return audit.find("streams", condition, shown, probes, tries=8, advice=advice)
    tries = audit.settings.samples if probe.serial % 2 else 8
    return audit.find("sampling", WHEN_SAMPLING, record, [probe], tries=tries)


def _rambling(audit: Audit, *records: AuditRecord) -> bool:
    """Whether loops are a weak model's own: of whole sentences, and not late at one place."""
    starts = [record["flaw_token"] for record in records]
    one_place = min(starts) > SHORT_ANSWER_TOKENS and max(starts) <= SAME_PLACE * min(starts)
    rambles = all(record["rambles"] for record in records) and audit.lab.strength != "strong"
    return rambles and not one_place


def long_answer(audit: Audit) -> None:
    """Ask for a long text. It is sampled, since a healthy model often loops when it is greedy."""
    tokens = min(audit.settings.output_tokens, audit.limit - STORY_PROMPT_TOKENS)
    if audit.status("sampling") == "failed" or not writes(audit, "long_answer"):
        return None
    print(f"One answer of up to {tokens:,} tokens")
    first = Probe(audit.story_style, output_tokens=tokens, sampled=True)
    record = audit.asker.ask(first)
    if "flaw" in record:  # it has to come again: first in a shorter answer, then in a whole one
        shorter = min(record["flaw_token"] * 5 // 4 + 256, tokens)
        for words, length in enumerate((shorter, tokens), 1):
            narrow = record["flaw"] in (form.BROKEN, form.STRAY)
            probe = replace(first, words=words, output_tokens=length, narrow=narrow)
            again = audit.asker.ask(probe)
            if "flaw" in again and not _rambling(audit, record, again):
                condition = say(
                    "Late in a long answer, after about {tokens:,} output tokens",
                    tokens=again["flaw_token"],
                )
                return audit.find("long_answer", condition, again, [probe], tries=3)
        if "flaw" in again:
            return audit.skip(
                "long_answer",
                say(
                    "The model repeats whole sentences, at no fixed place. A weak one does "
                    "that by itself."
                ),
            )
        audit.notes.append(
            say("One long answer had {flaw}, and two more did not.", flaw=say(record["flaw"]))
        )
        record = again
    written = record["completion_tokens"] or len(record["answer"]) // 4
    if record["finish_reason"] == "length" or written >= 0.9 * tokens:
        return audit.made.add("long_answer")
    if written > SHORT_ANSWER_TOKENS:
        audit.made.add("long_answer")
    return _forced(audit, replace(first, forced=True), written)


def _forced(audit: Audit, like: Probe, written: int) -> None:
    """Force a model that ended early to go on.

    It may then loop by itself, but it would start anywhere. A server's fault starts at one place.
    """
    starts: list[int] = []
    for probe in (replace(like, words=words) for words in range(3)):
        try:
            record = audit.asker.ask(probe)
        except Refused:
            break
        if "flaw" not in record:
            if record["finish_reason"] == "length":
                return audit.made.add("long_answer")
            break
        starts.append(record["flaw_token"])
        is_early = min(starts) < SAME_PLACE * written + SHORT_ANSWER_TOKENS
        if is_early or max(starts) > SAME_PLACE * min(starts):
            break
    else:
        condition = say(
            "Late in a long answer, after about {tokens:,} output tokens", tokens=min(starts)
        )
        return audit.find("long_answer", condition, record, [probe])
    return audit.skip(
        "long_answer",
        say(
            "The model ended after {tokens:,} tokens, and what it wrote when forced on cannot "
            "be judged.",
            tokens=written,
        ),
    )
