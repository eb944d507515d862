"""The check `cache_use`: a server that is right at first, and wrong once its cache is used far.

A kernel with 32-bit offsets does that: the allocator hands out new blocks in order, and those
beyond 2 or 4 GiB are read wrongly. The audit's own traffic moves the allocator on, so it only has
to ask again at its end.
"""

from dataclasses import replace

from dsv4lab.conclusion import say
from dsv4lab.experiments.audit.findings import Condition, Fault
from dsv4lab.experiments.audit.judging import is_certainly_wrong, is_right, is_wrong
from dsv4lab.experiments.audit.probes import Probe
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.state import Audit
from dsv4lab.verdicts import PASSED

CONTROLS = 8  # fresh needles in a row that must go wrong
OLD_NEEDLES = 4  # the same, for needles that the cache holds
MOST_FILLERS = 64  # long needles, to use the cache again after a restart
FIRST_SERIAL = 500_009


def check(audit: Audit) -> None:
    """Ask a short needle in new blocks, and a longer one from its old blocks."""
    print("Needles again, after all that traffic")
    known = audit.known
    probes = [known.needle(tokens, words=words) for tokens, words in known.sound_words.items()]
    fillers = [probes[-1]] * MOST_FILLERS if len(probes) > 1 else []
    wanted_tokens = _used_tokens(audit) // 2
    for probe in [probes[0], *fillers]:
        fresh = _fresh(audit, probe)
        record = audit.asker.ask(fresh)
        if is_certainly_wrong(record):
            _report(audit, fresh, record)
            return
        if not is_right(record) and report_if_turned_wrong(audit, probe):
            return
        known.used_tokens = _used_tokens(audit, record["start"])
        if known.used_tokens >= wanted_tokens:  # or else a restart has emptied the cache
            audit.card.mark_judged("cache_use")
            if audit.card.status("cache") == PASSED:
                _check_old_blocks(audit)
            return
    why = say("The server was restarted on the way. Run the audit again, in a new run.")
    audit.card.leave_open("cache_use", why)


def report_if_turned_wrong(audit: Audit, probe: Probe | None = None) -> bool:
    """Ask afresh a needle that was right, by default the longest. Report it if it is now wrong."""
    probe = probe or max(audit.known.right_at_first, key=lambda each: each.tokens, default=None)
    if probe is None:
        return False
    interrupted_check = audit.asker.check
    audit.asker.check = "cache_use"
    for _ in range(CONTROLS):
        record = audit.asker.ask(_fresh(audit, probe))
        if not is_wrong(record):
            audit.asker.check = interrupted_check
            return False
    _report(audit, probe, record)
    return True


def _check_old_blocks(audit: Audit) -> None:
    """A write that overflows lands in an early block, and spoils what is cached there."""
    longest_early = audit.known.sound_tokens[:3][-1]
    early = [probe for probe in audit.known.right_at_first if probe.tokens <= longest_early]
    for count, probe in enumerate(early[::-1][:OLD_NEEDLES], 1):
        record = audit.asker.ask(probe, again=3)
        if not is_wrong(record):
            return
        if is_certainly_wrong(record) or count == OLD_NEEDLES:
            _report(audit, probe, record)
            return


def _used_tokens(audit: Audit, start: str | None = None) -> int:
    """The tokens that the audit has put into the cache: under one start, or under all."""
    total = 0
    for record in audit.asker.replies:
        if start not in (None, record["start"]):
            continue
        if not record["error"]:
            prompt_tokens = record["prompt_tokens"] or record["target_tokens"]
            total += max(prompt_tokens - (record["cached_tokens"] or 0), 0)
        total += record["completion_tokens"] or 0
    return total


def _fresh(audit: Audit, probe: Probe) -> Probe:
    """The same needle with other digits, so that it gets new blocks."""
    return replace(probe, serial=FIRST_SERIAL + len(audit.asker.replies))


def _report(audit: Audit, probe: Probe, record: AuditRecord) -> None:
    used = _used_tokens(audit, record["start"])
    text = say(
        "Once the cache has been used far (after {used:,} tokens of traffic, a prompt of "
        "{tokens:,} tokens that was right at first)",
        used=used,
        tokens=probe.tokens,
    )
    to_try = say(
        "A kernel may overflow its 32-bit offsets. Look for aiter_64bit_offsets in "
        "`dsv4lab patch status`, and run `dsv4lab canary`. A restart hides this only for a while."
    )
    condition = Condition(Fault.USED_CACHE, text)
    tries = used // probe.tokens + CONTROLS
    audit.fail("cache_use", condition, record, [probe], tries=tries, advice=to_try)
