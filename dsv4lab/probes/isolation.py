"""How long a short request waits behind a long cold prefill."""

from __future__ import annotations

import asyncio
import secrets

from dsv4lab.files import Json
from dsv4lab.probes import prefill, stream
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.profile.schema import Needle


def _head_start_s(tokens: int) -> float:
    """Long enough for the server to read and tokenize the long prompt first."""
    return 0.1 + tokens * 4e-6


def behind(target: Target, wording: Needle, question: Json, kind: str = "isolation") -> Json:
    """`ttft_s` is the short request's, behind `question["target_tokens"]` tokens."""
    tokens, style = question["target_tokens"], wording.style

    def request(endpoint: Endpoint) -> Json:
        def payload(prompt: str) -> bytes:
            return stream.encode(endpoint.body(prompt, style) | {"max_tokens": 1, "temperature": 0})

        alone, short = (payload(f"{secrets.randbelow(10**6)}. Name a colour.") for _ in range(2))
        long, url = (
            payload(prefill.fresh_prompt(target, wording, tokens)),
            endpoint.url + stream.PATHS[style],
        )

        async def race() -> list[stream.Capture]:
            async with stream.session(url, endpoint.headers, endpoint.timeout_s) as client:
                first = await stream.capture(client, url, alone)
                ahead = asyncio.create_task(stream.capture(client, url, long))
                await asyncio.sleep(_head_start_s(tokens))
                return [first, await stream.capture(client, url, short), await ahead]

        by_itself, waiting, ahead = streams = [
            stream.parse(captured) for captured in stream.run(race)
        ]
        reply = next((s.reply for s in streams if s.reply.failure), waiting.reply)
        overlapped = waiting.sent < ahead.sent + (ahead.ttft_s or 0)
        return reply.record() | {
            "outcome": reply.failure or "pass",
            "ttft_s": waiting.ttft_s if overlapped and not reply.failure else None,
            "alone_ttft_s": by_itself.ttft_s,
            "long_ttft_s": ahead.ttft_s,
            "prompt_tokens": ahead.reply.prompt_tokens,
            "cached_tokens": ahead.reply.cached_tokens,
            "seconds": ahead.reply.seconds,
        }

    return target.measure(kind, question, request)
