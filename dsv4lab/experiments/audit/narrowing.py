"""Given one wrong needle, find the pattern: all longer prompts, one remainder, or one boundary.

Say that the needle of 1,025 tokens is wrong. Its neighbours then tell:

    1,026 to 1,028   1,029   the server is wrong
    all wrong                past some length, which is then searched for
    some right       wrong   at a remainder modulo 4
    some right       right   at exactly that count, beside a block's boundary
"""

from dataclasses import replace

from dsv4lab.conclusion import say
from dsv4lab.experiments.audit import advice
from dsv4lab.experiments.audit.findings import Condition, Fault
from dsv4lab.experiments.audit.judging import is_garbled, is_right
from dsv4lab.experiments.audit.needles import STEADY_PASSKEYS, Asked, Needles
from dsv4lab.experiments.audit.probes import MIDDLE, Probe
from dsv4lab.model import COMPRESSION, WINDOW_TOKENS

HALVINGS = 4  # in the search for the shortest prompt that goes wrong


def often_wrong(tokens: int, missed: int, asked: int) -> Condition:
    text = say(
        "Often at a prompt length of about {tokens:,} tokens, with no steady pattern "
        "({count} of {asked} needles)",
        tokens=tokens,
        count=missed,
        asked=asked,
    )
    return Condition(Fault.OFTEN_AT_A_LENGTH, text)


def report_pattern(needles: Needles, wrong: Asked) -> None:
    """Ask the neighbours of a wrong needle, and report the finding that they show."""
    audit = needles.audit
    probe, record = wrong
    tokens = probe.tokens
    direction = 1 if tokens + COMPRESSION <= audit.known.longest_prompt else -1
    neighbours = [tokens + direction * step for step in range(1, COMPRESSION)]
    if probe.depth != MIDDLE or all(map(needles.fault_at, neighbours)):
        _report_length(needles, wrong)
        return

    same_remainder = tokens + direction * COMPRESSION
    repeats = bool(needles.fault_at(same_remainder))
    right_count = same_remainder
    if repeats:
        right_count = next(count for count in neighbours if not needles.fault_at(count))
    is_steady = _is_always(needles, tokens, right=False)
    is_steady = is_steady and _is_always(needles, right_count, right=True)
    if not is_steady:
        _report_no_pattern(needles, wrong)
        return

    if repeats:
        condition = _at_remainders(needles, tokens, neighbours)
    else:
        condition = _at_a_boundary(tokens, audit.known.block_tokens)
    if audit.known.sound_tokens:
        audit.card.mark_judged("length")
    to_try = say("Try --enforce-eager, then another --block-size or --max-num-batched-tokens.")
    audit.fail("token_count", condition, record, [probe], advice=advice.unless_leak(record, to_try))


def _is_always(needles: Needles, tokens: int, right: bool) -> bool:
    """Whether a count is right, or wrong, with every passkey. If not, a pattern may be chance."""
    asked = (needles.ask(tokens, MIDDLE, words) for words in range(STEADY_PASSKEYS))
    return all(is_right(each.record) == right for each in asked)


def _report_no_pattern(needles: Needles, wrong: Asked) -> None:
    audit = needles.audit
    probe, record = wrong
    near = [each for each in needles.asked if abs(each.probe.tokens - probe.tokens) <= COMPRESSION]
    missed = sum(not is_right(each.record) for each in near)
    check = audit.asker.check
    usual = advice.CHECK_THE_STACK if check == "short" else advice.CHECK_THE_INDEXER
    condition = often_wrong(probe.tokens, missed, len(near))
    audit.fail(check, condition, record, [probe], tries=8, advice=advice.unless_leak(record, usual))


def _at_remainders(needles: Needles, tokens: int, neighbours: list[int]) -> Condition:
    remainders = {count % COMPRESSION for count in (tokens, *neighbours) if needles.fault_at(count)}
    text = say(
        "At prompt lengths with a remainder of {remainders} modulo 4, such as {tokens:,} tokens",
        remainders=", ".join(map(str, sorted(remainders))),
        tokens=tokens,
    )
    return Condition(Fault.REMAINDER, text)


