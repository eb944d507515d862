"""The check `cache`: needles that were right cold are asked again, from the prefix cache."""

from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import advice
from dsv4lab.experiments.audit.findings import Condition, Fault
from dsv4lab.experiments.audit.judging import DOUBTFUL, is_certainly_wrong, is_right, is_wrong
from dsv4lab.experiments.audit.needles import Asked
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.state import Audit

MOST_ASKED_AGAIN = 4  # of one length
CONFIRMING_MISSES = 3


def on_a_cache_hit(tokens: int) -> Sentence:
    return say(
        "On a prefix cache hit, when a prompt of {tokens:,} tokens that was right cold is asked "
        "again",
        tokens=tokens,
    )


class CacheCheck:
    """Asks again after each length, and judges when all lengths are done."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._records: list[AuditRecord] = []

    def ask_again(self, right_cold: list[Asked]) -> None:
        """Ask one length's needles again, the latest first. With no cache hit, one is enough."""
        audit = self._audit
        audit.asker.check = "cache"
        misses = 0
        for probe, cold in right_cold[::-1][:MOST_ASKED_AGAIN]:
            record = audit.asker.ask(probe, again=1)
            if record["start"] != cold["start"]:  # a restart emptied the cache, so that filled it
                record = audit.asker.ask(probe, again=2)
            self._records.append(record)
            if not is_right(record):
                misses += 1
            if is_certainly_wrong(record) or misses == min(CONFIRMING_MISSES, len(right_cold)):
                condition = Condition(Fault.CACHE_HIT, on_a_cache_hit(probe.tokens))
                usual = say("Try --no-enable-prefix-caching, or leave out --kv-offloading-size.")
                to_try = advice.unless_leak(record, usual)
                audit.fail("cache", condition, record, [probe], [probe], advice=to_try)
                break
            if not (misses or hit_cache(record)):
                break

    def judge(self, hit_tokens: float | None) -> None:
        """Judge all the needles that were asked again. `hit_tokens` is what /metrics counted."""
        card = self._audit.card
        records = self._records
        if card.has_failed("cache") or not records:
            return
        if misses := sum(map(is_wrong, records)):
            line = say(
                "Needles that were found cold and missed from the cache, too few to judge: "
                "{count}.",
                count=misses,
            )
            if stats.chance(misses, len(records)) < DOUBTFUL:
                card.leave_open("cache", line)
            else:
                card.note(line)

        hits = {hit_cache(record) for record in records}  # None where a reply does not say
        asked_tokens = sum(record["target_tokens"] for record in records)
        metrics_show_hits = (hit_tokens or 0) >= asked_tokens / 2
        if True in hits or (None in hits and metrics_show_hits):
            card.mark_judged("cache")
        elif False in hits or hit_tokens is not None:
            card.skip("cache", say("The prefix cache served no prompt."))
        else:
            why = say(
                "The server does not report cached tokens, so the repeated prompts may not have "
                "met the cache."
            )
            card.skip("cache", why)
