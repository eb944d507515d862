"""Answers the canary's needles from the reference, wrongly under the condition that it is given."""

import os
import time

from dsv4lab.experiments.canary import needles


class Canary:
    """`fault` is words that must all hold for an answer to be off, such as "long decode"."""

    def __init__(self, topk, fault):
        self.topk, self.fault, self.seen = topk, set(fault.split()), set()
        self.needles = {needle.prompt: needle for needle in needles.every()}

    def __call__(self, body):
        needle, asked = self.needles[body["prompt"]], (body["prompt"], body["cache_salt"])
        state = {"always", "decode", "missed", "silent", "tokenizer", "crash", "uncached"}
        state |= {"long"} if needle.prompt_tokens > 4 * self.topk else set()
        state |= {"low"} if self.topk == 16 else set()
        state |= {"cached"} if asked in self.seen else set()
        state |= {"together"} if body["cache_salt"].endswith("together") else set()
        self.seen.add(asked)
        fault = self.fault if self.fault <= state else set()
        if "crash" in fault:
            time.sleep(0.2)
            os._exit(1)
        steps = [
            {
                f"token_id:{id}": value
                - 0.04
                - bool(fault - {"uncached"}) * (index > 0 or "decode" not in fault)
                for id, value in list(step.items())[:5]
            }
            for index, step in enumerate(needle.logprobs[str(self.topk)])
        ]
        tokens = [f"token_id:{id}" for id in needle.answer[:: -1 if "missed" in fault else 1]]
        logprobs = None if "silent" in fault else {"tokens": tokens, "top_logprobs": steps}
        cached = 256 if "cached" in state and "uncached" not in fault else 0
        usage = {"prompt_tokens": needle.prompt_tokens + ("tokenizer" in fault)}
        return {
            "choices": [
                {"text": needle.task.keys[0], "finish_reason": "stop", "logprobs": logprobs}
            ],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        }
