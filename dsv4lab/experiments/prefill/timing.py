"""Timed requests with long prompts that no cache has seen."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client import form, prompts, stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply, hit_cache
from dsv4lab.conclusion import tokens_label
from dsv4lab.experiments import Duration, needle, stats
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.prefill.failures import WRONG_PASSKEY
from dsv4lab.lab import Hook, Lab
from dsv4lab.runs.records import Timing


def fresh_prompt(lab: Lab, tokens: int, max_tokens: int = 1) -> str:
    """A needle prompt that differs from every earlier one in its first tokens."""
    lab = lab.at({"needle": {"max_tokens": max_tokens, "task": "single"}})
    heading = prompts.WORDS["headings"][NeedleSettings.of(lab.profile).language]
    serial = 10**5 + secrets.randbelow(9 * 10**5)
    return needle.prompt(lab, needle.Trial(tokens, 0), heading=heading.format(serial))


def cold(lab: Lab, question: Json, prepare: Hook = None, kind: str = "prefill") -> Timing:
    """Time the first token of a new prompt of `question["target_tokens"]` tokens."""
    tokens = question["target_tokens"]

    def request(endpoint: Endpoint) -> Json:
        return _time(lab, endpoint, fresh_prompt(lab, tokens), tokens, max_tokens=1)

    record: Timing = lab.measure(kind, question, request, prepare=prepare)
    return record


def cold_then_cached(lab: Lab, tokens: int, repeat: int) -> Timing:
    """Time a new prompt, and then the same one. The second timing is the record's `again`.

    One token cannot show that a server is garbled, so the second time gets a whole answer.
    """
    answer_tokens = NeedleSettings.of(lab.profile).max_tokens

    def request(endpoint: Endpoint) -> Json:
        prompt = fresh_prompt(lab, tokens, answer_tokens)
        first = _time(lab, endpoint, prompt, tokens, max_tokens=1)
        again = None if first["error"] else _time(lab, endpoint, prompt, tokens, answer_tokens)
        return first | {"again": again}

    def was_cold(record: Timing) -> bool:
        return not hit_cache(record)

    question = {"target_tokens": tokens, "repeat": repeat}
    record: Timing = lab.measure("prefill_pair", question, request, valid=was_cold)
    return record


def warm_up(lab: Lab, tokens: int) -> Timing:
    """Warm this start of the server. Its first prompt of a size pays for compiling kernels."""
    while True:
        question = {"target_tokens": tokens, "warms": lab.endpoint.start}
        record: Timing = lab.stored("warmup", question) or cold(lab, question, kind="warmup")
        if record["warms"] == lab.endpoint.start:  # or else the server was replaced meanwhile
            return record


def behind(lab: Lab, question: Json, prepare: Hook = None, answer_tokens: int = 1) -> Timing:
    """Time a short request that is sent just after one of `question["target_tokens"]` tokens.

    With more `answer_tokens` than one, the long request's answer is judged too.
    """
    tokens = question["target_tokens"]
    style = NeedleSettings.of(lab.profile).style

    def request(endpoint: Endpoint) -> Json:
        long_prompt = fresh_prompt(lab, tokens, answer_tokens)
        (alone,) = stream.ask(endpoint, [_short_prompt()], style, max_tokens=1)
        payloads = [
            stream.encode(endpoint, long_prompt, style, max_tokens=answer_tokens),
            stream.encode(endpoint, _short_prompt(), style, max_tokens=1),
        ]
        gap_s = 0.1 + tokens * 4e-6  # until the long one has been tokenized
        long, short = stream.send(endpoint, payloads, style, gap_s)
        long = long.unless_truncated(needle.fitting(lab, tokens, answer_tokens))

        failed = [reply for reply in (alone, short, long) if reply.failure]
        overlapped = short.sent < long.sent + (long.ttft_s or 0)
        result = (failed[0] if failed else short).record() | {
            "ttft_s": short.ttft_s if overlapped and not failed else None,
            "alone_ttft_s": alone.ttft_s,
            "long_ttft_s": long.ttft_s,
            "prompt_tokens": long.prompt_tokens,
            "cached_tokens": long.cached_tokens,
            "seconds": long.seconds,
        }
        if answer_tokens > 1:
            flaw = _inspected(lab, long, long_prompt, tokens).flaw
            if flaw:
                result["flaw"] = flaw.kind
        return result

    record: Timing = lab.measure("isolation", question, request, prepare=prepare)
    return record


def durations(records: list[Any]) -> Iterator[Duration]:
    """Each cold timing among a stage's records, for `compare`."""
    for record in records:
        if record["kind"] in ("prefill", "prefill_pair", "isolation") and stats.usable([record]):
            where = "behind" if record["kind"] == "isolation" else "at"
            length = tokens_label(record["target_tokens"])
            what = f"{needle.place_of(record)}: TTFT s {where} {length}"
            yield Duration(what, record["ttft_s"], record.get("start"))


def _short_prompt() -> str:
    return f"{secrets.randbelow(10**6)}. Name a colour."


def _time(lab: Lab, endpoint: Endpoint, prompt: str, tokens: int, max_tokens: int) -> Json:
    style = NeedleSettings.of(lab.profile).style
    (reply,) = stream.ask(endpoint, [prompt], style, max_tokens=max_tokens)
    reply = reply.unless_truncated(needle.fitting(lab, tokens, max_tokens))
    tok_s = reply.prompt_tokens / reply.ttft_s if reply.ttft_s and reply.prompt_tokens else None
    judged = _inspected(lab, reply, prompt, tokens) if max_tokens > 1 else reply
    return judged.record() | {"ttft_s": reply.ttft_s, "prefill_tok_s": tok_s}


def _inspected(lab: Lab, reply: Reply, prompt: str, tokens: int) -> Reply:
    """The whole answer to a fresh prompt, marked with any flaw.

    Where the profile allows no missed needle, a wrong passkey counts as a flaw.
    """
    settings = NeedleSettings.of(lab.profile)
    if settings.style == "completion":  # it may go on with the prompt
        reply = reply.inspected(prompt, "weak", copies=True)
    else:
        reply = reply.inspected(prompt, lab.strength)
    if reply.flaw or lab.strength == "weak" or settings.pass_mark < 1:
        return reply
    task = needle.task_of(lab.at({"needle.task": "single"}), needle.Trial(tokens, 0))
    if needle.judge(reply, task.passkeys) == "wrong":
        return replace(reply, flaw=form.Flaw(WRONG_PASSKEY, 0))
    return reply
