"""A finding's smallest request as a file, and sending it again."""

import uuid
from pathlib import Path
from typing import Annotated

import pydantic
from pydantic import Field

from dsv4lab import files, privacy
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.experiments import Lab, stats
from dsv4lab.experiments.audit import decoding
from dsv4lab.experiments.audit.probes import TEXT, NoAnswer, Request, send_together
from dsv4lab.experiments.audit.state import Finding, evidence, is_certain, is_right
from dsv4lab.records import AuditRecord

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


def _round(lab: Lab, requests: list[Request], streamed: bool) -> list[AuditRecord]:
    head = {"kind": "audit", "batch": uuid.uuid4().hex[:12], "check": "replay"}
    if streamed:
        return send_together(lab, lab.endpoint, requests, [head] * len(requests))
    return [lab.backend.store(head | {"index": 0} | requests[0].ask(lab, lab.endpoint))]


def _wrong(lab: Lab, replay: Replay) -> Sentence | None:
    if replay.check == "decode":
        first, streams = replay.rounds[0][0], len(replay.rounds[0])
        try:
            pairs = decoding.compared(lab, first.prompt, first.body["max_tokens"], streams)
        except NoAnswer as error:
            return evidence(error.record)
        return decoding.disagreement(pairs) if pairs else say(TEXT["no_numbers"])
    records, streamed = list[AuditRecord](), replay.check == "streams"
    for requests in replay.rounds * replay.tries:
        records += (new := _round(lab, requests, streamed or len(requests) > 1))
        if certain := [record for record in new if record["error"] or is_certain(record)]:
            return evidence(certain[0])
    # A sound server misses now and then. Of a cached pair, only the last asking can tell.
    records = records[-1:] if replay.check == "cache" else records
    misses = [record for record in records if not is_right(record)]
    is_chance = stats.chance(len(misses), len(records)) > stats.STRAY_MISS_RATE + 1e-9
    return None if is_chance else evidence(misses[0])


def run(lab: Lab, replay: Replay) -> Conclusion:
    """Send a stored request again. It fails if the server is still wrong."""
    if wrong := _wrong(lab, replay):
        line = say(TEXT["still_wrong"], evidence=wrong)
        findings = [{"check": replay.check, "message": line}]
        return Conclusion([line], passed=False, facts={"findings": findings, "skipped": []})
    return Conclusion([say(TEXT["now_right"])], facts={"findings": [], "skipped": []})
