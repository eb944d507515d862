"""Failures that the profile declares, provoked for real and captured.

Each way of provoking one returns what was seen, or raises ServerFailed.
"""

import contextlib
import functools
import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import cast

import psutil

from dsv4lab.base import files, overlay, processes
from dsv4lab.base.files import Json
from dsv4lab.client import prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle
from dsv4lab.experiments.negative.preflight import expected_kinds
from dsv4lab.experiments.negative.stage import NegativeCase
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.runs.records import Failure
from dsv4lab.runs.results import Results
from dsv4lab.server import preflight, weights
from dsv4lab.server.launch import ServerFailed
from dsv4lab.server.lifecycle import capture, failure
from dsv4lab.server.weights import shards
from dsv4lab.tools.diagnosis import KINDS, Diagnosis, diagnose_request
from dsv4lab.verdicts import Check

AS_EXPECTED, OTHERWISE, NOT_FAILED = "failed as expected", "failed otherwise", "did not fail"
NOT_PROVOKED, UNPLANNED = "was not provoked", "unplanned"
# Every sound stack has these failures, since they are refusals of what cannot work.
GUARDS = ("prompt_too_long", "weights_corrupt", "weights_missing")
REFUSALS = ("prompt_too_long", "request_refused")
NO_FAILURE = Diagnosis("none")
FROZEN_FACTOR, FROZEN_DEADLINE_S = 10, 8  # times as long as a token takes; and at most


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
        return endpoint.ask(" ".join(words[i % len(words)] for i in range(count)), 1).record()

    record = lab.measure("long_prompt", {"words": case.tokens}, request)
    if record["outcome"] == "pass":
        what, limit = (
            f"The server accepted {record['prompt_tokens']} tokens.",
            lab.backend.max_model_len,
        )
        is_over = limit and max(case.tokens or limit + 1, record["prompt_tokens"] or 0) > limit
        return failure(what, NO_FAILURE) if is_over else _not_provoked(what)
    return failure("The prompt got no answer.", diagnose_request(record))


