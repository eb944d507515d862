"""Logs what the observer of `dsv4lab locate` would, with one operator off under a condition."""

import json
import os
import re
import threading
from pathlib import Path

MARK = re.compile(r"dsv4lab-observe-(\w+)-")


def log(round, line):
    os.write(2, f"dsv4lab observed {json.dumps({'round': round} | line)}\n".encode())


class Observer:
    """`words` say what goes wrong: "off", "off far", "blind", "gap", "stops" and others."""

    def __init__(self, words, is_drafting):
        self.words, self.is_drafting = set(words.split()), is_drafting

    def __call__(self, body, usage):
        mark = MARK.search(body.get("request_id", ""))
        if not mark or "blind" in self.words:
            return
        is_far = "-from-" in body["cache_salt"]
        is_off = "off" in self.words and (is_far or "far" not in self.words)
        lines = [{"readings": self.readings(is_off)}]
        is_disturbed = "disturbed" in self.words and "second" in body["prompt"]
        disturbance = Path(os.environ["FAKE_DISTURBED"]).read_text() if is_disturbed else ""
        words = self.words | {disturbance}
        sampled = {"operator": "logits", "tokens": usage.get("completion_tokens", 1)}
        logits = {"readings": [lines[0]["readings"][0] | sampled]}
        if "late_logits" in words:
            threading.Timer(0.3, log, (mark[1], logits)).start()
        elif "no_logits" not in words:
            lines.append(logits)
        if "gap" in words:
            lines.append({"gap": ["experts", 1]})
        if "stops" in words:
            lines.append({"problem": "layer 0: OutOfMemoryError: no room"})
        tokens = usage["prompt_tokens"] + usage.get("completion_tokens", 1) - 1
        requests = 1 if "serial" in self.words else 2
        lines.append(
            {"rank": 0, "tokens": tokens, "requests": requests, "drafts": self.is_drafting}
        )
        for line in lines:
            log(mark[1], line)

    def readings(self, is_off):
        sound = {"tokens": 10, "off": 0, "token": None, "distance": 0.003, "limit": 0.03}
        wrong = sound | {"off": 4, "token": 300, "distance": 0.5} if is_off else sound
        return [
            sound | {"operator": "indexer_scores", "layer": 2, "condition": "prefill"},
            wrong | {"operator": "attention", "layer": 2, "condition": "decode"},
            wrong | {"operator": "experts", "layer": 3, "condition": "decode"},
        ]
