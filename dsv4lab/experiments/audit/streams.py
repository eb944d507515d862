"""Needles asked many at once, each with a key of its own."""

from dataclasses import replace
from statistics import fmean

from dsv4lab.conclusion import say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit.probes import Declined, NoLoad, Probe
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.state import UNLIKELY, Audit, is_certain, is_right

NEEDLES = 32  # at least, in rounds where the streams are fewer
LONG_NEEDLES, LONGEST_TOKENS = 8, 8200
PATIENCE = 4  # so many times the needles are asked while a few go missing
MOST_NEEDLES = 256  # while more go missing than a sound model misses
MOST_TWINS = 16
Shown = tuple[list[Probe], AuditRecord]  # a round, and its wrong reply


def sizes(audit: Audit, counts: list[int], streams: int) -> list[int]:
    """The tokens of each needle. Long ones come between the short, so that batches are mixed."""
    short = counts[0]
    long = next((n for n in counts[2:3] if n <= LONGEST_TOKENS), short)
    total = -(-min(NEEDLES, max(audit.settings.samples, 8)) // streams) * streams
    return [long if index % 2 and index < 2 * LONG_NEEDLES else short for index in range(total)]


def _wrong(audit: Audit, streams: int) -> Shown | None:
    """A round of so many streams that shows the server wrong, if there is one.

    After a plain miss, needles like the round's are asked alone, and the two rates are compared.
    """
    first = sizes(audit, audit.sound_tokens, streams)
    patience = PATIENCE * len(first)
    is_search = streams < audit.streams
    most = patience if is_search else max(patience, MOST_NEEDLES)
    tokens = first * 2 + [first[0]] * most
    together, alone = list[bool](), list[bool]()
    last_miss: Shown | None = None
    for start in range(0, most, streams):
        if start >= len(first):
            is_like_alone = start >= patience or fmean(together) >= fmean(alone or [1])
            if is_like_alone and (is_search or _are_few(together)):
                break
        probes = [
            audit.needle(size, words=audit.sound_words[size], serial=n + 1009 * streams)
            for n, size in enumerate(tokens[start : start + streams], start)
        ]
        records = audit.asker.together(probes, overlapping=True)
        if certain := next(filter(is_certain, records), None):
            return probes, certain
        together += map(is_right, records)
        if missed := [record for record in records if not is_right(record)]:
            twins = (replace(probe, serial=-probe.serial) for probe in probes[:MOST_TWINS])
            alone += [is_right(audit.asker.ask(twin)) for twin in twins]
            last_miss = probes, missed[0]
            if stats.fisher(alone, together) < UNLIKELY:
                return last_miss
    if is_search or not last_miss:
        return None
    if not _are_few(together):
        _too_many(audit, together, last_miss)
    elif fmean(together) < fmean(alone):
        line = say(
            "Needles that were missed among other streams: {count} of {asked}. That is more "
            "than alone, but it may be chance.",
            count=together.count(False),
            asked=len(together),
        )
        audit.notes.append(line)
    return None


def _are_few(found: list[bool]) -> bool:
    return found.count(False) <= stats.STRAY_MISS_RATE * len(found)


def _too_many(audit: Audit, found: list[bool], shown: Shown) -> None:
    """Judge more misses than a sound model makes, which company does not explain."""
    probes, record = shown
    counts = {"count": found.count(False), "asked": len(found)}
    if stats.chance(found.count(False), len(found)) < UNLIKELY:
        condition, advice = (
            say("At random lengths ({count} of {asked} needles, too many for chance)", **counts),
            say(
                "Try VLLM_ROCM_USE_AITER=0, and run `dsv4lab canary` and `dsv4lab patch "
                "status` on this stack."
            ),
        )
        tries = -(-NEEDLES // len(probes))
        audit.find("streams", condition, record, probes, tries=tries, advice=advice)
    else:
        audit.leave_open(
            "streams",
            say(
                "Of {asked} needles, {count} were missed. That is more than a sound model "
                "misses, and may still be chance. Run `dsv4lab canary` on this stack, or ask "
                "more with `dsv4lab needle`.",
                **counts,
            ),
        )


def check(audit: Audit) -> None:
    """Ask with all the streams. If that goes wrong, search for the fewest that do."""
    if audit.streams < 2:
        return audit.skip("streams", say("audit.streams is 1."))
    print(f"Needles in {audit.streams} streams")
    if not (shown := _wrong(audit, audit.streams)):
        return audit.made.add("streams")
    right, wrong = 0, audit.streams
    while wrong - right > 1:
        middle = (right + wrong) // 2
        try:
            found = _wrong(audit, middle)
        except (Declined, NoLoad):  # the finding stands, though fewer streams may show it too
            break
        if found:
            wrong, shown = middle, found
        else:
            right = middle
    condition, advice = (
        say("When the reply is streamed, even in a single stream"),
        say("Try without --tool-call-parser and --reasoning-parser, and without any proxy."),
    )
    if right:
        condition = say(
            "With {wrong} concurrent streams (not seen with {right})", wrong=wrong, right=right
        )
        advice = say(
            "Try --enforce-eager, then no --speculative-config, then --max-num-seqs {right}.",
            right=right,
        )
    elif wrong > 1:
        condition, advice = (
            say("With {streams} concurrent streams", streams=wrong),
            say(
                "Try --enforce-eager, then no --speculative-config, then --max-num-seqs {right}.",
                right=1,
            ),
        )
    audit.streams = min(right, 1)  # a rare fault may have hidden in the others
    tries = -(-NEEDLES // wrong)
    return audit.find("streams", condition, shown[1], shown[0], tries=tries, advice=advice)
