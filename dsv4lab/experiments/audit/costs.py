"""What an audit will ask for, before it starts."""

import math

from dsv4lab.conclusion import Sentence, say, seconds_label
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import chats, continuation, decoding, streams, usage
from dsv4lab.experiments.audit.requests import SHORT_ANSWER_TOKENS
from dsv4lab.experiments.audit.state import Audit
from dsv4lab.lab import Lab

# About so many tokens has each of the small prompts.
STORY_TOKENS = 24
CHAT_TOKENS = 44
TOOL_TOKENS = 200
OTHER_STREAM_TOKENS = 70  # and as many are written
THOUGHT_TOKENS = 100  # of a chat's reply
CHAT_MODES = 4


def example(lab: Lab) -> str:
    """The first prompt that the audit sends."""
    audit = Audit.begin(lab)
    shortest = audit.token_counts()[0][0]
    return audit.asker.request(audit.known.needle(shortest)).prompt


def cost(lab: Lab) -> list[Sentence]:
    """What the audit of a healthy server asks for. The time comes from this run's needles."""
    audit = Audit.begin(lab)
    cold, cached = _needle_sizes(audit)
    small, written = _small_prompts(audit)
    cold += small
    lines = [
        say(
            "The audit sends about {requests:,} requests, with {prompt:,} tokens to prefill "
            "and about {output:,} to write. It asks up to {again:,} tokens again, which a "
            "prefix cache makes cheap.",
            requests=len(cold) + len(cached),
            prompt=sum(cold),
            again=sum(cached),
            output=written,
        )
    ]
    seconds = _prefill_seconds(lab, cold)
    if seconds is not None:
        time = seconds_label(max(seconds, 1))
        lines.append(say("Going by this run's needles, the prefills take about {time}.", time=time))
    lines.append(
        say(
            "A server without /tokenize gets one more prefill of each length. Confirming a "
            "miss, or narrowing down a finding, takes more requests of that size or smaller."
        )
    )
    return lines


def _needle_sizes(audit: Audit) -> tuple[list[int], list[int]]:
    """The tokens of each long prompt: those that are asked cold, and those asked again."""
    groups = audit.token_counts()
    long_groups = groups[2:]
    every_count = [count for group in groups for count in group]
    at_the_start = [group[-1] for group in long_groups]
    in_streams = streams.sizes(audit, [group[0] for group in groups], audit.settings.streams)
    before_decoding = [min(group[0], streams.LONGEST_TOKENS) for group in long_groups[:1]]
    at_the_end = groups[0][0]
    cold = [*every_count, *at_the_start, *in_streams, at_the_end, *before_decoding * 2]
    cached = every_count + before_decoding * continuation.CUTS
    return cold, cached


def _small_prompts(audit: Audit) -> tuple[list[int], int]:
    """The tokens of each story, chat and short text, and how many tokens their replies have."""
    settings = audit.settings
    num_stories = math.ceil(settings.samples / settings.streams) * settings.streams + 2
    num_shapes = len(chats.CONVERSATIONS | chats.RARE_CONVERSATIONS | chats.FORMATS) + 1
    num_chats = CHAT_MODES * num_shapes + 2 * usage.THOUGHTS + 3
    num_texts = decoding.short_texts(audit) + 1
    sizes = [STORY_TOKENS] * (num_stories + num_texts)
    sizes += [CHAT_TOKENS] * num_chats
    sizes += [TOOL_TOKENS] * CHAT_MODES * len(chats.TOOL_USES)
    sizes += [decoding.DECODED_TOKENS] * num_texts
    sizes += [OTHER_STREAM_TOKENS] * settings.streams
    written = num_stories * SHORT_ANSWER_TOKENS
    written += min(settings.output_tokens, audit.known.limit)
    written += num_chats * THOUGHT_TOKENS
    written += num_texts * decoding.DECODED_TOKENS
    written += settings.streams * OTHER_STREAM_TOKENS
    return sizes, written


def _prefill_seconds(lab: Lab, sizes: list[int]) -> float | None:
    """The time for these prompts, each at the speed of this run's needle of the nearest length."""
    found = [r for r in stats.cold(lab.run.records.of("needle")) if r["outcome"] == "pass"]
    seconds_per_token = {r["target_tokens"]: r["seconds"] / r["target_tokens"] for r in found}
    if not seconds_per_token:
        return None

    def seconds(size: int) -> float:
        nearest = min(seconds_per_token, key=lambda length: abs(length - size))
        return float(size * seconds_per_token[nearest])

    return sum(map(seconds, sizes))
