"""Sends rounds, observed or not, and stores each with what the observer logged."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.progress import Progress
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import clip
from dsv4lab.experiments.locate import observations
from dsv4lab.experiments.locate.observations import Observation
from dsv4lab.experiments.locate.plans import Round
from dsv4lab.experiments.locate.records import (
    FOLDER,
    OBSERVED,
    Answer,
    LocateRecord,
    Way,
    lacking,
    shows_a_fault,
    unseen,
)
from dsv4lab.lab import Lab
from dsv4lab.server import registry

MARK = "dsv4lab-observe"  # in a request's id, it wakes patches/observer/
LOG_DELAY_S = 3  # a container's log can come a moment after its reply
MOST_AT_ONCE = 256
ANSWER_CHARS = 400


def in_turn(lab: Lab, rounds: list[Round], way: Way) -> Iterator[LocateRecord]:
    """Ask the rounds. Those that share a prefix cache are reused all together, or not at all."""
    questions = list(_questions(rounds, way))
    stored: dict[str, list[LocateRecord | None]] = defaultdict(list)
    for question in questions:
        stored[question["cache"]].append(lab.stored("locate", question))
    is_settled = {cache: _are_settled(records) for cache, records in stored.items()}
    # A prompt must not hit blocks of another way, or of an earlier asking of the same server.
    asking = secrets.token_hex(8)
    for round, question in zip(rounds, questions, strict=True):
        yield _ask(lab, round, question, asking, may_reuse=is_settled[round.cache])


def _questions(rounds: list[Round], way: Way) -> Iterator[Json]:
    """For each round, all that decides its outcome on one server."""
    after: dict[str, str] = defaultdict(str)
    for round in rounds:
        bodies = files.digest([question.body for question in round.questions])
        yield {
            "round": round.name,
            "way": way,
            "bodies": bodies,
            "cache": round.cache,
            "after": after[round.cache],
            "judged_by": files.digest([question.expected for question in round.questions]),
        }
        after[round.cache] = files.digest(after[round.cache], bodies)


def _are_settled(stored: list[LocateRecord | None]) -> bool:
    """Whether these show a fault, or else are all of one asking and lack nothing."""
    records = [record for record in stored if record]
    if any(map(shows_a_fault, records)):
        return True
    is_of_one_asking = len({record["asking"] for record in records}) == 1
    return len(records) == len(stored) and is_of_one_asking and not any(map(lacking, records))


def _ask(lab: Lab, round: Round, question: Json, asking: str, may_reuse: bool) -> LocateRecord:
    bodies = [each.body for each in round.questions]
    way = question["way"]

    def request(endpoint: Endpoint) -> Json:
        path = lab.run.path / FOLDER / f"{question['bodies']}.json"
        files.write_json(path, {"requests": privacy.mask(bodies)})
        salt = f"{asking}-{round.cache}{_placing(lab, round)}"
        label = files.digest(question, time.time())
        name = f"{MARK}-{label}" if way == OBSERVED else label
        sent = [
            body
            | {"model": endpoint.model, "request_id": f"{name}-{number}"}
            | {"cache_salt": f"{body.get('cache_salt', '')}{salt}"}
            for number, body in enumerate(bodies)
        ]
        log_ends = {log: log.stat().st_size for log in registry.logs_of(endpoint.start)}
        with Progress(f"asking {round.name}"):
            replies = _at_once(endpoint, sent)
        record = _record(round, replies) | {"asking": f"{endpoint.start}-{asking}"}
        if way == OBSERVED:
            record["observation"] = _observation(lab, log_ends, label, cast(LocateRecord, record))
        if round.distance:
            record["placing"] = _placing(lab, round)
            record["is_far"] = _is_far(lab, endpoint, salt, round.distance)
        return record

    record = lab.measure("locate", question, request, line=_line, valid=lambda _: may_reuse)
    return cast(LocateRecord, record)


def _at_once(endpoint: Endpoint, bodies: list[Json]) -> list[Reply]:
    """Ctrl-C does not wait for the replies. Their threads end when the server is stopped."""
    pool = ThreadPoolExecutor(MOST_AT_ONCE)
    try:
        return list(pool.map(endpoint.send, bodies))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _pool_bytes(lab: Lab) -> int:
    return int(lab.profile.engine.flags["kv-cache-memory-bytes"])


def _placing(lab: Lab, round: Round) -> str:
    if not round.distance:
        return ""
    from dsv4lab.experiments.canary.asking import placing

    return placing(round.distance, _pool_bytes(lab))


def _is_far(lab: Lab, endpoint: Endpoint, salt: str, distance: int) -> bool:
    from dsv4lab.experiments.canary.asking import place_of

    offsets = place_of(endpoint, salt, _pool_bytes(lab)).get("pool_offsets")
    return bool(offsets and offsets[0] >= distance)


def _record(round: Round, replies: list[Reply]) -> Json:
    answers = [
        Answer(
            text=clip(reply.text or reply.reasoning or str(reply.tool_calls or ""), ANSWER_CHARS),
            expected=question.expected,
            is_right=None if reply.failure else question.judge(reply),
        )
        for question, reply in zip(round.questions, replies, strict=True)
    ]
    judged = [answer["is_right"] for answer in answers]
    failed = [index for index, reply in enumerate(replies) if reply.failure]
    wrong = [index for index, is_right in enumerate(judged) if is_right is False]
    shown = (*failed, *wrong, 0)[0]
    outcome = "wrong" if wrong else "pass" if all(judged) else "done"
    said = [(reply.text, reply.reasoning, _calls(reply)) for reply in replies]
    return replies[shown].record(outcome) | {
        "needs": round.needs,
        "of_the_canary": round.questions[0].is_the_canarys,
        "answers": answers,
        "replies": files.digest(said),
        "cached_tokens": sum(reply.cached_tokens or 0 for reply in replies),
        "completion_tokens": sum(reply.completion_tokens or 0 for reply in replies),
        "computed_tokens": sum(map(_computed_tokens, replies)),
    }


def _calls(reply: Reply) -> list[Json]:
    """A reply's tool calls without their ids, which differ each time."""
    return [files.section(call, "function") for call in reply.tool_calls]


def _computed_tokens(reply: Reply) -> int:
    """The last token of an answer is sampled, and never goes through the model."""
    if reply.failure:
        return 0
    prompt_tokens = (reply.prompt_tokens or 0) - (reply.cached_tokens or 0)
    return prompt_tokens + (reply.completion_tokens or 1) - 1


def _observation(
    lab: Lab, log_ends: dict[Path, int], label: str, record: LocateRecord
) -> Observation:
    """What the observer logged of a round, after these ends of the server's logs."""
    ranks = int(lab.profile.engine.flags.get("tensor-parallel-size") or 1)
    deadline = time.monotonic() + LOG_DELAY_S
    while True:
        log = b"".join(_read_from(path, end) for path, end in log_ends.items())
        observation = observations.gathered(observations.lines_of(log, label), ranks)
        if not unseen(record | {"observation": observation}) or time.monotonic() > deadline:
            return observation
        time.sleep(0.2)


def _read_from(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()


def _line(record: LocateRecord) -> str:
    answer = {"pass": "right", "done": "answered"}.get(record["outcome"], record["outcome"])
    line = f"  {record['round']}, {record['way']}: {answer}"
    if "observation" in record:
        names = dict.fromkeys(each["operator"] for each in observations.off(record["observation"]))
        line += f"; off: {', '.join(names) or 'nothing'}"
    return f"{line} ({record['seconds']:.0f} s)"
