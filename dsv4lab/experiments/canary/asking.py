"""Puts one needle or probe to the canary's server, and notes the conditions that really held."""

import re
import time
from dataclasses import dataclass
from typing import cast

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.metrics import ACCEPTED_DRAFTS
from dsv4lab.client.metrics import parse as parse_metrics
from dsv4lab.experiments.canary.needles import COMPARED, OWN_TOPK, Needle
from dsv4lab.experiments.canary.probes import Probe
from dsv4lab.experiments.canary.records import ALONE, CACHED, DRAFTED, CanaryRecord, WayName
from dsv4lab.lab import Lab
from dsv4lab.server import registry

AS_TOKENS = {"return_tokens_as_token_ids": True, "add_special_tokens": False}
ID = "token_id:"  # how the server writes a token as its id
# What the patch block_placement writes to the log
PLACED = r"dsv4lab placed {salt} in blocks (?P<lowest>\d+) to (?P<highest>\d+) of (?P<blocks>\d+)"
MARGIN = 1.01  # on a distance, since a pool holds a whole number of blocks
LOG_DELAY_S = 2  # a container's log can come a moment after its reply


@dataclass(frozen=True)
class Way:
    """A way of asking. With a `distance`, the blocks go that many bytes into the KV pool."""

    check: WayName
    topk: int = OWN_TOPK
    distance: int | None = None

    def question(self, item: Needle | Probe) -> Json:
        question = {"check": self.check, "index_topk": self.topk, **item.question(self.topk)}
        if self.distance is not None:
            question["distance"] = self.distance
        return question


def ask(lab: Lab, way: Way, item: Needle | Probe, singly: bool = True) -> CanaryRecord:
    """Ask one needle or probe. Among others (`singly` is false), a lost server is left as it is."""
    question = way.question(item)
    pool_bytes = lab.profile.engine.flags.get("kv-cache-memory-bytes", 0)
    counts_drafts = way.check == DRAFTED and singly

    def request(endpoint: Endpoint) -> Json:
        # Only ALONE and CACHED share the prefix cache.
        cache = ALONE if way.check == CACHED else way.check
        salt = f"{endpoint.start}-{lab.run.seed}-{cache}"
        if way.distance is not None:
            salt += f"-{files.digest(question)}{placing(way.distance, pool_bytes)}"
        body = AS_TOKENS | {"cache_salt": salt}
        reply = endpoint.ask(
            item.prompt, len(item.answer), "completion", logprobs=COMPARED, extra_body=body
        )
        tokens, top = steps_of(reply.logprobs or {})
        is_right, facts = item.judge(way.topk, tokens, top)
        if way.distance is not None and not reply.failure:
            facts |= place_of(endpoint, salt, pool_bytes)
        if counts_drafts:
            metrics = parse_metrics(endpoint.metrics())
            if ACCEPTED_DRAFTS in metrics:
                facts["accepted_drafts"] = int(metrics[ACCEPTED_DRAFTS])
        return reply.record("pass" if is_right else "wrong") | facts

    def is_whole(record: CanaryRecord) -> bool:
        """An answer is asked again if the server did not say what it was to show."""
        lacks_place = way.distance is not None and "pool_offsets" not in record
        lacks_drafts = counts_drafts and "accepted_drafts" not in record
        return not (lacks_place or lacks_drafts)

    record = lab.measure("canary", question, request, line=_line, valid=is_whole, recover=singly)
    return cast(CanaryRecord, record)


def steps_of(logprobs: Json) -> tuple[list[str], list[Json]]:
    """The ids of a reply's tokens, and the logprobs of the likeliest ids at each."""
    tokens = [str(token).removeprefix(ID) for token in logprobs.get("tokens") or ()]
    steps = [step or {} for step in logprobs.get("top_logprobs") or ()]
    top = [{token.removeprefix(ID): p for token, p in step.items()} for step in steps]
    return tokens, top


def placing(distance: int, pool_bytes: int) -> str:
    """The end of a cache salt that makes the patch block_placement put a request that far."""
    return f"-from-{distance * MARGIN / pool_bytes:.6f}"


def place_of(endpoint: Endpoint, salt: str, pool_bytes: int) -> Json:
    """Where the server's log says that a request's blocks lay. Empty if it does not say."""
    logs = registry.logs_of(endpoint.start)
    pattern = re.compile(PLACED.format(salt=re.escape(salt)).encode())
    deadline = time.monotonic() + LOG_DELAY_S
    while time.monotonic() < deadline:
        lines = [line for log in logs for line in pattern.finditer(log.read_bytes())]
        if lines:
            block_bytes = pool_bytes // int(lines[0]["blocks"])
            lowest = min(int(line["lowest"]) for line in lines)
            highest = max(int(line["highest"]) for line in lines)
            offsets = [lowest * block_bytes, highest * block_bytes]
            return {"pool_offsets": offsets, "block_bytes": block_bytes}
        time.sleep(0.1)
    return {}


def _line(record: CanaryRecord) -> str | None:
    if record["outcome"] == "pass":
        return None
    if "probe" in record:
        return f"  {record['check']}: {record['probe']} -> {record['error'] or record['readings']}"
    return f"  {record['check']}: {record['key']} -> {record['error'] or record['answer']!r}"
