"""Answers the canary's needles and probes from the reference, wrongly under a given condition."""

import math
import os
import re
import sys
import time
from pathlib import Path

from dsv4lab.experiments.canary import needles, probes
from dsv4lab.server.weights import canary

BLOCK_BYTES = 1_002_240
HOW_IT_FAILS = {"always", "decode", "missed", "silent", "tokenizer", "crash"}


class Canary:
    """`fault` is words that must all hold for an answer to be off, such as "long decode".

    A probe is off only under the word "probe", or under its own token as in "window_sink".
    """

    def __init__(self, config, fault, pool_bytes, drafting):
        self.topk, self.fault, self.seen = config["index_topk"], set(fault.split()), set()
        self.blocks, self.drafting = pool_bytes // BLOCK_BYTES, drafting
        asked = [*needles.every(), *probes.chosen(self.topk, math.inf)]
        self.prompts = {item.prompt: item for item in asked}

    def metrics(self):
        if Path(os.environ.get("FAKE_NO_METRICS", "")).is_file():
            return ""
        accepted = 5 * len(self.seen) * (self.drafting and "undrafted" not in self.fault)
        return f"vllm:spec_decode_num_accepted_tokens_total {accepted}\n"

    def __call__(self, body):
        item, salt = self.prompts[body["prompt"]], body["cache_salt"]
        is_probe = isinstance(item, probes.Probe)
        length = len(item.tokens) if is_probe else item.prompt_tokens
        offset = self.place(salt)
        holds = {
            "long": length > 4 * self.topk,
            "low": self.topk == 16,
            "cached": (item.prompt, salt) in self.seen,
            "together": salt.endswith("together"),
            "placed": "-from-" in salt,
            "past2": offset >= 2 << 30,
            "past4": offset >= 4 << 30,
            "drafting": self.drafting,
            "unobserved": "observe" not in body.get("request_id", ""),
            "graphs": "--enforce-eager" not in sys.argv,
        }
        self.seen.add((item.prompt, salt))
        state = HOW_IT_FAILS | {word for word, held in holds.items() if held}
        if is_probe:
            names = {"probe", item.token.strip("<>").replace(" ", "_")}
            state = state | names if self.fault & names else set()
        fault = self.fault if self.fault <= state else set()
        if "crash" in fault:
            time.sleep(0.2)
            os._exit(1)
        off = [bool(fault) and (step > 0 or "decode" not in fault) for step in range(9)]
        steps = self.gauges(item, off) if is_probe else self.logprobs(item, off)
        top = [{f"token_id:{id}": value for id, value in step.items()} for step in steps]
        tokens = [f"token_id:{id}" for id in item.answer[:: -1 if "missed" in fault else 1]]
        logprobs = None if "silent" in fault else {"tokens": tokens, "top_logprobs": top}
        cached = 256 if holds["cached"] and "uncached" not in self.fault else 0
        usage = {"prompt_tokens": length + ("tokenizer" in fault)}
        text = item.token if is_probe else item.task.passkeys[0]
        return {
            "choices": [{"text": text, "finish_reason": "stop", "logprobs": logprobs}],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        }

    def place(self, salt):
        """Log the request's blocks as the patch block_placement does, and give their offset."""
        asked = re.search(r"-from-([\d.]+)$", salt)
        if not asked or "unplaced" in self.fault:
            return 0
        first = 1 if "stuck" in self.fault else max(math.ceil(float(asked[1]) * self.blocks), 1)
        print(f"dsv4lab placed {salt} in blocks {first} to {first + 1700} of {self.blocks}")
        return first * BLOCK_BYTES

    def logprobs(self, needle, off):
        return [
            {id: value - 0.04 - wrong for id, value in list(step.items())[:5]}
            for step, wrong in zip(needle.logprobs[str(self.topk)], off, strict=False)
        ]

    def gauges(self, probe, off):
        others = {probe.answer[0]: 0.0, "5": -16.0, "6": -16.0, "7": -16.0}
        return [
            others | {canary.token_id("<gauge>"): logit * (0.5 if wrong else 1.02) - 16}
            for logit, wrong in zip(probe.expected, off, strict=False)
        ]
