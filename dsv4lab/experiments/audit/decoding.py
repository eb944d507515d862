"""Decoding against a prefill of the same tokens, and how often a drafter is believed."""

from typing import Any

from dsv4lab import files
from dsv4lab.client import logprobs, traffic
from dsv4lab.client.logprobs import Step, steps_of
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import Endpoint, Json, Lab, needle
from dsv4lab.experiments.audit.probes import TEXT, WORDS, NoAnswer, Request
from dsv4lab.experiments.audit.state import Audit, Finding
from dsv4lab.experiments.audit.streams import LONGEST_TOKENS
from dsv4lab.profile.flags import speculation

DECODED_TOKENS = 144  # past the sliding window
LONG_DECODED_TOKENS = 32
CUTS = 8  # the steps that are prefilled one by one, where the prompt's own logprobs are no use
LONGEST_ECHO_CHARS = 400
FEWEST_STEPS, DISAGREEING_SHARE = 3, 0.25
FEWEST_DRAFTS, LOWEST_ACCEPTANCE = 32, 0.1


def _ask(lab: Lab, prompt: str, max_tokens: int, part: str, streams: int = 1) -> list[Step]:
    """The steps of one request. Empty if the server refuses it, or gives no logprobs."""

    def send(endpoint: Endpoint) -> Json:
        salt = f"{lab.run.seed}-{endpoint.start}-{part}-{streams}"
        return logprobs.ask(endpoint, prompt, max_tokens, salt, streams, echo=part == "echo")

    question = {"request": files.digest(prompt, max_tokens), "part": part, "streams": streams}
    record = lab.measure("audit_steps", question, send, recover=False)
    if logprobs.is_broken(record):
        raise NoAnswer([], record)
    return steps_of(record)


def compared(lab: Lab, prompt: str, max_tokens: int, streams: int) -> list[tuple[Step, Step]]:
    """Decode, prefill the same text, and pair the steps. The first token is the prefill's."""
    decoded = _ask(lab, prompt, max_tokens, "decode", streams)
    tokens = [step.token for step in decoded]
    if len(decoded) > FEWEST_STEPS and len(prompt) <= LONGEST_ECHO_CHARS:
        echoed = _ask(lab, prompt + "".join(tokens), 1, "echo")[:-1]
        pairs = zip(decoded[:0:-1], echoed[::-1], strict=False)
        if len(alike := [(a, b) for a, b in pairs if a.token == b.token]) > len(decoded) / 2:
            return alike[::-1]
    # A cut inside a word could be tokenized in another way.
    places = [at for at in range(1, len(tokens)) if tokens[at].startswith(" ")]
    places = places or list(range(1, len(tokens)))
    cuts = sorted({places[turn * len(places) // CUTS] for turn in range(CUTS) if places})
    prefilled = {at: _ask(lab, prompt + "".join(tokens[:at]), 1, "prefill") for at in cuts}
    return [(decoded[at], steps[0]) for at, steps in prefilled.items() if steps]


def disagreement(pairs: list[tuple[Step, Step]]) -> Sentence | None:
    """What shows that decoding is wrong. A few steps may differ, where a router is undecided."""
    apart = [pair for pair in pairs if logprobs.disagree(*pair)]
    if len(apart) < max(FEWEST_STEPS, DISAGREEING_SHARE * len(pairs)):
        return None
    if not all(step.top for pair in apart for step in pair):
        return say(TEXT["no_numbers"])
    decoded, prefilled = (max(step.top.items(), key=lambda item: item[1]) for step in apart[0])
    tops = {"decoded": "{!r} at {:.2f}".format(*decoded)}
    tops["prefilled"] = "{!r} at {:.2f}".format(*prefilled)
    return say(TEXT["apart"], count=len(apart), steps=len(pairs), **tops)


def check(audit: Audit) -> None:
    """Compare after a short prompt, after a long one, and among other streams."""
    print("Decoding against prefill")
    lab, opening = audit.asker.labs["completion"], WORDS["opening"]
    cases = [(0, DECODED_TOKENS, 1)]
    room = audit.limit - LONG_DECODED_TOKENS - 64
    cases += [(min(n, room), LONG_DECODED_TOKENS, 1) for n in audit.sound_tokens[2:3]]
    cases += [(0, LONG_DECODED_TOKENS, audit.streams)] if audit.streams > 1 else []
    for tokens, decoded, streams in cases:
        notes = f"{lab.run.seed % 10**6 + streams}."
        if tokens:
            whole = needle.prompt(lab, needle.Trial(min(tokens, LONGEST_TOKENS), 0))
            notes = whole.rpartition(" ...")[0] + " ..."
        if len(pairs := compared(lab, notes + opening, decoded, streams)) < FEWEST_STEPS:
            if "decode" not in audit.made:
                return audit.skip("decode", say(TEXT["no_logprobs"]))
            continue
        audit.made.add("decode")
        if evidence := disagreement(pairs):
            condition = say(TEXT["when decode"])
            if tokens:
                condition = say(TEXT["when decode long"], tokens=min(tokens, LONGEST_TOKENS))
            elif streams > 1:
                condition = say(TEXT["when decode streams"], streams=streams)
            body = {"prompt": notes + opening, "max_tokens": decoded, "logprobs": logprobs.TOP}
            request = Request(path="/v1/completions", body=body | {"temperature": 0})
            advice = say(TEXT["try decode"])
            finding = Finding("decode", condition, evidence, advice, [[request] * streams])
            return audit.findings.append(finding)
    return None


def draft_counts(lab: Lab, when: str) -> Any:
    """A record of how many tokens the server has drafted and accepted since it started."""

    def read(endpoint: Endpoint) -> Json:
        seen = traffic.parse_metrics(endpoint.metrics())
        drafted = seen.get("spec_decode_num_draft_tokens", 0)
        accepted = seen.get("spec_decode_num_accepted_tokens", 0)
        return {"outcome": "done", "drafted": drafted, "accepted": accepted}

    return lab.measure("audit_drafts", {"when": when}, read)


def drafts(audit: Audit, before: Json) -> None:
    """Judge the drafts that were made for the needles. Any drafter can copy a key."""
    after = draft_counts(audit.lab, "after")
    drafted, accepted = (after[name] - before[name] for name in ("drafted", "accepted"))
    if drafted < FEWEST_DRAFTS or accepted < 0:
        drafted, accepted = after["drafted"], after["accepted"]
    if drafted >= FEWEST_DRAFTS:
        audit.made.add("drafts")
        if accepted < LOWEST_ACCEPTANCE * drafted:
            evidence = say(TEXT["rejected"], share=accepted / drafted, count=int(drafted))
            condition, advice = say(TEXT["when drafts"]), say(TEXT["try drafts"])
            audit.findings.append(Finding("drafts", condition, evidence, advice, []))
    elif speculation(audit.lab.profile.engine.flags):
        audit.skip("drafts", say(TEXT["no_drafts"]))
