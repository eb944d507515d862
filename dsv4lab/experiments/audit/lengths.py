"""Needles asked alone: by length, by exact token count, and again from the prefix cache."""

import itertools
import re
from dataclasses import replace

from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import say
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.audit import cache_use
from dsv4lab.experiments.audit.probes import MIDDLE, Probe, Refused
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.state import (
    DOUBTFUL,
    NO_LIMIT,
    TRY_PARSERS,
    UNLIKELY,
    Audit,
    is_certain,
    is_leak,
    is_right,
    is_wrong,
)
from dsv4lab.model import COMPRESSION, WINDOW_TOKENS

Asked = tuple[Probe, AuditRecord]
CONFIRMING_MISSES, CLEARING_PASSES = 4, 2
STEADY_KEYS, CHAT_TRIES = 5, 8
NEAR_THE_LIMIT = 0.85
THINKING_TOKENS, MOST_EXTRA_TOKENS = 2048, 8
TOO_LONG = re.compile("length|too long|context|tokens", re.IGNORECASE)
HALVINGS = 4  # in the search for the shortest prompt that goes wrong
MOST_AT_ONE_LENGTH = 24  # needles, while the misses there may be chance
MOST_CUT_OFF = 3  # needles in a row, while the model thinks


class StillThinking(Exception):
    """The model's thinking leaves it no tokens for an answer."""


def _evades(record: AuditRecord) -> bool:
    """Whether a reply is in form, and gives nothing like a key."""
    return not (is_certain(record) or needle.names_a_key(record["answer"]))


