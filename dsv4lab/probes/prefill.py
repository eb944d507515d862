"""Time to the first token of a long prompt that the server has never seen."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import replace

from dsv4lab.files import Json
from dsv4lab.probes import needle, stream, tasks
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.profile.schema import Needle

# A chat template's fixed opening may be cached without making a prompt warm.
CACHED_SHARE = 0.1


def fresh_prompt(target: Target, wording: Needle, tokens: int) -> str:
    """A prompt that differs from every earlier one in its first tokens."""
    wording = wording.model_copy(update={"max_tokens": 1, "task": "single"})
    trial = needle.Trial(tokens, 0)
    task = needle.task_of(wording, needle.seed_of(target, wording), trial)
    heading = tasks.HEADINGS[wording.language].format(10**5 + secrets.randbelow(9 * 10**5))
    return needle.prompt_of(target, wording, trial, replace(task, heading=heading))


def first_token(endpoint: Endpoint, prompt: str, style: str) -> Json:
    body = endpoint.body(prompt, style) | {"max_tokens": 1, "temperature": 0}
    streamed = stream.once(endpoint.url, endpoint.headers, endpoint.timeout_s, style, body)
    reply, ttft_s = streamed.reply, streamed.ttft_s
    rate = reply.prompt_tokens / ttft_s if ttft_s and reply.prompt_tokens else None
    return {
        "outcome": reply.failure or "pass",
        "ttft_s": ttft_s,
        "prefill_tok_s": rate,
        **reply.record(),
    }


def cold(target: Target, wording: Needle, question: Json, kind: str = "prefill") -> Json:
    """One cold request of `question["target_tokens"]` tokens in and one out."""

    def request(endpoint: Endpoint) -> Json:
        prompt = fresh_prompt(target, wording, question["target_tokens"])
        return first_token(endpoint, prompt, wording.style)

    return target.measure(kind, question, request)


def warm_up(target: Target, wording: Needle, tokens: int) -> Json:
    """The first prompt of a size pays for compiling kernels. Each start gets one of its own."""
    question = {"target_tokens": tokens, "warms": target.endpoint.start}
    return target.stored("warmup", question) or cold(target, wording, question, "warmup")


@contextlib.contextmanager
def warmed(target: Target, wording: Needle, tokens: int) -> Iterator[None]:
    """Within the block no request meets a start of the server that has not been warmed up."""

    def ensure() -> None:
        while warm_up(target, wording, tokens)["warms"] != target.endpoint.start:
            continue  # the server was replaced meanwhile

    target.warm_up = ensure
    try:
        yield
    finally:
        target.warm_up = None


def hit_cache(record: Json) -> bool | None:
    """Whether the prefix cache served the prompt; None when the server does not say."""
    if record.get("cached_tokens") is None or not record.get("prompt_tokens"):
        return None
    return bool(record["cached_tokens"] > CACHED_SHARE * record["prompt_tokens"])
