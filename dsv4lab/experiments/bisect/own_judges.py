"""The judges that the user brings: a file of requests, and a command."""

import os
import re
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dsv4lab import experiments
from dsv4lab.base import children, privacy
from dsv4lab.base.files import Json
from dsv4lab.client import form, replay
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.bisect.evidence import RIGHT, UNJUDGED, WRONG
from dsv4lab.experiments.bisect.judges import NO_ANSWER, TURN, Answer, Judge, of_a_conclusion
from dsv4lab.lab import Lab, replaying
from dsv4lab.server import engines

MOST_THREADS = 256
LAST_LINES = 200  # of a command's output, in which a crash is looked for
EXCEPTION = re.compile(r"[\w.]+(Error|Exception|Interrupt)\b")


class Replay(Judge):
    """A request is wrong if its reply is garbled, or lacks the text that was expected."""

    name = "replay"
    repeats = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored = replay.read(path)

    def ask(self, lab: Lab, fault: Answer | None) -> Answer:
        if self.stored.check and "audit" in experiments.every():
            return self._as_the_audit_does(lab)
        unjudged = None
        for turn, requests in enumerate(self.stored.rounds * self.stored.tries):
            records = _ask_together(lab, requests, turn)
            if wrong := [record for record in records if stats.is_right(record) is False]:
                return Answer(WRONG, _what_is_wrong(wrong[0]))
            if lost := [record for record in records if server_fault(record)]:
                return Answer(WRONG, _why_unjudged(lost[0]), NO_ANSWER)
            unjudged = unjudged or next((r for r in records if not stats.is_right(r)), None)
        return Answer(UNJUDGED, _why_unjudged(unjudged)) if unjudged else Answer(RIGHT)

    def _as_the_audit_does(self, lab: Lab) -> Answer:
        """The audit knows how each of its checks is sent and judged."""
        from dsv4lab.experiments.audit import replay as audit_replay

        num_earlier = len(lab.run.records.of("audit"))
        conclusion = audit_replay.run(lab, audit_replay.load(self.path))
        return of_a_conclusion(conclusion, lab.run.records.of("audit")[num_earlier:])


def _ask_together(lab: Lab, requests: list[replay.Request], turn: int) -> list[Any]:
    def ask(index: int) -> Any:
        request = requests[index]
        question = {"body": request.body, "expected": request.expected, "place": [turn, index]}
        return lab.measure(
            "replay", question, lambda endpoint: _send(lab, endpoint, request), recover=False
        )

    with ThreadPoolExecutor(min(len(requests), MOST_THREADS)) as pool:
        return list(pool.map(ask, range(len(requests))))


def _send(lab: Lab, endpoint: Endpoint, request: replay.Request) -> Json:
    """Send one request, and return the keys of its record."""
    body = request.body_for(endpoint.model)
    if engines.is_vllm(lab.profile):  # or the prefix cache would answer every asking but the first
        body.setdefault("cache_salt", lab.labels[TURN])
    reply, outcome = replaying.judged(request, endpoint.send(body), lab.strength)
    return reply.record(outcome)


def _what_is_wrong(record: Any) -> Sentence:
    answer = stats.excerpt(record)
    if record.get("flaw"):
        return say("A reply has {flaw}: {text}", flaw=form.describe(record["flaw"]), text=answer)
    expected = repr(clip(record["expected"], 80))
    return say("A reply lacks {expected}: {text}", expected=expected, text=answer)


def _why_unjudged(record: Any) -> Sentence:
    if not record["error"]:
        return say("A reply ran out of tokens before its answer was whole. Raise its max_tokens.")
    return say("A request got no answer: {error}", error=clip(record["error"], 200))


class Command(Judge):
    """A shell command that exits with 0 if the server is right, and with 1 if it is wrong."""

    name = "command"
    repeats = True

    def __init__(self, command: str) -> None:
        self.command = command

    def ask(self, lab: Lab, fault: Answer | None) -> Answer:
        endpoint = lab.endpoint
        status, lines = self._run(lab, endpoint)
        last = clip(privacy.redact(lines[-1]), 200) if lines else ""
        if trouble := endpoint.unhealthy(lab.profile.engine.health_timeout_s):
            why = say(
                "The server was lost under the command: {trouble}", trouble=clip(trouble, 200)
            )
            return Answer(WRONG, why, NO_ANSWER)
        if status == 0:
            return Answer(RIGHT)
        if status is None:
            return Answer(UNJUDGED, say("The command did not end within requests.timeout_s."))
        if status == 1 and _has_crashed(lines):
            return Answer(UNJUDGED, say("The command crashed. {last}", last=last))
        why = say("The command exited with {status}. {last}", status=status, last=last)
        return Answer(WRONG if status == 1 else UNJUDGED, why)

    def _run(self, lab: Lab, endpoint: Endpoint) -> tuple[int | None, list[str]]:
        """Its exit status, or None after the timeout, and the end of its output."""
        variables = {
            "URL": endpoint.url,
            "MODEL": endpoint.model,
            "OPENAI_BASE_URL": f"{endpoint.url}/v1",
        }
        deadline = time.monotonic() + lab.profile.requests.timeout_s
        lines: deque[str] = deque(maxlen=LAST_LINES)
        status = children.run_logged(
            ["/bin/sh", "-c", self.command.replace("{url}", endpoint.url)],
            lab.run.path / lab.stage / "command.log",
            env=os.environ | variables,
            on_line=lines.append,
            should_stop=lambda: time.monotonic() > deadline,
        )
        return status, list(lines)


def _has_crashed(lines: list[str]) -> bool:
    """Python exits with 1 after any exception. Only a failed assertion is a verdict."""
    has_a_traceback = any(line.startswith(("Traceback (most", '  File "')) for line in lines)
    exceptions = [found[0] for found in map(EXCEPTION.match, lines) if found]
    return has_a_traceback and exceptions[-1:] != ["AssertionError"]
