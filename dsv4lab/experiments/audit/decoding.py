"""The checks `decode` and `drafts`: decoding against prefill, and the share of accepted drafts."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from dsv4lab.base.files import Json
from dsv4lab.client import background, logprobs
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.metrics import ACCEPTED_DRAFTS
from dsv4lab.client.metrics import parse as parse_metrics
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import needle
from dsv4lab.experiments.audit.asking import NoLoad
from dsv4lab.experiments.audit.continuation import FEWEST_STEPS, Continuation, disagreement
from dsv4lab.experiments.audit.findings import AuditFinding, Condition, Fault
from dsv4lab.experiments.audit.probes import WORDS
from dsv4lab.experiments.audit.records import Counters
from dsv4lab.experiments.audit.requests import Request
from dsv4lab.experiments.audit.state import Audit
from dsv4lab.experiments.audit.streams import LONGEST_TOKENS
from dsv4lab.lab import Lab
from dsv4lab.profile.flags import speculation

DECODED_TOKENS = 144  # past the sliding window
LONG_DECODED_TOKENS = 32
MOST_TEXTS = 8  # short ones, in search of a single impossible token
REPLAY_TRIES = 16
FEWEST_DRAFTS = 32
LOWEST_ACCEPTANCE = 0.1
TO_TRY = say("Try --enforce-eager, then no --speculative-config.")
NO_LOGPROBS = say("The server gives no logprobs for a completion.")


class DecodingCase(NamedTuple):
    when: Sentence
    prompt: str
    max_tokens: int
    streams: int = 1


def check(audit: Audit) -> None:
    """Compare after a short prompt, after a long one, and among other streams."""
    print("Decoding against prefill")
    card = audit.card
    for case in _cases(audit):
        try:
            text = Continuation(audit.asker, case.prompt, case.max_tokens, case.streams)
        except NoLoad:
            card.leave_open("decode", background.NOT_HELD)
            continue
        if not text.steps and not card.has_judged("decode"):
            card.skip("decode", NO_LOGPROBS)
            return
        pairs = text.pairs()
        if evidence := disagreement(pairs):
            _report(audit, case.when, evidence, text, tries=1)
            return
        if evidence := text.impossible_token():
            _report(audit, case.when, evidence, text, tries=REPLAY_TRIES)
            return
        if len(pairs) >= FEWEST_STEPS:
            card.mark_judged("decode")
        else:
            why = say("{when}, the model gives too few steps to compare.", when=case.when)
            card.skip("decode", why)
    _look_for_impossible_tokens(audit)


def short_texts(audit: Audit) -> int:
    """How many short texts are decoded."""
    return min(1 + audit.settings.output_tokens // 256, MOST_TEXTS)


def _cases(audit: Audit) -> Iterator[DecodingCase]:
    known = audit.known
    seed = audit.lab.run.seed % 10**6
    opening = WORDS["opening"]
    yield DecodingCase(say("In decoding"), f"{seed + 1}.{opening}", DECODED_TOKENS)
    if len(known.sound_tokens) > 2:
        tokens = min(known.sound_tokens[2], known.limit - LONG_DECODED_TOKENS - 64, LONGEST_TOKENS)
        lab = audit.asker.writer.needle_labs["completion"]
        filler = needle.prompt(lab, needle.Trial(tokens, 0)).rpartition(" ...")[0]
        when = say("In decoding after a prompt of about {tokens:,} tokens", tokens=tokens)
        yield DecodingCase(when, f"{filler} ...{opening}", LONG_DECODED_TOKENS)
    if known.streams > 1:
        when = say("In decoding among {streams} concurrent streams", streams=known.streams)
        prompt = f"{seed + known.streams}.{opening}"
        yield DecodingCase(when, prompt, LONG_DECODED_TOKENS, known.streams)


def _look_for_impossible_tokens(audit: Audit) -> None:
    """Decode a few more short texts, since such a token may be rare."""
    seed = audit.lab.run.seed % 10**6
    for topic in WORDS["topics"][1 : short_texts(audit)]:
        title = WORDS["short"]["completion"].format(topic)
        text = Continuation(audit.asker, f"{seed}. {title}Once", DECODED_TOKENS)
        if evidence := text.impossible_token():
            _report(audit, say("In decoding"), evidence, text, tries=REPLAY_TRIES)
            return


def _report(
    audit: Audit, when: Sentence, evidence: Sentence, text: Continuation, tries: int
) -> None:
    body = {
        "prompt": text.prompt,
        "max_tokens": text.max_tokens,
        "logprobs": logprobs.TOP,
        "temperature": 0,
    }
    rounds = [[Request(path="/v1/completions", body=body)] * text.streams]
    condition = Condition(Fault.DECODING, when)
    audit.card.fail(AuditFinding("decode", condition, evidence, TO_TRY, rounds, tries))


def read_counters(lab: Lab, when: str) -> Counters:
    """Read and store what the server has counted. `when` names the moment of the audit."""

    def read(endpoint: Endpoint) -> Json:
        metrics = parse_metrics(endpoint.metrics())
        return {
            "outcome": "done",
            "drafted": metrics.get("spec_decode_num_draft_tokens", 0),
            "accepted": metrics.get(ACCEPTED_DRAFTS, 0),
            "cache_hits": metrics.get("prefix_cache_hits"),
            "served": int(metrics.get("prompt_tokens", 0) + metrics.get("generation_tokens", 0)),
        }

    return cast(Counters, lab.measure("audit_drafts", {"when": when}, read))


def check_drafts(audit: Audit, before: Counters, after: Counters) -> None:
    """Judge the drafts that were made for the needles. Any drafter can copy a passkey."""
    drafted = after["drafted"] - before["drafted"]
    accepted = after["accepted"] - before["accepted"]
    if drafted < FEWEST_DRAFTS or accepted < 0:  # too few, or a restart: take all since the start
        drafted = after["drafted"]
        accepted = after["accepted"]
    if drafted < FEWEST_DRAFTS:
        if speculation(audit.lab.profile.engine.flags):
            audit.card.skip("drafts", say("/metrics showed too few drafts."))
        return
    audit.card.mark_judged("drafts")
    if accepted < LOWEST_ACCEPTANCE * drafted:
        condition = Condition(Fault.REJECTED_DRAFTS, say("With speculative decoding"))
        evidence = say(
            "only {share:.0%} of {count:,} draft tokens were accepted, though the answers copy "
            "the prompt",
            share=accepted / drafted,
            count=int(drafted),
        )
        to_try = say("Try without --speculative-config, and measure GSM8K both ways.")
        audit.card.fail(AuditFinding("drafts", condition, evidence, to_try, rounds=[]))