class Lengths:
    """Goes up through the lengths, and stops at the first that is wrong."""

    def __init__(self, audit: Audit) -> None:
        self.audit, self.asker = audit, audit.asker
        self.verdicts: dict[tuple[int, float], Asked | None] = {}  # by count and depth
        self.asked: dict[Probe, AuditRecord] = {}
        self.again: list[AuditRecord] = []  # needles that were right cold, asked again
        self.has_controlled = False  # a needle that was right has been asked again after a miss
        self.postponed: int | None = None  # the length at which a needle at the start is still due

    def run(self) -> None:
        audit = self.audit
        self._calibrate()
        for counts in audit.counts:
            try:
                if not self._group(counts):
                    if counts != audit.counts[-1]:
                        audit.leave_open(
                            "length",
                            say(
                                "Prompts beyond {tokens:,} tokens were not asked, since a "
                                "shorter one went wrong.",
                                tokens=counts[-1],
                            ),
                        )
                    return
            except Refused as error:  # a server that states no limit may still have one
                status = error.record["http_status"]
                too_long = status == 413 or (status == 400 and TOO_LONG.search(error.reason))
                if not (too_long and audit.limit == NO_LIMIT and audit.sound_tokens):
                    raise
                audit.skip(
                    "length",
                    say(
                        "The server refused a prompt of {tokens:,} tokens: {error}",
                        tokens=counts[0],
                        error=error.reason,
                    ),
                )
                break

    def finish(self) -> None:
        """Ask the longest prompt's needle at the start. It waits until the cache has been used."""
        if self.postponed:
            print(f"A needle at the start of {self.postponed:,} tokens")
            self.asker.check = "length"
            if wrong := self._from_the_start(self.postponed):
                self._name(*wrong)
            self.postponed = None

    def _calibrate(self) -> None:
        """Learn from the first needle how to ask: the style, room to think, and the usage."""
        audit, tokens = self.audit, self.audit.counts[0][0]
        self.asker.check = "short"
        try:
            record = self.asker.ask(audit.needle(tokens))
        except Refused as error:
            if audit.style != "chat":
                raise
            audit.style = audit.story_style = "completion"
            audit.skip(
                "short",
                say(
                    "The server refused a chat request, so completions were used: {error}",
                    error=error.reason,
                ),
            )
            record = self.asker.ask(audit.needle(tokens))
        if record["reasoning"]:
            audit.answer_tokens = max(audit.answer_tokens, min(THINKING_TOKENS, audit.limit // 4))
        if abs(missing := tokens - (record["prompt_tokens"] or tokens)) < MOST_EXTRA_TOKENS:
            audit.extra = missing

    def _group(self, counts: list[int]) -> bool:
        """Ask the counts of one length. False if the server is wrong there."""
        audit, is_first = self.audit, not self.audit.sound_tokens
        self.asker.check = "short" if is_first else "length"
        print(f"Needles of {counts[0]:,} to {counts[-1]:,} tokens")
        wrong = next(filter(None, map(self.wrong, counts)), None)
        is_long = counts[0] > 3 * WINDOW_TOKENS
        if not wrong and is_long and counts != audit.counts[-1]:
            wrong = self._from_the_start(counts[-1])
        if wrong:
            self._name(*wrong)
            return False
        if self._misses_often(counts):
            return False
        if is_long and counts == audit.counts[-1]:
            self.postponed = counts[-1]
        right = [(p, r) for p, r in self.asked.items() if p.tokens in counts and is_right(r)]
        audit.sound_words[counts[0]] = right[0][0].words
        audit.made |= {self.asker.check, "token_count"}
        if audit.status("cache") != "failed":
            self._again(right)
        return True

    def _misses_often(self, counts: list[int]) -> bool:
        """Judge the rate of misses at one length. While it is doubtful, ask more needles there."""
        if self.audit.lab.strength == "weak":
            return False
        for words in itertools.count(STEADY_KEYS):
            here = [(p, r) for p, r in self.asked.items() if p.tokens in counts]
            misses = [(probe, record) for probe, record in here if not is_right(record)]
            chance = stats.chance(len(misses), len(here))
            if not UNLIKELY <= chance < 10 * DOUBTFUL or len(here) >= MOST_AT_ONE_LENGTH:
                break
            self.ask(counts[words % len(counts)], MIDDLE, words)
        facts = {"tokens": counts[-1], "count": len(misses), "asked": len(here)}
        shown = [miss for miss in misses if is_certain(miss[1])] or misses
        if chance < UNLIKELY or any(is_certain(record) for _, record in misses):
            probe, record = shown[0]
            self.audit.find(
                "length",
                say(
                    "Often at a prompt length of about {tokens:,} tokens, with no steady "
                    "pattern ({count} of {asked} needles)",
                    **facts,
                ),
                record,
                [probe],
                tries=8,
            )
            return True
        if chance < DOUBTFUL:
            self.audit.leave_open(
                "length",
                say(
                    "At about {tokens:,} tokens, {count} of {asked} needles were missed. "
                    "Measure that rate with `dsv4lab needle`.",
                    **facts,
                ),
            )
        return False

    def _from_the_start(self, tokens: int) -> Asked | None:
        """Ask a needle at the start. A small model loses sight of that just short of its limit.

        That is excused if it gives no key at all. DeepSeek-V4's own limit lies far beyond.
        """
        audit, nearly = self.audit, int(NEAR_THE_LIMIT * self.audit.limit)
        wrong = self.wrong(tokens, 0.0)
        if not wrong or tokens <= nearly or not _evades(wrong[1]) or audit.lab.strength == "strong":
            return wrong
        if shorter := self.wrong(nearly, 0.0):
            return shorter
        del self.verdicts[tokens, 0.0]
        self.asked = {p: r for p, r in self.asked.items() if (p.tokens, p.depth) != (tokens, 0.0)}
        audit.skip(
            "length",
            say(
                "A needle at the very start was found at {right:,} tokens, and not at "
                "{tokens:,}. That is so near the limit that it may be the model's own, and it "
                "was not judged.",
                tokens=tokens,
                right=nearly,
            ),
        )
        return None

    def ask(self, tokens: int, depth: float, words: int) -> Asked:
        """Ask one needle, and once more if its count came out wrong."""
        for serial in range(MOST_CUT_OFF):
            probe = self.audit.needle(tokens, depth=depth, words=words, serial=serial)
            record = self.asker.ask(probe)
            if is_right(record) or is_wrong(record):
                break
        else:
            raise StillThinking
        if _evades(record) and self._leaves_chat(probe):
            return self.ask(tokens, depth, words)
        self.asked[probe], missing = record, tokens - (record["prompt_tokens"] or tokens)
        if depth == MIDDLE and 0 < abs(missing) < MOST_EXTRA_TOKENS and not is_certain(record):
            probe = replace(probe, extra=probe.extra + missing)
            record = self.asked[probe] = self.asker.ask(probe)
        is_new = probe not in self.audit.right_at_first
        if is_new and is_right(record) and not any(self.verdicts.values()):
            self.audit.right_at_first.append(probe)
        return probe, record

    def _leaves_chat(self, evaded: Probe) -> bool:
        """Turn to completions, for a small model that in chat at times only talks about the key."""
        audit = self.audit
        if audit.style != "chat" or audit.lab.strength == "strong" or any(self.verdicts.values()):
            return False
        try:
            if not is_right(self.asker.ask(replace(evaded, style="completion", extra=0))):
                return False
        except Refused:
            return False
        short = (audit.needle(audit.counts[0][0], words=words) for words in range(CHAT_TRIES))
        if works := any(is_right(self.asker.ask(probe)) for probe in short):
            audit.style, audit.extra = "completion", 0
            audit.skip(
                "length",
                say(
                    "In chat the model gave no key at {tokens:,} tokens, and as a completion "
                    "it found it. So from there on the needles were completions.",
                    tokens=evaded.tokens,
                ),
            )
        return works

    def wrong(self, tokens: int, depth: float = MIDDLE) -> Asked | None:
        """The request that shows the server wrong at this count, if it is.

        A flaw shows that at once. A miss must come again with other keys: four times for the
        first finding, and twice while that is narrowed down.
        """
        if (tokens, depth) not in self.verdicts:
            needed = 2 if any(self.verdicts.values()) else CONFIRMING_MISSES
            misses: list[Asked] = []
            for words in itertools.count():
                _, record = asked = self.ask(tokens, depth, words)
                misses += [] if is_right(record) else [asked]
                if is_certain(record) or len(misses) == needed:
                    self.verdicts[tokens, depth] = asked
                    break
                if not misses or words + 1 - len(misses) == CLEARING_PASSES:
                    self.verdicts[tokens, depth] = None
                    break
        return self.verdicts[tokens, depth]

    def _name(self, probe: Probe, record: AuditRecord) -> None:
        """Find out whether all longer prompts go wrong, or one remainder, or one boundary."""
        audit, tokens = self.audit, probe.tokens
        if record["outcome"] == "truncated":
            condition = say("At a prompt length of {tokens:,} tokens", tokens=tokens)
            advice = say(
                "Raise --max-model-len, and turn off truncate_prompt_tokens or a proxy's own "
                "truncation."
            )
            return audit.find("length", condition, record, [probe], advice=advice)
        self.has_controlled = True
        if cache_use.has_turned(audit):
            return None
        way = 1 if tokens + COMPRESSION <= audit.ceiling else -1
        beside = [tokens + way * step for step in range(1, COMPRESSION)]
        if probe.depth != MIDDLE or all(map(self.wrong, beside)):
            return self._from_which_length(probe, record)
        same_remainder = tokens + way * COMPRESSION
        repeats = bool(self.wrong(same_remainder))
        right = next(n for n in beside if not self.wrong(n)) if repeats else same_remainder
        if not (self._is_steady(tokens, False) and self._is_steady(right, True)):
            near = [r for p, r in self.asked.items() if abs(p.tokens - tokens) <= COMPRESSION]
            counts = {"count": sum(not is_right(r) for r in near), "asked": len(near)}
            condition = say(
                "Often at a prompt length of about {tokens:,} tokens, with no steady pattern "
                "({count} of {asked} needles)",
                tokens=tokens,
                **counts,
            )
            return audit.find(self.asker.check, condition, record, [probe], tries=8)
        if repeats:
            found = sorted({n % COMPRESSION for n in (tokens, *beside) if self.wrong(n)})
            remainders = ", ".join(map(str, found))
            condition = say(
                "At prompt lengths with a remainder of {remainders} modulo 4, such as "
                "{tokens:,} tokens",
                remainders=remainders,
                tokens=tokens,
            )
        else:
            multiple = round(tokens / WINDOW_TOKENS) * WINDOW_TOKENS
            step = audit.block if multiple % audit.block == 0 else WINDOW_TOKENS
            condition = say(
                "At a prompt length of exactly {tokens:,} tokens (a multiple of {step}, "
                "{off:+}), and not near it",
                tokens=tokens,
                step=step,
                off=tokens - multiple,
            )
        audit.made |= {"length"} if audit.sound_tokens else set()
        return audit.find("token_count", condition, record, [probe])

    def _is_steady(self, tokens: int, right: bool) -> bool:
        """Whether a count is right, or wrong, with every key. If not, a pattern may be chance."""
        records = (self.ask(tokens, MIDDLE, words)[1] for words in range(STEADY_KEYS))
        return all(is_right(record) == right for record in records)

    def _from_which_length(self, probe: Probe, record: AuditRecord) -> None:
        audit = self.audit
        right = [n for (n, d), wrong in self.verdicts.items() if d == probe.depth and not wrong]
        if not (shorter := [n for n in right if n < probe.tokens] or audit.sound_tokens):
            if self._only_when_whole(probe, record):
                return None
            story = Probe(audit.story_style)  # the smallest request that we have
            if "flaw" in (told := self.asker.ask(story)):
                probe, record = story, told
            tokens = record["prompt_tokens"] or probe.tokens
            return audit.find(
                "short",
                say(
                    "Always, even for a short prompt of {tokens:,} tokens asked alone and greedily",
                    tokens=tokens,
                ),
                record,
                [probe],
            )
        low = max(shorter)
        for _ in range(HALVINGS):
            if (middle := (low + probe.tokens) // 2) > low:
                if wrong := self.wrong(middle, probe.depth):
                    probe, record = wrong
                else:
                    low = middle
        # One needle that was found does not show that recall is sound there.
        below = [self.ask(low, probe.depth, words)[1] for words in range(STEADY_KEYS)]
        place = probe.tokens, probe.depth
        above = [r for p, r in self.asked.items() if (p.tokens, p.depth) == place]
        text = (
            "Past some prompt length (right at {right:,} tokens, wrong at {wrong:,}; needles "
            "found: {found} of {asked}, and {then_found} of {then_asked})"
        )
        if not all(map(is_right, below)):
            text = (
                "More often as the prompt grows, with no sharp edge (at {right:,} and at {wrong:,} "
                "tokens, needles found: {found} of {asked}, and {then_found} of {then_asked})"
            )
        counts = {"found": sum(map(is_right, below)), "asked": len(below)}
        counts |= {"then_found": sum(map(is_right, above)), "then_asked": len(above)}
        condition = say(text, right=low, wrong=probe.tokens, **counts)
        return audit.find("length", condition, record, [probe])

    def _only_when_whole(self, probe: Probe, record: AuditRecord) -> bool:
        """Make a finding if the same needles are right when they are streamed."""
        twins = [replace(probe, words=words, serial=1) for words in range(STEADY_KEYS)]
        if not all(is_right(self.asker.together([twin])[0]) for twin in twins):
            return False
        condition = say("When the reply is not streamed (streamed replies are right)")
        advice = (
            TRY_PARSERS
            if is_leak(record)
            else say(
                "Try without --tool-call-parser and --reasoning-parser, and without any proxy."
            )
        )
        self.audit.find("short", condition, record, [probe], advice=advice)
        return True

    def _again(self, right: list[Asked]) -> None:
        """Ask again what was right cold, the latest first. Without a cache hit, once is enough."""
        self.asker.check, misses = "cache", []
        for probe, cold in right[::-1][:4]:
            record = self.asker.ask(probe, again=1)
            if record["start"] != cold["start"]:  # a restart emptied the cache, so that filled it
                record = self.asker.ask(probe, again=2)
            self.again.append(record)
            misses += [] if is_right(record) else [record]
            if is_certain(record) or len(misses) == min(3, len(right)):
                condition = say(
                    "On a prefix cache hit, when a prompt of {tokens:,} tokens that was right "
                    "cold is asked again",
                    tokens=probe.tokens,
                )
                return self.audit.find("cache", condition, record, [probe], [probe])
            if not (misses or hit_cache(record)):
                break
        return None

    def judge_cache(self, hit_tokens: float | None) -> None:
        """Judge the needles that were asked again. `hit_tokens` is what /metrics counted."""
        audit = self.audit
        if audit.status("cache") == "failed" or not self.again:
            return
        if misses := sum(map(is_wrong, self.again)):
            line = say(
                "Needles that were found cold and missed from the cache, too few to judge: "
                "{count}.",
                count=misses,
            )
            if stats.chance(misses, len(self.again)) < DOUBTFUL:
                audit.leave_open("cache", line)
            else:
                audit.notes.append(line)
        hits = {hit_cache(record) for record in self.again}
        tokens = sum(record["target_tokens"] for record in self.again)
        if True in hits or (None in hits and (hit_tokens or 0) >= tokens / 2):
            audit.made.add("cache")
        elif False in hits or hit_tokens is not None:
            audit.skip("cache", say("The prefix cache served no prompt."))
        else:
            audit.skip(
                "cache",
                say(
                    "The server does not report cached tokens, so the repeated prompts may "
                    "not have met the cache."
                ),
            )

    def stray_misses(self) -> None:
        """Judge the misses that did not come again. A few are the model's; many are not."""
        misses = [(probe, record) for probe, record in self.asked.items() if not is_right(record)]
        if not misses or any(self.verdicts.values()) or self.audit.status("length") == "failed":
            return
        counts = {"count": len(misses), "asked": len(self.asked)}
        if stats.chance(len(misses), len(self.asked)) < UNLIKELY:
            probe, record = min(misses, key=lambda miss: miss[0].tokens)
            self.audit.find(
                "length",
                say(
                    "At random lengths ({count} of {asked} needles, too many for chance)", **counts
                ),
                record,
                [probe],
                tries=8,
            )
        else:
            places = ", ".join(f"{n:,}" for n in sorted({probe.tokens for probe, _ in misses}))
            self.audit.notes.append(
                say(
                    "Needles that were missed, but not again with other keys: {count} of "
                    "{asked}, at {places} tokens.",
                    places=places,
                    **counts,
                )
            )

    def what_was_not_seen(self) -> None:
        audit = self.audit
        if (longest := max(audit.settings.lengths, default=0)) > audit.limit:
            audit.skip(
                "length",
                say(
                    "A length of {tokens:,} is over the server's limit, so it was shortened "
                    "to fit {limit:,}.",
                    tokens=longest,
                    limit=audit.limit,
                ),
            )
        reached = {record["prompt_tokens"] for record in self.asked.values()}
        planned = [n for group in audit.counts if group[0] in audit.sound_tokens for n in group]
        if inexact := [n for n in planned if n not in reached]:
            audit.skip(
                "token_count",
                say(
                    "These counts were not reached, or the server does not report its counts: "
                    "{counts}.",
                    counts=", ".join(map(str, inexact)),
                ),
            )
            audit.made -= {"token_count"} if inexact == planned else set()
