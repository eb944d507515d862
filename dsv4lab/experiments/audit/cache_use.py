"""A server that is right at first, and wrong once its cache has been used far.

A kernel with 32-bit offsets does that: the allocator hands out new blocks in order, and those
beyond 2 or 4 GiB are read wrongly. The audit's own traffic moves the allocator on, so it only has
to ask again at its end.
"""

import itertools
from dataclasses import replace

from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments.audit.probes import Probe
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.state import Audit, is_certain, is_right, is_wrong

CONTROLS = 8  # fresh needles in a row that must go wrong
MOST_FILLERS = 64
FIRST_SERIAL = 500_009
ADVICE = say(
    "A kernel may overflow its 32-bit offsets. Look for aiter_64bit_offsets in "
    "`dsv4lab patch status`, and run `dsv4lab canary`. A restart hides this only for a while."
)


def used_tokens(audit: Audit, start: str | None = None) -> int:
    """The tokens that the audit has put into the cache: under one start, or under all."""
    total = 0
    for record in audit.asker.records.values():
        if start in (None, record["start"]):
            read = (record["prompt_tokens"] or record["target_tokens"]) * (not record["error"])
            total += max(read - (record["cached_tokens"] or 0), 0)
            total += record["completion_tokens"] or 0
    return total


def _fresh(audit: Audit, probe: Probe) -> Probe:
    """The same needle with other digits, so that it gets new blocks."""
    return replace(probe, serial=FIRST_SERIAL + len(audit.asker.records))


def _find(audit: Audit, probe: Probe, record: AuditRecord) -> None:
    used = used_tokens(audit, record["start"])
    condition = say(
        "Once the cache has been used far (after {used:,} tokens of traffic, a prompt of "
        "{tokens:,} tokens that was right at first)",
        used=used,
        tokens=probe.tokens,
    )
    tries = used // probe.tokens + CONTROLS
    audit.find("cache_use", condition, record, [probe], tries=tries, advice=ADVICE)


def has_turned(audit: Audit, probe: Probe | None = None) -> bool:
    """Ask afresh a needle that was right, by default the longest. If it is now wrong, say so."""
    probe = probe or max(audit.right_at_first, key=lambda each: each.tokens, default=None)
    if probe is None:
        return False
    check, audit.asker.check = audit.asker.check, "cache_use"
    for _ in range(CONTROLS):
        record = audit.asker.ask(_fresh(audit, probe))
        if not is_wrong(record):
            audit.asker.check = check
            return False
    _find(audit, probe, record)
    return True


def check(audit: Audit) -> None:
    """Ask a short needle in new blocks, and a longer one from its old blocks."""
    print("Needles again, after all that traffic")
    shortest, *longer = (audit.needle(n, words=words) for n, words in audit.sound_words.items())
    wanted = used_tokens(audit) // 2
    for probe in itertools.chain([shortest], longer[-1:] * MOST_FILLERS):
        record = audit.asker.ask(fresh := _fresh(audit, probe))
        if is_certain(record):
            return _find(audit, fresh, record)
        if not is_right(record) and has_turned(audit, probe):
            return None
        audit.used_tokens = used_tokens(audit, record["start"])
        if audit.used_tokens >= wanted:  # or else a restart has emptied the cache on the way
            break
    else:
        why = say("The server was restarted on the way. Run the audit again, in a new run.")
        return audit.leave_open("cache_use", why)
    audit.made.add("cache_use")
    return _old_blocks(audit) if audit.status("cache") == "passed" else None


def _old_blocks(audit: Audit) -> None:
    """A write that overflows lands in an early block, and spoils what is cached there."""
    early = [probe for probe in audit.right_at_first if probe.tokens <= audit.sound_tokens[:3][-1]]
    for count, probe in enumerate(early[::-1][:4], 1):
        record = audit.asker.ask(probe, again=3)
        if not is_wrong(record):
            return
        if is_certain(record) or count == 4:
            _find(audit, probe, record)
            return


def reach(audit: Audit) -> Sentence:
    """How far the cache had been used when the last needles were asked."""
    text = "The last needles came after the audit had put {used:,} tokens into the cache."
    line = say(text, used=audit.used_tokens)
    if audit.served_tokens:
        return say(
            "{line} By /metrics, the server had handled {served:,} tokens since its start.",
            line=line,
            served=audit.served_tokens,
        )
    return line
