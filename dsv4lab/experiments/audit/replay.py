"""A finding's smallest request as a file, and sending it again."""

import re
import uuid
from pathlib import Path
from typing import Annotated

import pydantic
from pydantic import Field

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.client import background
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, clip, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import cache_use
from dsv4lab.experiments.audit.asking import (
    NO_OVERLAP,
    Asker,
    Declined,
    NoAnswer,
    NoLoad,
    send_together,
)
from dsv4lab.experiments.audit.continuation import FEWEST_STEPS, Continuation, disagreement
from dsv4lab.experiments.audit.decoding import NO_LOGPROBS
from dsv4lab.experiments.audit.findings import AuditFinding
from dsv4lab.experiments.audit.judging import evidence, is_certainly_wrong, is_right, is_wrong
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.requests import Request
from dsv4lab.lab import Lab
from dsv4lab.runs.records import UNANSWERED
from dsv4lab.verdicts import Check

Round = Annotated[list[Request], Field(min_length=1, max_length=4096)]


class Replay(pydantic.BaseModel):
    """Rounds are sent in order, and the requests of a round at once, up to `tries` times."""

    check: str
    finding: str
    tries: Annotated[int, Field(ge=1, le=100_000)]
    rounds: Annotated[list[Round], Field(min_length=1, max_length=16)]


def save(lab: Lab, finding: AuditFinding) -> Path:
    stored = Replay(
        check=finding.check, finding=finding.line, tries=finding.tries, rounds=finding.rounds
    )
    return _write(lab, stored)


def _write(lab: Lab, stored: Replay) -> Path:
    content = privacy.mask(stored.model_dump())
    path = lab.run.path / "audit" / f"{stored.check}-{files.digest(content)[:6]}.json"
    files.write_json(path, content)
    return path


def load(path: Path) -> Replay:
    return files.read_as(Replay.model_validate, path, "is not a request that an audit stored")


class Unjudged(Exception):
    """The replay could not show whether the server is still wrong."""

    def __init__(self, why: Sentence) -> None:
        self.why = why


def run(lab: Lab, replay: Replay) -> Conclusion:
    """Send a stored request again. It fails if the server is still wrong."""
    name = say("the stored request")
    facts: Json = {"findings": [], "skipped": []}
    find_evidence = _wrong_decoding if replay.check == "decode" else _wrong_reply
    try:
        wrong = find_evidence(lab, replay)
    except Unjudged as error:
        return Conclusion([], facts=facts, checks=[Check.not_made(name, error.why)])
    if wrong:
        line = say("The stored request still goes wrong: {evidence}.", evidence=wrong)
        facts["findings"].append({"check": replay.check, "message": line})
        _write(lab, replay.model_copy(update={"finding": line}))  # for a bug report of this run
    else:
        line = say(
            "The stored request is now answered rightly. Only a whole audit shows that the "
            "server is."
        )
    return Conclusion([line], facts=facts, checks=[Check.fact(name, holds=not wrong)])


def _wrong_decoding(lab: Lab, replay: Replay) -> Sentence | None:
    """What shows that decoding still differs from a prefill. None if it does not."""
    request = replay.rounds[0][0]
    streams = len(replay.rounds[0])
    max_tokens = request.body["max_tokens"]
    for turn in range(replay.tries):
        try:
            text = Continuation(Asker(lab), request.prompt, max_tokens, streams, turn)
            pairs = text.pairs()
            wrong = disagreement(pairs) or text.impossible_token()
        except NoLoad:
            raise Unjudged(background.NOT_HELD) from None
        except Declined as error:
            raise _refused(error.record) from None
        except NoAnswer as error:
            return evidence(error.record)
        if wrong:
            return wrong
        if len(pairs) < FEWEST_STEPS:
            raise Unjudged(NO_LOGPROBS)
    return None


def _wrong_reply(lab: Lab, replay: Replay) -> Sentence | None:
    """What shows that the replies are still wrong. None if they are right."""
    records: list[AuditRecord] = []
    has_overlapped = False
    for requests in replay.rounds * replay.tries:
        new, overlapped = _send_round(lab, replay, requests)
        records += new
        has_overlapped = has_overlapped or overlapped
        if certain := [r for r in new if server_fault(r) or is_certainly_wrong(r)]:
            return evidence(certain[0])
        if refused := [record for record in new if record["outcome"] in UNANSWERED]:
            raise _refused(refused[0])

    # Where the cache matters, the earlier requests only fill it.
    if replay.check == "cache":
        records = records[-1:]
    elif replay.check == "cache_use":
        records = records[-cache_use.CONTROLS :]
    misses = [record for record in records if is_wrong(record)]
    # A sound server misses now and then.
    if stats.chance(len(misses), len(records)) <= stats.STRAY_MISS_RATE + 1e-9:
        return evidence(misses[0])
    if not has_overlapped:
        raise Unjudged(NO_OVERLAP)
    if 2 * sum(map(is_right, records)) <= len(records):
        raise Unjudged(say("Too few of the replies came to a right answer. Run a whole audit."))
    return None


def _send_round(
    lab: Lab, replay: Replay, requests: list[Request]
) -> tuple[list[AuditRecord], bool]:
    """The records of one round, and whether its requests were in flight together."""
    endpoint = lab.endpoint
    batch = uuid.uuid4().hex[:12]
    head = {"kind": "audit", "batch": batch, "check": "replay", "start": endpoint.start}
    if replay.check == "streams" or len(requests) > 1:
        return send_together(lab, endpoint, requests, [head] * len(requests))
    request = _in_new_blocks(requests[0]) if replay.check == "cache_use" else requests[0]
    record = lab.backend.store(head | {"index": 0} | request.ask(lab, endpoint))
    return [record], True


def _in_new_blocks(request: Request) -> Request:
    """The same needle under another heading, so that it takes new blocks of the cache."""
    serial = str(uuid.uuid4().int % 900_000 + 100_000)
    prompt = re.sub(r"\d{6}", serial, request.prompt, count=1)
    body = dict(request.body)
    if request.style == "chat":
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["prompt"] = prompt
    return request.model_copy(update={"body": body})


def _refused(record: AuditRecord) -> Unjudged:
    error = clip(record["error"] or "", 200)
    return Unjudged(say("The server refused its request: {error}", error=error))
