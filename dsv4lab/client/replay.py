"""A file of requests to send again, as `--replay FILE` takes it.

The file is one that the audit stored, or a request's body or a list of them, or a body a line:

    {"prompt": "The capital of France is", "max_tokens": 4, "expected": "Paris"}
    {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 200}

`expected` is text that a right answer contains. It is not sent.

    replay = read(Path("requests.jsonl"))
    request = replay.requests[0]
    reply = endpoint.send(request.body_for(endpoint.model))
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput

MAX_LINES = 4096
DEFAULTS = {"max_tokens": 256, "temperature": 0}  # for a body that does not say
LIKE_EXPECTED = ("expect", "answer")
NOT_SENT = ("model", "expected", "stream", "stream_options")


@dataclass(frozen=True)
class Request:
    """A completion or chat request. Its body names no model, and asks for no stream."""

    body: Json
    expected: str | None = None

    @property
    def style(self) -> Literal["chat", "completion"]:
        return "chat" if "messages" in self.body else "completion"

    def body_for(self, model: str) -> Json:
        """The body as it is sent to a server of this model."""
        return {"model": model} | self.body


@dataclass(frozen=True)
class Replay:
    """Rounds are sent in order, and the requests of a round at once, up to `tries` times."""

    rounds: list[list[Request]]
    tries: int = 1
    check: str | None = None  # the check of the audit that stored it, if one did

    @property
    def requests(self) -> list[Request]:
        return [request for requests in self.rounds for request in requests]


def holds_expected(said: str, expected: str) -> bool:
    """Whether a reply contains the text. A number is no part of a longer one: 3910 is not 391."""
    before = r"(?<!\d)(?<!\d[.,])" if expected[:1].isdigit() else ""
    after = r"(?![.,]?\d)" if expected[-1:].isdigit() else ""
    return bool(re.search(before + re.escape(expected) + after, said))


def ends_in_the_start_of(said: str, expected: str) -> bool:
    """Whether a reply that ran out of tokens may have been writing the text."""
    return any(said.endswith(expected[:end]) for end in range(1, len(expected)))


def read(path: Path) -> Replay:
    """The requests in a file. Each line of a JSONL file is a round of its own."""
    text = files.read_text(path, files.JSON_LIMIT_BYTES)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        return _of_lines(text, path)
    if isinstance(whole, dict) and "rounds" in whole:
        return _of_the_audit(whole, path)
    if isinstance(whole, list):
        return _of_a_list(whole, path)
    return Replay([[request_of(whole, str(path))]])


def request_of(given: Any, where: str) -> Request:
    """A body, perhaps with `expected`, as a request. `where` names it in an error."""
    if not isinstance(given, dict) or not _has_one_prompt(given):
        raise BadInput(
            f'{where} is not the body of a request. It needs either "prompt", as text or token '
            'ids, or a list of "messages".'
        )
    for name in given.keys() - {"expected"}:
        if name.lower().startswith(LIKE_EXPECTED):  # a server ignores it, and nothing is checked
            raise BadInput(f'{where} has "{name}". Call the text of a right answer "expected".')
    expected = given.get("expected")
    if expected is not None and not (isinstance(expected, str) and expected.strip()):
        raise BadInput(f'{where}: "expected" must be some text that a right answer contains.')
    sent = {name: value for name, value in given.items() if value is not None}
    if "max_completion_tokens" in sent:
        sent["max_tokens"] = sent.pop("max_completion_tokens")
    body = {name: value for name, value in (DEFAULTS | sent).items() if name not in NOT_SENT}
    if type(body["max_tokens"]) is not int or body["max_tokens"] < 1:
        raise BadInput(f'{where}: "max_tokens" must be a whole number, 1 or more.')
    return Request(body, expected)


def _has_one_prompt(body: Json) -> bool:
    match body.get("prompt"), body.get("messages"):
        case str(text), None:
            return bool(text)
        case [_, *_] as tokens, None:
            return all(type(token) is int for token in tokens)
        case None, [_, *_] as messages:
            return all(isinstance(message, dict) for message in messages)
    return False


def _of_lines(text: str, path: Path) -> Replay:
    rounds: list[list[Request]] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        if len(rounds) == MAX_LINES:
            raise BadInput(f"{path} is over the limit of {MAX_LINES:,} requests.")
        where = f"{path}, line {number}"
        try:
            given = json.loads(line)
        except (ValueError, RecursionError):
            raise BadInput(f"{where} is not JSON. Write one request on each line.") from None
        rounds.append([request_of(given, where)])
    if not rounds:
        raise BadInput(f"{path} holds no request.")
    return Replay(rounds)


def _of_a_list(bodies: list[Any], path: Path) -> Replay:
    if not 1 <= len(bodies) <= MAX_LINES:
        raise BadInput(f"{path} must hold 1 to {MAX_LINES:,} requests.")
    numbered = enumerate(bodies, start=1)
    return Replay([[request_of(body, f"{path}, request {number}")] for number, body in numbered])


def _of_the_audit(stored: Json, path: Path) -> Replay:
    """An audit's file has each body under `body`, and a needle's answer under `key`."""
    rounds = stored["rounds"]
    tries = stored.get("tries")
    has_rounds = isinstance(rounds, list) and all(isinstance(r, list) and r for r in rounds)
    if not (rounds and has_rounds and type(tries) is int and tries >= 1):
        raise BadInput(f"{path} is not a request that an audit stored: see 'rounds' and 'tries'.")

    def request(entry: Any) -> Request:
        expected = {"expected": files.section(entry).get("key")}
        return request_of(files.section(entry, "body") | expected, f"A request in {path}")

    requests = [[request(entry) for entry in entries] for entries in rounds]
    return Replay(requests, tries, str(stored.get("check")))
