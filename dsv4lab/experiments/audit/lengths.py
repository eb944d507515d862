"""The checks `short`, `length` and `token_count`: needles alone, from the shortest length up."""

import itertools
import re

from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import advice, cache_use, narrowing, prefix_cache
from dsv4lab.experiments.audit.asking import Refused
from dsv4lab.experiments.audit.findings import Condition, Fault, random_misses
from dsv4lab.experiments.audit.judging import DOUBTFUL, UNLIKELY, is_certainly_wrong, is_right
from dsv4lab.experiments.audit.needles import STEADY_PASSKEYS, Asked, Needles, gives_no_passkey
from dsv4lab.experiments.audit.probes import MIDDLE
from dsv4lab.experiments.audit.records import CheckName
from dsv4lab.experiments.audit.state import NO_LIMIT, SHORT_PROMPT_TOKENS, Audit

START = 0.0  # the depth of a needle at the very start
NEAR_THE_LIMIT = 0.85
MOST_AT_ONE_LENGTH = 24  # needles, while the misses there may be chance
TOO_LONG = re.compile("length|too long|context|tokens", re.IGNORECASE)  # in a server's refusal


def at_a_length(tokens: int) -> Sentence:
    return say("At a prompt length of {tokens:,} tokens", tokens=tokens)


