"""The ways to provoke a failure. Each returns what was seen, or raises ServerFailed."""

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from dsv4lab.base import overlay, processes
from dsv4lab.base.files import Json
from dsv4lab.client import prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle
from dsv4lab.experiments.negative.records import NOT_PROVOKED
from dsv4lab.experiments.negative.stage import NegativeCase
from dsv4lab.lab import Lab
from dsv4lab.runs.records import Failure
from dsv4lab.server import launcher, weights
from dsv4lab.server.failures import failure
from dsv4lab.server.weights import shards
from dsv4lab.tools.diagnosis import Diagnosis, diagnose_request

NO_FAILURE = Diagnosis("none")
FROZEN_FACTOR = 10  # a suspended engine is given so many times as long as a token takes
FROZEN_DEADLINE_S = 8  # and at most this
LONG_DECODE_TOKENS = 4096


def _not_provoked(what: str) -> Failure:
    """What was seen when the case's condition did not hold, so that it shows nothing."""
    return failure(what, NO_FAILURE) | Failure(result=NOT_PROVOKED)


def _launch(lab: Lab, case: NegativeCase) -> Failure:
    lab.backend.endpoint()
    return failure("The server started, and generated a token.", NO_FAILURE)


def _long_prompt(lab: Lab, case: NegativeCase) -> Failure:
    def request(endpoint: Endpoint) -> Json:
        if not (case.tokens or endpoint.max_model_len):
            raise BadInput("The server does not state its limit, so the case needs `tokens`.")
        # No word is less than a token, so this many words are over the limit with any tokenizer.
        count = case.tokens or (endpoint.max_model_len or 0) + 1
        words = prompts.generated_filler("en", 0).deck.decode().split()
        prompt = " ".join(itertools.islice(itertools.cycle(words), count))
        return endpoint.ask(prompt, 1).record()

    record = lab.measure("long_prompt", {"words": case.tokens}, request)
    if record["outcome"] != "pass":
        return failure("The prompt got no answer.", diagnose_request(record))
    what = f"The server accepted {record['prompt_tokens']} tokens."
    limit = lab.backend.max_model_len
    if not limit:
        return _not_provoked(what)
    least_tokens = max(case.tokens or limit + 1, record["prompt_tokens"] or 0)
    return failure(what, NO_FAILURE) if least_tokens > limit else _not_provoked(what)


def _wrong_passkey(lab: Lab, case: NegativeCase) -> Failure:
    record = needle.ask(lab, needle.Trial(case.tokens or 0, case.depth))
    if record["error"]:
        return failure("The needle got no answer.", diagnose_request(record))
    status = record["http_status"]
    answer = needle.quoted(record["answer"], 200)
    what = f"HTTP {status}: the key was {record['key']}, and it answered {answer}."
    if record["outcome"] == "pass":
        return failure(what, NO_FAILURE)
    if record["outcome"] != "wrong":  # as when the answer was cut off
        return _not_provoked(what)
    figures = {"http_status": status, "prompt_tokens": record["prompt_tokens"]}
    return failure(what, Diagnosis.of("wrong_answer", figures))


def _truncated_shard(lab: Lab, case: NegativeCase) -> Failure:
    """Cut one shard short in a scratch tree of links. The weights stay as they are."""
    folder = weights.require(lab.profile.model)
    name = min(shards.expected_shards(folder))
    kept_bytes = min((folder / name).stat().st_size // 2, 1 << 20)
    with (folder / name).open("rb") as shard:
        head = shard.read(kept_bytes)
    with tempfile.TemporaryDirectory() as scratch:
        overlay.build(Path(scratch), overlay.listing(folder), {name: head})
        lab.at({"model.source": "local", "model.dir": scratch}, planned=True).backend.preflight()
    return failure("The preflight let the cut shard pass.", NO_FAILURE)


def _ask_for_one_token(endpoint: Endpoint, deadline_s: float, when: str) -> Failure:
    """See whether a server whose API answers does still generate."""
    endpoint.models()
    if trouble := endpoint.unhealthy(deadline_s):
        figures = {"models_status": 200, "deadline_s": deadline_s}
        diagnosis = Diagnosis.of("not_generating", figures, [trouble])
        return failure(f"{when}, /v1/models answered 200 and no token came.", diagnosis)
    return failure(f"{when}, the server still generated.", NO_FAILURE)


def _frozen_engine(lab: Lab, case: NegativeCase) -> Failure:
    """Suspend the processes behind the API for a few seconds, which costs no restart."""
    if not launcher.of(lab.profile).starts_server:
        raise BadInput("frozen_engine needs a server that the workbench started.")
    endpoint = lab.endpoint
    server = lab.server()
    timeout_s = lab.profile.engine.health_timeout_s
    began = time.monotonic()
    endpoint.unhealthy(timeout_s)
    token_s = time.monotonic() - began
    deadline_s = min(math.ceil(FROZEN_FACTOR * token_s) + 1, FROZEN_DEADLINE_S, timeout_s)
    api = server.leader.process() if server.leader else None
    workers = [each for each in processes.members(server.mark, server.leader) if each != api]
    with contextlib.ExitStack() as cleanup:
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.suspend()
                cleanup.callback(worker.resume)
        seen = _ask_for_one_token(endpoint, deadline_s, "With the engine suspended")
    if seen["diagnosis"]["kind"] == NO_FAILURE.kind:
        return _not_provoked(seen["what"])  # the token came from a process that was not suspended
    return seen


def _long_decode(lab: Lab, case: NegativeCase) -> Failure:
    """Give up on a long answer, as an impatient client does, and then ask for one token."""
    deadline_s = lab.profile.engine.health_timeout_s
    impatient = replace(lab.endpoint, timeout_s=min(deadline_s, lab.profile.requests.timeout_s))
    reply = impatient.ask(
        "Count upwards from 1, and never stop.",
        case.tokens or LONG_DECODE_TOKENS,
        extra_body={"ignore_eos": True},
    )
    record = lab.backend.store({"kind": "long_decode", **reply.record()})
    if reply.failure == "error":
        return failure("The long decode got no answer.", diagnose_request(record))
    return _ask_for_one_token(lab.endpoint, deadline_s, "After a long decode")


# By a case's `provoke`, in the order in which they are run.
WAYS: dict[str, Callable[[Lab, NegativeCase], Failure]] = {
    "truncated_shard": _truncated_shard,
    "long_prompt": _long_prompt,
    "needle": _wrong_passkey,
    "frozen_engine": _frozen_engine,
    "long_decode": _long_decode,
    "launch": _launch,
}
