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
from dsv4lab.experiments.audit import cache_use, decoding
from dsv4lab.experiments.audit.probes import (
    NO_OVERLAP,
    Asker,
    Declined,
    NoAnswer,
    NoLoad,
    send_together,
)
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.requests import Request
from dsv4lab.experiments.audit.state import Finding, evidence, is_certain, is_right, is_wrong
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


def save(lab: Lab, finding: Finding) -> Path:
    rounds, tries = finding.rounds, finding.tries
    stored = Replay(check=finding.check, finding=finding.line, tries=tries, rounds=rounds)
    content = privacy.mask(stored.model_dump())
    path = lab.run.path / "audit" / f"{finding.check}-{files.digest(content)[:6]}.json"
    files.write_json(path, content)
    return path


def load(path: Path) -> Replay:
    return files.read_as(Replay.model_validate, path, "is not a request that an audit stored")


class Unjudged(Exception):
    """The replay could not show whether the server is still wrong. It holds the reason."""


def _fresh(request: Request) -> Request:
    """The same needle under another heading, so that it takes new blocks of the cache."""
    serial = str(uuid.uuid4().int % 900_000 + 100_000)
    prompt = re.sub(r"\d{6}", serial, request.prompt, count=1)
    chat = {"messages": [{"role": "user", "content": prompt}]}
    own = chat if request.style == "chat" else {"prompt": prompt}
    return request.model_copy(update={"body": request.body | own})


def _round(lab: Lab, replay: Replay, requests: list[Request]) -> tuple[list[AuditRecord], bool]:
    """The records of one round, and whether its requests were in flight together."""
    head = {"kind": "audit", "batch": uuid.uuid4().hex[:12], "check": "replay"}
    head["start"] = lab.endpoint.start
    if replay.check == "streams" or len(requests) > 1:
        return send_together(lab, lab.endpoint, requests, [head] * len(requests))
    request = _fresh(requests[0]) if replay.check == "cache_use" else requests[0]
    return [lab.backend.store(head | {"index": 0} | request.ask(lab, lab.endpoint))], True


def _refused(record: AuditRecord) -> Unjudged:
    return Unjudged(
        say("The server refused its request: {error}", error=clip(record["error"] or "", 200))
    )


def _wrong_decoding(lab: Lab, replay: Replay) -> Sentence | None:
    first, streams = replay.rounds[0][0], len(replay.rounds[0])
    for turn in range(replay.tries):
        try:
            text = decoding.Text(Asker(lab), first.prompt, first.body["max_tokens"], streams, turn)
            pairs = text.pairs()
            wrong = decoding.disagreement(pairs) or text.impossible_token()
        except NoLoad:
            raise Unjudged(background.NOT_HELD) from None
        except Declined as error:
            raise _refused(error.record) from None
        except NoAnswer as error:
            return evidence(error.record)
        if wrong:
            return wrong
        if len(pairs) < decoding.FEWEST_STEPS:
            raise Unjudged(say("The server gives no logprobs for a completion."))
    return None


def _wrong(lab: Lab, replay: Replay) -> Sentence | None:
    records: list[AuditRecord] = []
    has_held = False
    for requests in replay.rounds * replay.tries:
        new, held = _round(lab, replay, requests)
        records += new
        has_held = has_held or held
        if certain := [record for record in new if server_fault(record) or is_certain(record)]:
            return evidence(certain[0])
        if refused := [record for record in new if record["outcome"] in UNANSWERED]:
            raise _refused(refused[0])
    # A sound server misses now and then. Where the cache matters, only the last askings can tell.
    telling = {"cache": 1, "cache_use": cache_use.CONTROLS}.get(replay.check, len(records))
    records = records[-telling:]
    misses = [record for record in records if is_wrong(record)]
    if stats.chance(len(misses), len(records)) <= stats.STRAY_MISS_RATE + 1e-9:
        return evidence(misses[0])
    if not has_held:
        raise Unjudged(NO_OVERLAP)
    if 2 * sum(map(is_right, records)) <= len(records):
        raise Unjudged(say("Too few of the replies came to a right answer. Run a whole audit."))
    return None


def run(lab: Lab, replay: Replay) -> Conclusion:
    """Send a stored request again. It fails if the server is still wrong."""
    name = say("the stored request")
    facts: Json = {"findings": [], "skipped": []}
    try:
        wrong = _wrong_decoding(lab, replay) if replay.check == "decode" else _wrong(lab, replay)
    except Unjudged as error:
        return Conclusion([], facts=facts, checks=[Check.not_made(name, error.args[0])])
    line = (
        say("The stored request still goes wrong: {evidence}.", evidence=wrong)
        if wrong
        else say(
            "The stored request is now answered rightly. Only a whole audit shows that the "
            "server is."
        )
    )
    if wrong:
        facts["findings"].append({"check": replay.check, "message": line})
    return Conclusion([line], facts=facts, checks=[Check.fact(name, holds=not wrong)])