def _wrong_key(lab: Lab, case: NegativeCase) -> Failure:
    record = needle.ask(lab, needle.Trial(case.tokens or 0, case.depth))
    if record["error"]:
        return failure("The needle got no answer.", diagnose_request(record))
    status, answer = record["http_status"], needle.quoted(record["answer"], 200)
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
    with (folder / name).open("rb") as shard:
        head = shard.read(min((folder / name).stat().st_size // 2, 1 << 20))
    with tempfile.TemporaryDirectory() as scratch:
        overlay.build(Path(scratch), overlay.listing(folder), {name: head})
        lab.at({"model.source": "local", "model.dir": scratch}, planned=True).backend.preflight()
    return failure("The preflight let the cut shard pass.", NO_FAILURE)


def _still_generates(endpoint: Endpoint, deadline_s: float, after: str) -> Failure:
    endpoint.models()
    if trouble := endpoint.unhealthy(deadline_s):
        figures = {"models_status": 200, "deadline_s": deadline_s}
        found = Diagnosis.of("not_generating", figures, [trouble])
        return failure(f"{after}, /v1/models answered 200 and no token came.", found)
    return failure(f"{after}, the server still generated.", NO_FAILURE)


def _frozen_engine(lab: Lab, case: NegativeCase) -> Failure:
    """Suspend the processes behind the API for a few seconds, which costs no restart."""
    if not lab.profile.launches:
        raise BadInput("frozen_engine needs a server that the workbench started.")
    endpoint, server = lab.endpoint, lab.server()
    began = time.monotonic()
    endpoint.unhealthy(lab.profile.engine.health_timeout_s)
    wait_s = min(math.ceil(FROZEN_FACTOR * (time.monotonic() - began)) + 1, FROZEN_DEADLINE_S)
    api = server.leader.process() if server.leader else None
    workers = [p for p in processes.members(server.mark, server.leader) if p != api]
    with contextlib.ExitStack() as cleanup:
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.suspend()
                cleanup.callback(worker.resume)
        deadline_s = min(wait_s, lab.profile.engine.health_timeout_s)
        seen = _still_generates(endpoint, deadline_s, "With the engine suspended")
    # Tokens can come only from a process that was not suspended.
    return _not_provoked(seen["what"]) if seen["diagnosis"]["kind"] == "none" else seen


def _long_decode(lab: Lab, case: NegativeCase) -> Failure:
    """Give up on a long answer, as an impatient client does, and then ask for one token."""
    deadline_s = lab.profile.engine.health_timeout_s
    impatient = replace(lab.endpoint, timeout_s=min(deadline_s, lab.profile.requests.timeout_s))
    prompt, endless = "Count upwards from 1, and never stop.", {"ignore_eos": True}
    reply = impatient.ask(prompt, case.tokens or 4096, extra_body=endless)
    record = lab.backend.store({"kind": "long_decode", **reply.record()})
    if reply.failure == "error":
        return failure("The long decode got no answer.", diagnose_request(record))
    return _still_generates(lab.endpoint, deadline_s, "After a long decode")


WAYS = {
    "truncated_shard": _truncated_shard,
    "long_prompt": _long_prompt,
    "needle": _wrong_key,
    "frozen_engine": _frozen_engine,
    "long_decode": _long_decode,
    "launch": _launch,
}


def provoke(lab: Lab, name: str) -> Failure:
    """Provoke one case, and return its record. One that this run has settled is not repeated."""
    case = NegativeCase.every(lab.profile)[name]
    provoked = lab.at(case.set, planned=True)
    id = files.digest("case", name, case.model_dump(), provoked.backend.identity.answers)
    stored = lab.run.records.with_id(id)
    declared = {"declared": list(NegativeCase.every(lab.profile))}  # for `conclude`, and not stored
    # Someone else's server may have changed since.
    stands = lab.profile.launches or lab.evidence.is_read
    if stored and stands and stored[-1]["result"] in (AS_EXPECTED, NOT_FAILED):
        return cast(Failure, lab.observe(stored[-1], reused=True) | declared)
    predicted = [p.kind for p in preflight.check(provoked.profile) if p.level == "error"]
    try:
        seen = WAYS[case.provoke](provoked, case)
    except ServerFailed as error:
        seen = capture(error)
    kind = seen["diagnosis"]["kind"]
    if case.provoke != "truncated_shard":  # that case tests the preflight, so nothing predicts it
        seen["predicted"] = ", ".join(dict.fromkeys(predicted)) or "none"
    unexpected = NOT_FAILED if kind == "none" else OTHERWISE
    seen.setdefault("result", AS_EXPECTED if kind == case.expect else unexpected)
    print(f"{name}: {seen['result']} ({kind})")
    head = {"kind": "case", "id": id, "name": name, "about": case.about, "expected": case.expect}
    seen["settings"] = provoked.backend.differences
    return cast(Failure, lab.backend.store({**head, **seen}) | declared)


def run(lab: Lab) -> list[Failure]:
    """Provoke every case, first those that can use the running server."""
    cases, ways = NegativeCase.every(lab.profile), list(WAYS)
    for problem in expected_kinds(lab.profile):  # mistakes come before the first restart
        raise BadInput(problem.message)
    for case in cases.values():
        lab.at(case.set)
    order = sorted(cases, key=lambda name: (bool(cases[name].set), ways.index(cases[name].provoke)))
    return [*(provoke(lab, name) for name in order), *unplanned(lab.run)]


def unplanned(run: Run) -> list[Failure]:
    """List the failures that nobody asked for, as cases. Those that are alike count as one."""
    found: dict[str, Failure] = {}

    @functools.cache
    def dropped(stage: str) -> set[str]:
        return set(Results(run, stage).fact("no_longer_asked") or ())

    for met in (f for f in run.records.of("failure") if not f["planned"]):
        if met.get("of_request") in dropped(met["stage"]):
            continue
        key = files.digest(met["stage"], met["settings"], met["diagnosis"]["kind"])
        name = f"{met['stage']} {len(found) + 1}"
        found.setdefault(key, met | {"name": name, "result": UNPLANNED, "times": 0})["times"] += 1
    return list(found.values())


def _listed(figures: Json) -> str:
    return ", ".join(f"{name} = {value}" for name, value in figures.items())


def table(cases: list[Failure]) -> Frame:
    return to_frame(
        {
            "case": case["name"],
            "settings": _listed(case["settings"]),
            "expected": case.get("expected"),
            "preflight": case.get("predicted"),
            "found": case["diagnosis"]["kind"],
            "result": case["result"],
            "figures": _listed(case["diagnosis"]["figures"]),
        }
        for case in cases
    )


def evidence(case: Failure) -> str:
    """What happened in one case, its diagnosis and the end of its log, as text."""
    found = Diagnosis(**case["diagnosis"])
    parts = [case.get("about"), case["what"], None if found.kind == "none" else str(found)]
    if case["excerpt"]:
        parts.append("\n".join([f"The end of logs/{case['log']}:", *case["excerpt"]]))
    return "\n\n".join(part.strip() for part in parts if part)


def _line(case: Failure) -> Sentence:
    name, kind, what = case["name"], case["diagnosis"]["kind"], case["what"]
    if case["result"] == UNPLANNED:
        return say(
            "Unplanned, in the stage {stage}: {kind} (times: {times}). {what}",
            stage=case["stage"],
            kind=kind,
            times=case["times"],
            what=what,
        )
    if case["result"] == NOT_FAILED:
        return say("{name} did not fail. {what}", name=name, what=what)
    if case["result"] == NOT_PROVOKED:
        return say("{name} was not provoked. {what}", name=name, what=what)
    if case["result"] == OTHERWISE:
        return say(
            "{name} failed with {kind}, where {expected} was expected.",
            name=name,
            kind=kind,
            expected=case["expected"],
        )
    if shown := _listed(case["diagnosis"]["figures"]):
        return say(
            "{name} failed as expected, with {kind}: {figures}.",
            name=name,
            kind=kind,
            figures=shown,
        )
    return say("{name} failed as expected, with {kind}.", name=name, kind=kind)


def _check(case: Failure) -> Check:
    """A server that lacks another's fault has neither passed that case nor failed it."""
    name, result, kind = case["name"], case["result"], case["diagnosis"]["kind"]
    if result == AS_EXPECTED:
        return Check.fact(name, True)
    if result == NOT_FAILED and case["expected"] not in GUARDS:
        return Check.not_offered(name, say("This server does not have that failure."))
    broke_as_it_is = result == OTHERWISE and not case["settings"] and kind not in REFUSALS
    if result == NOT_FAILED or broke_as_it_is:
        return Check.fact(name, False)
    return Check.not_made(
        name, say("Its failure was not shown. Change the case, or what it expects.")
    )


def conclude(cases: list[Failure], published: bool = False) -> Conclusion:
    declared = [case for case in cases if case["result"] != UNPLANNED]
    expected = [case for case in declared if case["result"] == AS_EXPECTED]
    run = [case["name"] for case in declared]
    names = dict.fromkeys([*run, *(n for c in declared for n in cast(Json, c).get("declared", ()))])
    checks = list(map(_check, declared))
    not_run = [name for name in names if name not in run] if names else [say("the cases")]
    checks += [Check.not_made(name, say("`negative.run` provokes every case.")) for name in not_run]
    text = "{count} of {total} declared cases failed as expected."
    lines = [say(text, count=len(expected), total=len(names)), *map(_line, expected)]
    if published:  # its author met them, and declared nothing
        lines = [
            say("{name}: {cause}", name=c["name"], cause=say(KINDS[c["expected"]].cause))
            for c in cases
        ]
    found = Conclusion(
        lines, [_line(case) for case in cases if case not in expected], checks=checks
    )
    seen = [case["diagnosis"]["kind"] for case in expected]
    if kinds := ", ".join(dict.fromkeys(seen)):
        text = "The study reports: {kinds}." if published else "Provoked on purpose: {kinds}."
        found.headlines.append(("Failures", say(text, kinds=kinds)))
    return found


def published(lab: Lab, study: Json) -> Conclusion | None:
    if "negative_cases" not in study:
        return None
    cases = []
    for case in study["negative_cases"]:
        found = failure("", Diagnosis(case["kind"], case.get("figures", {})))
        known = Failure(name=case["name"], settings=case.get("settings", {}), expected=case["kind"])
        cases.append(found | known | Failure(result=AS_EXPECTED))
    lab.table("cases", "Cases", table(cases)[["case", "settings", "found", "figures"]])
    return conclude(cases, published=True)
