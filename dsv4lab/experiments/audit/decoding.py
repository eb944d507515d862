"""Decoding against a prefill of the same tokens, and how often a drafter is believed."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import background, logprobs, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.logprobs import Step, steps_of
from dsv4lab.client.reply import PASSING
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import needle
from dsv4lab.experiments.audit.probes import WORDS, Asker, Declined, NoAnswer, NoLoad
from dsv4lab.experiments.audit.requests import Request
from dsv4lab.experiments.audit.state import Audit, Finding
from dsv4lab.experiments.audit.streams import LONGEST_TOKENS
from dsv4lab.lab import Lab
from dsv4lab.profile.flags import speculation

DECODED_TOKENS = 144  # past the sliding window
LONG_DECODED_TOKENS = 32
MOST_TEXTS = 8  # short ones, in search of a single impossible token
CUTS = 8  # the steps that are prefilled one by one, where the prompt's own logprobs are no use
LONGEST_ECHO_CHARS = 400
FEWEST_STEPS, DISAGREEING_SHARE = 3, 0.25
# A greedy token is impossible if a prefill puts it so many nats below its own likeliest. Less is
# enough if it is not among the five likeliest at all.
IMPOSSIBLE_GAP, UNLISTED_GAP = 5.0, 3.0
MOST_SUSPECTS = 4  # in one text
REPLAY_TRIES = 16
FEWEST_DRAFTS, LOWEST_ACCEPTANCE = 32, 0.1


def is_impossible(decoded: Step, prefilled: Step) -> bool:
    """Whether a prefill rules out the token that greedy decoding wrote."""
    token, top = decoded.token, prefilled.top
    if not top or not token or "\ufffd" in token or token.startswith("bytes:"):
        return False
    best = max(*top.values(), decoded.top.get(token, -math.inf))
    if token in top:
        return best - top[token] >= IMPOSSIBLE_GAP
    rest = max(1 - sum(map(math.exp, top.values())), 0.001)  # the logprobs are rounded
    return best - min(*top.values(), math.log(rest)) >= UNLISTED_GAP


def by_place(steps: list[Step]) -> dict[int, Step]:
    """Steps by the number of characters after them, which another tokenization does not move."""
    ends = itertools.accumulate((len(step.token) for step in reversed(steps)), initial=0)
    return dict(zip(ends, reversed(steps), strict=False))


@dataclass
class Text:
    """One greedy continuation, and the prefills that it is compared with."""

    asker: Asker
    prompt: str
    max_tokens: int
    streams: int = 1
    turn: int = 0  # another one asks again

    def __post_init__(self) -> None:
        record = self._ask("", self.max_tokens, "decode", self.streams)
        self.steps, self.prompt_tokens = steps_of(record), record["prompt_tokens"]
        self.echoed = self._echoed()

    def _ask(self, written: str, max_tokens: int, part: str, streams: int = 1) -> Any:
        """One request's record. It has no steps if the server refuses, or gives no logprobs."""
        prompt = self.prompt + written

        def send(endpoint: Endpoint) -> Json:
            salt = f"{self.asker.lab.run.seed}-{endpoint.start}-{part}-{streams}"
            return logprobs.ask(endpoint, prompt, max_tokens, salt, streams, echo=part == "echo")

        question = {"request": files.digest(prompt, max_tokens), "part": part, "streams": streams}
        question |= {"turn": self.turn} if self.turn else {}
        record = self.asker.under_load("audit_steps", question, send)
        if record["http_status"] in PASSING:
            raise Declined([], record)
        if logprobs.is_broken(record):
            raise NoAnswer([], record)
        if not background.held(record):
            raise NoLoad
        return record

    def _before(self, at: int) -> str:
        return "".join(step.token for step in self.steps[:at])

    def _echoed(self) -> dict[int, Step]:
        """What one prefill of the whole text gives for each step. Empty where that is no use."""
        count = len(self.steps)
        if count <= FEWEST_STEPS or len(self.prompt) > LONGEST_ECHO_CHARS:
            return {}
        theirs = by_place(steps_of(self._ask(self._before(count), 1, "echo"))[:-1])
        ours = by_place(self.steps)
        found = {}
        for at, (place, step) in zip(range(count - 1, 0, -1), ours.items(), strict=False):
            if place in theirs and theirs[place].token == step.token:
                found[at] = theirs[place]
        return dict(sorted(found.items())) if len(found) > count / 2 else {}

    def pairs(self) -> list[tuple[Step, Step]]:
        """Steps of decoding, each with its prefill. The first token is the prefill's own."""
        if self.echoed:
            return [(self.steps[at], prefilled) for at, prefilled in self.echoed.items()]
        # A cut inside a word could be tokenized in another way.
        every = range(1, len(self.steps))
        places = [at for at in every if self.steps[at].token.startswith(" ")] or list(every)
        cuts = sorted({places[turn * len(places) // CUTS] for turn in range(CUTS) if places})
        prefills = {at: steps_of(self._ask(self._before(at), 1, "prefill")) for at in cuts}
        return [(self.steps[at], steps[0]) for at, steps in prefills.items() if steps]

    def impossible_token(self) -> Sentence | None:
        """A single token that a prefill of exactly the text before it rules out."""
        if 2 * sum(step.token in step.top for step in self.steps) < len(self.steps):
            return None  # this server names its likeliest tokens in another way
        for at, step in itertools.islice(self._suspects(), 2 * MOST_SUSPECTS):
            record = self._ask(self._before(at), 1, "prefill")
            counted = self.prompt_tokens and record["prompt_tokens"]
            if counted and record["prompt_tokens"] != self.prompt_tokens + at:
                continue  # the text was read as other tokens than were written
            for prefilled in steps_of(record)[:1]:
                if is_impossible(step, prefilled):
                    best = max(prefilled.top, key=prefilled.top.__getitem__)
                    return say(
                        "step {step} wrote {token}, which a prefill of the same text finds "
                        "impossible (it expects {expected})",
                        step=at + 1,
                        token=repr(step.token),
                        expected=repr(best),
                    )
        return None

    def _suspects(self) -> Iterator[tuple[int, Step]]:
        """The steps that are worth a prefill of their own."""
        for at, step in enumerate(self.steps[1:], 1):
            is_unmatched = bool(self.echoed) and at not in self.echoed
            if is_unmatched or is_impossible(step, self.echoed.get(at, step)):
                yield at, step
        if not self.echoed and len(self.prompt) <= LONGEST_ECHO_CHARS:
            yield from self._where_it_differs()

    def _where_it_differs(self) -> Iterator[tuple[int, Step]]:
        """Without echo, decode again from within the text. At a fault, the two texts part."""
        start = 1
        for _ in range(MOST_SUSPECTS):
            if start >= len(self.steps):
                return
            again = steps_of(self._ask(self._before(start), len(self.steps) - start, "again"))
            pairs = enumerate(zip(self.steps[start:], again, strict=False), start)
            parting = next(((at, a, b) for at, (a, b) in pairs if a.token != b.token), None)
            if not parting:
                return
            at, first, second = parting
            yield from ((at, first), (at, second))
            start = at + 1


def disagreement(pairs: list[tuple[Step, Step]]) -> Sentence | None:
    """What shows that decoding is wrong. A few steps may differ, where a router is undecided."""
    apart = [pair for pair in pairs if logprobs.disagree(*pair)]
    if len(apart) < max(FEWEST_STEPS, DISAGREEING_SHARE * len(pairs)):
        return None
    if not all(step.top for pair in apart for step in pair):
        return say("the logprobs are missing or are not numbers")
    decoded, prefilled = (max(step.top.items(), key=lambda item: item[1]) for step in apart[0])
    tops = {"decoded": "{!r} at {:.2f}".format(*decoded)}
    tops["prefilled"] = "{!r} at {:.2f}".format(*prefilled)
    return say(
        "the logprobs differ from a prefill of the same tokens at {count} of {steps} steps: "
        "first {decoded}, against {prefilled}",
        count=len(apart),
        steps=len(pairs),
        **tops,
    )


def short_texts(audit: Audit) -> int:
    return min(1 + audit.settings.output_tokens // 256, MOST_TEXTS)


def _cases(audit: Audit) -> Iterator[tuple[Sentence, str, int, int]]:
    """Each case's condition and prompt, with its tokens to decode and its streams."""
    seed, opening = audit.lab.run.seed % 10**6, WORDS["opening"]
    yield say("In decoding"), f"{seed + 1}.{opening}", DECODED_TOKENS, 1
    for sound in audit.sound_tokens[2:3]:
        tokens = min(sound, audit.limit - LONG_DECODED_TOKENS - 64, LONGEST_TOKENS)
        whole = needle.prompt(audit.asker.labs["completion"], needle.Trial(tokens, 0))
        prompt = whole.rpartition(" ...")[0] + " ..." + opening
        yield (
            say("In decoding after a prompt of about {tokens:,} tokens", tokens=tokens),
            prompt,
            LONG_DECODED_TOKENS,
            1,
        )
    if audit.streams > 1:
        condition = say("In decoding among {streams} concurrent streams", streams=audit.streams)
        yield condition, f"{seed + audit.streams}.{opening}", LONG_DECODED_TOKENS, audit.streams


def _find(audit: Audit, condition: Sentence, evidence: Sentence, text: Text, tries: int) -> None:
    body = {"prompt": text.prompt, "max_tokens": text.max_tokens, "logprobs": logprobs.TOP}
    request = Request(path="/v1/completions", body=body | {"temperature": 0})
    rounds = [[request] * text.streams]
    advice = say("Try --enforce-eager, then no --speculative-config.")
    audit.findings.append(Finding("decode", condition, evidence, advice, rounds, tries))


def check(audit: Audit) -> None:
    """Compare after a short prompt, after a long one, and among other streams."""
    print("Decoding against prefill")
    for condition, prompt, max_tokens, streams in _cases(audit):
        try:
            text = Text(audit.asker, prompt, max_tokens, streams)
        except NoLoad:
            audit.leave_open("decode", background.NOT_HELD)
            continue
        if not text.steps and "decode" not in audit.made:
            return audit.skip("decode", say("The server gives no logprobs for a completion."))
        pairs = text.pairs()
        if evidence := disagreement(pairs):
            return _find(audit, condition, evidence, text, 1)
        if evidence := text.impossible_token():
            return _find(audit, condition, evidence, text, REPLAY_TRIES)
        if len(pairs) >= FEWEST_STEPS:
            audit.made.add("decode")
        else:
            why = say("{when}, the model gives too few steps to compare.", when=condition)
            audit.skip("decode", why)
    for topic in WORDS["topics"][1 : short_texts(audit)]:
        prompt = f"{audit.lab.run.seed % 10**6}. {WORDS['short']['completion'].format(topic)}Once"
        text = Text(audit.asker, prompt, DECODED_TOKENS)
        if evidence := text.impossible_token():
            return _find(audit, say("In decoding"), evidence, text, REPLAY_TRIES)
    return None


def counters(lab: Lab, when: str) -> Any:
    """A record of what the server has counted since it started. None is what it does not say."""

    def read(endpoint: Endpoint) -> Json:
        seen = traffic.parse_metrics(endpoint.metrics())
        return {
            "outcome": "done",
            "drafted": seen.get("spec_decode_num_draft_tokens", 0),
            "accepted": seen.get("spec_decode_num_accepted_tokens", 0),
            "cache_hits": seen.get("prefix_cache_hits"),
            "served": int(seen.get("prompt_tokens", 0) + seen.get("generation_tokens", 0)),
        }

    return lab.measure("audit_drafts", {"when": when}, read)


def drafts(audit: Audit, before: Json, after: Json) -> None:
    """Judge the drafts that were made for the needles. Any drafter can copy a key."""
    drafted, accepted = (after[name] - before[name] for name in ("drafted", "accepted"))
    if drafted < FEWEST_DRAFTS or accepted < 0:
        drafted, accepted = after["drafted"], after["accepted"]
    if drafted >= FEWEST_DRAFTS:
        audit.made.add("drafts")
        if accepted < LOWEST_ACCEPTANCE * drafted:
            evidence = say(
                "only {share:.0%} of {count:,} draft tokens were accepted, though the answers "
                "copy the prompt",
                share=accepted / drafted,
                count=int(drafted),
            )
            condition, advice = (
                say("With speculative decoding"),
                say("Try without --speculative-config, and measure GSM8K both ways."),
            )
            audit.findings.append(Finding("drafts", condition, evidence, advice, []))
    elif speculation(audit.lab.profile.engine.flags):
        audit.skip("drafts", say("/metrics showed too few drafts."))
