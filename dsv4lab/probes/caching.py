"""What the prefix cache saves, and whether recall survives being evicted from it."""

from __future__ import annotations

from dsv4lab.files import Json
from dsv4lab.probes import metrics, needle, prefill
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.profile.schema import Needle


def cold_then_cached(target: Target, wording: Needle, tokens: int, repeat: int) -> Json:
    """A cold prefill's record, with the same prompt's second asking under `again`."""

    def request(endpoint: Endpoint) -> Json:
        prompt = prefill.fresh_prompt(target, wording, tokens)
        first = prefill.first_token(endpoint, prompt, wording.style)
        again = None if first["error"] else prefill.first_token(endpoint, prompt, wording.style)
        return first | {"again": again}

    return target.measure("prefill_pair", {"target_tokens": tokens, "repeat": repeat}, request)


def recall_after_eviction(target: Target, wording: Needle, tokens: int, evict_tokens: int) -> Json:
    """A needle, then `evict_tokens` of other prompts, then the same needle.

    All three must meet the same start of the server, so each start has a needle of its own.
    """

    def sequence(endpoint: Endpoint) -> Json:
        trial = needle.Trial(tokens, 0.0, 1000 + len(target.records.of("needle")))
        first = needle.ask(target, wording, trial)
        for turn in range(-(-evict_tokens // tokens)):
            question = {"target_tokens": tokens, "evicts": first["id"], "repeat": turn}
            prefill.cold(target, wording, question, "evict")
        before = metrics.read(target.endpoint)
        again = needle.ask(target, wording, trial, "evicted")
        from_cpu = metrics.changes(before, metrics.read(target.endpoint))["cpu_tier_hit_tokens"]
        served = {None: "not reported", False: "recomputed", True: "still in the GPU cache"}
        path = "the CPU tier" if from_cpu else served[prefill.hit_cache(again)]
        return {
            "cold": first["outcome"],
            "after": again["outcome"],
            "cold_s": first["seconds"],
            "after_s": again["seconds"],
            "cached_tokens": again["cached_tokens"],
            "served_from": path if first["start"] == again["start"] else "a restarted server",
            "outcome": "done",
        }

    return target.measure(
        "eviction", {"target_tokens": tokens, "evict_tokens": evict_tokens}, sequence
    )
