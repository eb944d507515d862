"""Ways to make a server fail for real. Each returns what was seen, or raises ServerFailed."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.prepare import download, overlay, verify
from dsv4lab.probes import filler, needle
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.profile.schema import NegativeCase
from dsv4lab.serving import processes
from dsv4lab.serving.diagnosis import Diagnosis, diagnose_request
from dsv4lab.serving.diagnosis.verdict import NOT_GENERATING_FIX

NO_FAILURE = Diagnosis("none")
FROZEN_DEADLINE_S = 8


def _seen(what: str, found: Diagnosis) -> Json:
    return {"what": what, "diagnosis": asdict(found), "excerpt": [], "log": None}


def launch(lab: Lab, case: NegativeCase) -> Json:
    lab.target().connect()
    return _seen("The server started, and generated a token.", NO_FAILURE)


def long_prompt(lab: Lab, case: NegativeCase) -> Json:
    def request(endpoint: Endpoint) -> Json:
        if not (case.tokens or endpoint.max_model_len):
            raise BadInput("The server does not state its limit, so the case needs `tokens`.")
        # No word is less than a token, so this many words are over the limit with any tokenizer.
        count = case.tokens or (endpoint.max_model_len or 0) + 1
        words = filler.generated("en", 0).deck.decode().split()
        reply = endpoint.ask(" ".join(words[i % len(words)] for i in range(count)), 1)
        return {"outcome": reply.failure or "pass", **reply.record()}

    record = lab.target().measure("long_prompt", {"words": case.tokens}, request)
    if record["outcome"] == "pass":
        return _seen(f"The server accepted {record['prompt_tokens']} tokens.", NO_FAILURE)
    return _seen("The prompt got no answer.", diagnose_request(record))


def wrong_key(lab: Lab, case: NegativeCase) -> Json:
    trial = needle.Trial(case.tokens or 0, case.depth)
    record = needle.ask(lab.target(), lab.profile.needle, trial)
    if record["error"]:
        return _seen("The needle got no answer.", diagnose_request(record))
    what = (
        f"HTTP {record['http_status']}: the key was {record['key']}, "
        f"and it answered {record['answer'][:200]!r}."
    )
    if record["outcome"] != "wrong":
        return _seen(what, NO_FAILURE)
    figures = {name: record[name] for name in ("http_status", "prompt_tokens")}
    fix = "Nothing in the status or the log shows this. Test needles at the length you will serve."
    return _seen(what, Diagnosis("wrong_answer", figures, [], fix))


def truncated_shard(lab: Lab, case: NegativeCase) -> Json:
    """The weights stay as they are: a scratch tree links them, less one shard's second half."""
    weights = download.require(lab.profile.model)
    name = min(verify.expected_shards(weights))
    with (weights / name).open("rb") as shard:
        head = shard.read(min((weights / name).stat().st_size // 2, 1 << 20))
    with tempfile.TemporaryDirectory() as scratch:
        overlay.build(Path(scratch), overlay.listing(weights), {name: head})
        lab.at({"model.source": "local", "model.dir": scratch}, planned=True).preflight()
    return _seen("The preflight let the cut shard pass.", NO_FAILURE)


def _still_generates(endpoint: Endpoint, deadline_s: float, after: str) -> Json:
    endpoint.models()
    if trouble := endpoint.unhealthy(deadline_s):
        found = Diagnosis(
            "not_generating",
            {"models_status": 200, "deadline_s": deadline_s},
            [trouble],
            NOT_GENERATING_FIX,
        )
        return _seen(f"{after}, /v1/models answered 200 and no token came.", found)
    return _seen(f"{after}, the server still generated.", NO_FAILURE)


def frozen_engine(lab: Lab, case: NegativeCase) -> Json:
    """Suspends the processes behind the API for a few seconds, which costs no restart."""
    if not lab.profile.launches:
        raise BadInput("frozen_engine needs a server that the workbench started.")
    endpoint, server = lab.target().endpoint, lab.server()
    api = server.leader.process() if server.leader else None
    workers = [p for p in processes.members(server.mark, server.leader) if p != api]
    with contextlib.ExitStack() as thaw:
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.suspend()
                thaw.callback(worker.resume)
        deadline_s = min(FROZEN_DEADLINE_S, lab.profile.engine.health_timeout_s)
        return _still_generates(endpoint, deadline_s, "With the engine suspended")


def long_decode(lab: Lab, case: NegativeCase) -> Json:
    """Gives up on a long answer, as an impatient client does, and then asks for one token."""
    target, deadline_s = lab.target(), lab.profile.engine.health_timeout_s
    impatient = replace(target.endpoint, timeout_s=min(deadline_s, lab.profile.requests.timeout_s))
    reply = impatient.ask("Count upwards from 1, and never stop.", case.tokens or 4096)
    lab.run.records.add(
        {
            "kind": "long_decode",
            **target.labels,
            "outcome": reply.failure or "pass",
            **reply.record(),
        }
    )
    return _still_generates(target.endpoint, deadline_s, "After a long decode")


WAYS: dict[str, Callable[[Lab, NegativeCase], Json]] = {
    "truncated_shard": truncated_shard,
    "long_prompt": long_prompt,
    "needle": wrong_key,
    "frozen_engine": frozen_engine,
    "long_decode": long_decode,
    "launch": launch,
}