class Lengths:
    """Goes up through the lengths, and stops at the first that is wrong."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._needles = Needles(audit)
        self.cache_check = prefix_cache.CacheCheck(audit)
        self.has_tested_cache_use = False  # as the cause of a wrong needle
        self.postponed: int | None = None  # the length at which a needle at the start is still due

    def run(self) -> None:
        audit = self._audit
        audit.asker.check = "short"
        self._needles.calibrate()
        groups = audit.token_counts()
        for counts in groups:
            is_longest = counts == groups[-1]
            try:
                is_sound = self._check_group(counts, is_longest)
            except Refused as error:
                if not self._is_over_an_unstated_limit(error):
                    raise
                why = say(
                    "The server refused a prompt of {tokens:,} tokens: {error}",
                    tokens=counts[0],
                    error=error.reason,
                )
                audit.card.skip("length", why)
                return
            if is_sound:
                continue
            if not is_longest:
                why = say(
                    "Prompts beyond {tokens:,} tokens were not asked, since a shorter one went "
                    "wrong.",
                    tokens=counts[-1],
                )
                audit.card.leave_open("length", why)
            return

    def finish(self) -> None:
        """Ask the longest prompt's needle at the start, and judge all the misses together.

        That needle waits until the other checks have used the cache.
        """
        if self.postponed:
            print(f"A needle at the start of {self.postponed:,} tokens")
            self._audit.asker.check = "length"
            if wrong := self._fault_at_the_start(self.postponed):
                self._report(wrong)
            self.postponed = None
        self._judge_isolated_misses()

    def list_what_was_not_asked(self) -> None:
        """List a length that had to be shortened, and the counts that no prompt had exactly."""
        audit = self._audit
        longest = max(audit.settings.lengths, default=0)
        if longest > audit.known.limit:
            why = say(
                "A length of {tokens:,} is over the server's limit, so it was shortened to fit "
                "{limit:,}.",
                tokens=longest,
                limit=audit.known.limit,
            )
            audit.card.skip("length", why)
        reached = {asked.record["prompt_tokens"] for asked in self._needles.asked}
        groups = [group for group in audit.token_counts() if group[0] in audit.known.sound_tokens]
        planned = [count for group in groups for count in group]
        if not_reached := [count for count in planned if count not in reached]:
            why = say(
                "These counts were not reached, or the server does not report its counts: "
                "{counts}.",
                counts=", ".join(map(str, not_reached)),
            )
            audit.card.skip("token_count", why)
            if not_reached == planned:
                audit.card.unmark_judged("token_count")

    def _is_over_an_unstated_limit(self, error: Refused) -> bool:
        """Whether a server that states no limit has refused a long prompt for its length."""
        known = self._audit.known
        status = error.record["http_status"]
        is_too_long = status == 413 or (status == 400 and TOO_LONG.search(error.reason))
        return bool(is_too_long and known.limit == NO_LIMIT and known.sound_tokens)

    def _check_group(self, counts: list[int], is_longest: bool) -> bool:
        """Ask the counts of one length. False if the server is wrong there."""
        audit = self._audit
        check: CheckName = "length" if audit.known.sound_tokens else "short"
        audit.asker.check = check
        print(f"Needles of {counts[0]:,} to {counts[-1]:,} tokens")
        is_long = counts[0] > SHORT_PROMPT_TOKENS
        wrong = self._first_fault(counts)
        if not wrong and is_long and not is_longest:
            wrong = self._fault_at_the_start(counts[-1])
        if wrong:
            self._report(wrong)
            return False
        if self._misses_too_often(counts):
            return False

        if is_long and is_longest:
            self.postponed = counts[-1]
        right = [asked for asked in self._asked_at(counts) if is_right(asked.record)]
        audit.known.sound_words[counts[0]] = right[0].probe.words
        audit.card.mark_judged(check)
        audit.card.mark_judged("token_count")
        if not audit.card.has_failed("cache"):
            self.cache_check.ask_again(right)
        return True

    def _asked_at(self, counts: list[int]) -> list[Asked]:
        return [asked for asked in self._needles.asked if asked.probe.tokens in counts]

    def _first_fault(self, counts: list[int]) -> Asked | None:
        for count in counts:
            if wrong := self._needles.fault_at(count):
                return wrong
        return None

    def _fault_at_the_start(self, tokens: int) -> Asked | None:
        """Ask a needle at the start. A small model loses sight of that just short of its limit.

        That is excused if it gives no passkey at all. DeepSeek-V4's own limit lies far beyond.
        """
        audit = self._audit
        near_the_limit = int(NEAR_THE_LIMIT * audit.known.limit)
        wrong = self._needles.fault_at(tokens, START)
        if not wrong:
            return None
        if not (audit.is_weak and tokens > near_the_limit and gives_no_passkey(wrong.record)):
            return wrong
        if shorter := self._needles.fault_at(near_the_limit, START):
            return shorter
        self._needles.forget(tokens, START)
        why = say(
            "A needle at the very start was found at {right:,} tokens, and not at {tokens:,}. "
            "That is so near the limit that it may be the model's own, and it was not judged.",
            tokens=tokens,
            right=near_the_limit,
        )
        audit.card.skip("length", why)
        return None

    def _report(self, wrong: Asked) -> None:
        """Report a wrong needle, with its cause: truncation, the cache's use, or its count."""
        audit = self._audit
        probe, record = wrong
        if record["outcome"] == "truncated":
            condition = Condition(Fault.TRUNCATED_PROMPT, at_a_length(probe.tokens))
            to_try = say(
                "Raise --max-model-len, and turn off truncate_prompt_tokens or a proxy's own "
                "truncation."
            )
            audit.fail("length", condition, record, [probe], advice=to_try)
            return
        self.has_tested_cache_use = True
        if not cache_use.report_if_turned_wrong(audit):
            narrowing.report_pattern(self._needles, wrong)

    def _misses_too_often(self, counts: list[int]) -> bool:
        """Judge the rate of misses at one length. While it is doubtful, ask more needles there."""
        audit = self._audit
        if audit.is_weak:
            return False
        for words in itertools.count(STEADY_PASSKEYS):
            asked = self._asked_at(counts)
            misses = [each for each in asked if not is_right(each.record)]
            chance = stats.chance(len(misses), len(asked))
            is_doubtful = UNLIKELY <= chance < 10 * DOUBTFUL
            if not is_doubtful or len(asked) >= MOST_AT_ONE_LENGTH:
                break
            self._needles.ask(counts[words % len(counts)], MIDDLE, words)

        certain = [miss for miss in misses if is_certainly_wrong(miss.record)]
        if certain or chance < UNLIKELY:
            condition = narrowing.often_wrong(counts[-1], len(misses), len(asked))
            self._report_misses(condition, (certain or misses)[0])
            return True
        if chance < DOUBTFUL:
            why = say(
                "At about {tokens:,} tokens, {count} of {asked} needles were missed. Measure that "
                "rate with `dsv4lab needle`.",
                tokens=counts[-1],
                count=len(misses),
                asked=len(asked),
            )
            audit.card.leave_open("length", why)
        return False

    def _judge_isolated_misses(self) -> None:
        """Judge the misses that did not come again. A few are the model's; many are not."""
        card = self._audit.card
        asked = self._needles.asked
        misses = [each for each in asked if not is_right(each.record)]
        if not misses or self._needles.has_found_a_fault or card.has_failed("length"):
            return
        if stats.chance(len(misses), len(asked)) < UNLIKELY:
            shortest = min(misses, key=lambda miss: miss.probe.tokens)
            self._report_misses(random_misses(len(misses), len(asked)), shortest)
            return
        counts = sorted({miss.probe.tokens for miss in misses})
        line = say(
            "Needles that were missed, but not again with other keys: {count} of {asked}, at "
            "{places} tokens.",
            places=", ".join(f"{count:,}" for count in counts),
            count=len(misses),
            asked=len(asked),
        )
        card.note(line)

    def _report_misses(self, condition: Condition, example: Asked) -> None:
        probe, record = example
        to_try = advice.unless_leak(record, advice.CHECK_THE_INDEXER)
        self._audit.fail("length", condition, record, [probe], tries=8, advice=to_try)
