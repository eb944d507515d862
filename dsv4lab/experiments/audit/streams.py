"""The check `streams`: needles asked many at once, each with a passkey of its own."""

import math
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from dsv4lab.conclusion import say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import advice
from dsv4lab.experiments.audit.asking import Declined, NoLoad
from dsv4lab.experiments.audit.findings import Condition, Fault, concurrent_streams, random_misses
from dsv4lab.experiments.audit.judging import UNLIKELY, is_certainly_wrong, is_right
from dsv4lab.experiments.audit.probes import Probe
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.state import Audit

NEEDLES = 32  # at least, in rounds where the streams are fewer
FEWEST_NEEDLES = 8  # where audit.samples asks for a small audit
LONG_NEEDLES = 8
LONGEST_TOKENS = 8200
PATIENCE = 4  # so many times the needles are asked while a few go missing
MOST_NEEDLES = 256  # while more go missing than a sound model misses
MOST_CONTROLS = 16  # needles that are asked alone, after a round with a miss


class WrongRound(NamedTuple):
    probes: list[Probe]
    record: AuditRecord  # its wrong reply


def check(audit: Audit) -> None:
    """Ask with all the streams. If that goes wrong, search for the fewest that do."""
    streams = audit.known.streams
    if streams < 2:
        audit.card.skip("streams", say("audit.streams is 1."))
        return
    print(f"Needles in {streams} streams")
    if wrong_round := _wrong_round(audit, streams):
        _report_fewest_streams(audit, wrong_round)
    else:
        audit.card.mark_judged("streams")


def sizes(audit: Audit, counts: list[int], streams: int) -> list[int]:
    """The tokens of each needle. Long ones come between the short, so that batches are mixed."""
    short = long = counts[0]
    if len(counts) > 2 and counts[2] <= LONGEST_TOKENS:
        long = counts[2]
    wanted = min(NEEDLES, max(audit.settings.samples, FEWEST_NEEDLES))
    total = math.ceil(wanted / streams) * streams
    return [long if index % 2 and index < 2 * LONG_NEEDLES else short for index in range(total)]


def _wrong_round(audit: Audit, streams: int) -> WrongRound | None:
    """A round of so many streams that shows the server wrong, if there is one.

    After a plain miss, needles like the round's are asked alone, and the two rates are compared.
    """
    known = audit.known
    planned = sizes(audit, known.sound_tokens, streams)
    patience = PATIENCE * len(planned)
    is_search = streams < known.streams
    most = patience if is_search else max(patience, MOST_NEEDLES)
    every_size = planned * 2 + [planned[0]] * most
    together: list[bool] = []  # whether each needle was found
    alone: list[bool] = []
    last_miss = None
    for start in range(0, most, streams):
        if start >= len(planned):
            is_like_alone = start >= patience or fmean(together) >= fmean(alone or [1])
            if is_like_alone and (is_search or _has_few_misses(together)):
                break
        probes = [
            known.needle(size, words=known.sound_words[size], serial=index + 1009 * streams)
            for index, size in enumerate(every_size[start : start + streams], start)
        ]
        records = audit.asker.together(probes, overlapping=True)
        if certain := [record for record in records if is_certainly_wrong(record)]:
            return WrongRound(probes, certain[0])
        together += map(is_right, records)
        if missed := [record for record in records if not is_right(record)]:
            controls = [replace(probe, serial=-probe.serial) for probe in probes[:MOST_CONTROLS]]
            alone += [is_right(audit.asker.ask(control)) for control in controls]
            last_miss = WrongRound(probes, missed[0])
            if stats.fisher(alone, together) < UNLIKELY:
                return last_miss
    if last_miss and not is_search:
        _judge_misses(audit, together, alone, last_miss)
    return None


def _has_few_misses(found: list[bool]) -> bool:
    return found.count(False) <= stats.STRAY_MISS_RATE * len(found)


def _judge_misses(audit: Audit, together: list[bool], alone: list[bool], last: WrongRound) -> None:
    """Judge the misses that the other streams do not explain."""
    missed = together.count(False)
    asked = len(together)
    if _has_few_misses(together):
        if fmean(together) < fmean(alone):
            line = say(
                "Needles that were missed among other streams: {count} of {asked}. That is more "
                "than alone, but it may be chance.",
                count=missed,
                asked=asked,
            )
            audit.card.note(line)
    elif stats.chance(missed, asked) < UNLIKELY:
        audit.fail(
            "streams",
            random_misses(missed, asked),
            last.record,
            last.probes,
            tries=math.ceil(NEEDLES / len(last.probes)),
            advice=advice.CHECK_THE_STACK,
        )
    else:
        audit.card.leave_open("streams", advice.too_many_to_pass(missed, asked))


def _report_fewest_streams(audit: Audit, example: WrongRound) -> None:
    """Search by halving for the fewest streams that go wrong, and report them."""
    right = 0
    wrong = audit.known.streams
    while wrong - right > 1:
        middle = (right + wrong) // 2
        try:
            smaller = _wrong_round(audit, middle)
        except (Declined, NoLoad):  # the finding stands, though fewer streams may show it too
            break
        if smaller:
            wrong = middle
            example = smaller
        else:
            right = middle

    if right:
        text = say(
            "With {wrong} concurrent streams (not seen with {right})", wrong=wrong, right=right
        )
        condition = Condition(Fault.CONCURRENT, text)
        to_try = advice.fewer_streams(right)
    elif wrong > 1:
        condition = concurrent_streams(wrong)
        to_try = advice.fewer_streams(1)
    else:
        text = say("When the reply is streamed, even in a single stream")
        condition = Condition(Fault.STREAMED, text)
        to_try = advice.WITHOUT_PARSERS
    audit.known.streams = min(right, 1)  # a rare fault may have hidden in the others
    tries = math.ceil(NEEDLES / wrong)
    audit.fail("streams", condition, example.record, example.probes, tries=tries, advice=to_try)