def _at_a_boundary(tokens: int, block_tokens: int) -> Condition:
    multiple = round(tokens / WINDOW_TOKENS) * WINDOW_TOKENS
    text = say(
        "At a prompt length of exactly {tokens:,} tokens (a multiple of {step}, {off:+}), and not "
        "near it",
        tokens=tokens,
        step=block_tokens if multiple % block_tokens == 0 else WINDOW_TOKENS,
        off=tokens - multiple,
    )
    return Condition(Fault.BOUNDARY, text)


def _report_length(needles: Needles, wrong: Asked) -> None:
    """Search for the length from which the server is wrong, by halving."""
    audit = needles.audit
    depth = wrong.probe.depth
    shorter = [count for count in needles.right_counts(depth) if count < wrong.probe.tokens]
    shorter = shorter or audit.known.sound_tokens
    if not shorter:
        _report_short(needles, wrong)
        return
    right_count = max(shorter)
    for _ in range(HALVINGS):
        middle = (right_count + wrong.probe.tokens) // 2
        if middle <= right_count:
            break
        if fault := needles.fault_at(middle, depth):
            wrong = fault
        else:
            right_count = middle
    condition = _past_a_length(needles, right_count, wrong.probe)
    to_try = advice.unless_leak(wrong.record, advice.CHECK_THE_INDEXER)
    audit.fail("length", condition, wrong.record, [wrong.probe], advice=to_try)


def _past_a_length(needles: Needles, right_count: int, wrong: Probe) -> Condition:
    # One needle that was found does not show that recall is sound there.
    below = [needles.ask(right_count, wrong.depth, words) for words in range(STEADY_PASSKEYS)]
    place = wrong.tokens, wrong.depth
    above = [each for each in needles.asked if (each.probe.tokens, each.probe.depth) == place]
    counts = {
        "right": right_count,
        "wrong": wrong.tokens,
        "found": sum(is_right(each.record) for each in below),
        "asked": len(below),
        "then_found": sum(is_right(each.record) for each in above),
        "then_asked": len(above),
    }
    if counts["found"] == len(below):
        text = say(
            "Past some prompt length (right at {right:,} tokens, wrong at {wrong:,}; needles "
            "found: {found} of {asked}, and {then_found} of {then_asked})",
            **counts,
        )
        return Condition(Fault.PAST_A_LENGTH, text)
    text = say(
        "More often as the prompt grows, with no sharp edge (at {right:,} and at {wrong:,} "
        "tokens, needles found: {found} of {asked}, and {then_found} of {then_asked})",
        **counts,
    )
    return Condition(Fault.FADING_RECALL, text)


def _report_short(needles: Needles, wrong: Asked) -> None:
    """Even the shortest needle is wrong: always, or only when its reply is not streamed."""
    audit = needles.audit
    probe, record = wrong
    streamed = (replace(probe, words=words, serial=1) for words in range(STEADY_PASSKEYS))
    if all(is_right(audit.asker.together([each])[0]) for each in streamed):
        text = say("When the reply is not streamed (streamed replies are right)")
        to_try = advice.unless_leak(record, advice.WITHOUT_PARSERS)
        audit.fail("short", Condition(Fault.NOT_STREAMED, text), record, [probe], advice=to_try)
        return
    story = Probe(audit.known.story_style)  # the smallest request that we have
    story_record = audit.asker.ask(story)
    if is_garbled(story_record):
        probe, record = story, story_record
    text = say(
        "Always, even for a short prompt of {tokens:,} tokens asked alone and greedily",
        tokens=record["prompt_tokens"] or probe.tokens,
    )
    to_try = advice.unless_leak(record, advice.CHECK_THE_STACK)
    audit.fail("short", Condition(Fault.ALWAYS, text), record, [probe], advice=to_try)
