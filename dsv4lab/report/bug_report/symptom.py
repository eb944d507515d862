"""One way in which a server went wrong, with the requests that show it.

An experiment makes these in its reproducing.py, from the records of a failed stage:

    def symptoms(stage: FailedStage) -> Iterator[Symptom]:
        for record in stage.wrong("echo"):
            request = Request(stage.body(record, "Say echo.", "chat"), {"text": "echo"})
            yield Symptom("it does not echo", "echo", got(record), record, [[request]], judge)

`judge` is copied into the script, so it must keep to the rules in runner.py.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dsv4lab import profile as profiles
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import form
from dsv4lab.client.endpoint import Endpoint, Prompt
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import clip
from dsv4lab.lab.request_checks import is_wrong
from dsv4lab.profile import Profile
from dsv4lab.report.bug_report.runner import Judge
from dsv4lab.runs import Run
from dsv4lab.runs.records import UNJUDGED
from dsv4lab.runs.results import Results

MISS = 0.01  # the chance that a script overlooks a fault which shows as often as it did
FEWEST_TRIES = 3
MOST_TRIES = 64
SHOWN_CHARS = 500


class Request(NamedTuple):
    body: Json  # it names no model
    expect: Json  # what the judge needs


@dataclass
class Symptom:
    title: str  # such as "wrong passkey in a prompt of 8K tokens". It quotes no reply
    expected: str
    got: str
    record: Any  # that shows it, or else that tells which server it was
    rounds: list[list[Request]] = field(default_factory=list)  # those of one are sent at once
    judge: Judge | None = None  # None where no script can show it
    tries: int = FEWEST_TRIES
    asked: str = ""  # what the requests are, in a sentence
    script_note: str = ""  # how to run the script, as Markdown
    seen: list[str] = field(default_factory=list)  # how often it showed, and when it did not
    options: Json = field(default_factory=dict)  # further keys of the runner's plan
    settings: Json | None = None  # of its server, where they are not the record's

    @property
    def is_lost(self) -> bool:
        return server_fault(self.record)


@dataclass
class Cause:
    """What a run found to be guilty. Its `details` are shown as they are, in a block."""

    heading: str
    details: str
    title: str = ""  # a few words for the title
    warning: str = ""  # for the reporter, and for a maintainer


@dataclass
class FailedStage:
    run: Run
    name: str
    records: list[Any]  # the last attempts at its requests, and its server's failures

    @property
    def results(self) -> Results:
        return Results(self.run, self.name)

    def of(self, *kinds: str) -> list[Any]:
        return [record for record in self.records if record["kind"] in kinds]

    def wrong(self, *kinds: str) -> list[Any]:
        return list(filter(went_wrong, self.of(*kinds)))

    def settings(self, record: Any) -> Json:
        """How the server that a record is of differed from the run's profile."""
        launches = [r for r in self.run.records.of("launch") if r["start"] == record.get("start")]
        of_the_launch = launches[-1]["settings"] if launches else {}
        settings: Json = of_the_launch | record.get("settings", {})
        return settings

    def profile(self, record: Any) -> Profile:
        return profiles.change(self.run.profile, self.settings(record))

    def body(self, record: Any, prompt: Prompt, style: str) -> Json:
        """The greedy request that the workbench sent for this prompt."""
        body = Endpoint("", thinking=self.profile(record).requests.thinking).body(prompt, style)
        del body["model"]
        return body | {"max_tokens": record["max_tokens"], "temperature": 0}

    def strength(self, record: Any) -> form.Model:
        served_by = self.run.read().get("served_by", {})
        is_weak = self.profile(record).model.stand_in or served_by.get("stand_in")
        return "weak" if is_weak else "strong"

    def kept(self, folder: str, name: str | None) -> Path | None:
        """A file of the run that a record names, if it is really one of that folder's."""
        path = self.run.path / folder / Path(name or "").name
        return path if path.is_file() and not path.is_symlink() else None

    def kept_text(self, folder: str, name: str | None) -> str | None:
        path = self.kept(folder, name)
        return files.as_text(path.read_bytes()) if path else None


def went_wrong(record: Any) -> bool:
    """Whether a request shows a fault. One that was refused, or ran out of tokens, does not."""
    if record.get("may_fail") or record.get("load_held") is False:
        return False
    return is_wrong(record) or server_fault(record) or bool(record.get("flaw"))


def got(record: Any) -> str:
    """What came back, for a reader."""
    if record.get("error"):
        status = f"HTTP {record['http_status']}: " if record.get("http_status") else ""
        return f"{status}{record['error']}"
    text = record.get("answer") or record.get("reasoning") or ""
    return repr(clip(text, SHOWN_CHARS))


def what_is_wrong(record: Any, otherwise: str) -> str:
    """The start of a title. `otherwise` is for a reply that is in good form."""
    if record["outcome"] == "timeout":
        return "no answer in time"
    if server_fault(record):
        return "the request fails"
    if flaw := record.get("flaw"):
        return f"a garbled reply ({flaw})"
    return otherwise


def tries_for(alike: list[Any]) -> int:
    """How often to ask, for a fault that showed in so many of these requests."""
    return tries_at(sum(map(went_wrong, alike)), len(alike))


def tries_at(wrong: int, asked: int) -> int:
    rate = max(wrong, 1) / (max(asked, 1) + 1)  # a little under what was seen
    return min(max(math.ceil(math.log(MISS) / math.log(1 - rate)), FEWEST_TRIES), MOST_TRIES)


def tally(records: Iterable[Any], label: Callable[[Any], str]) -> str:
    """Such as "Wrong: 0 of 3 at 2K, 3 of 3 at 8K." Each `label` goes after its count."""
    groups: dict[str, list[Any]] = {}
    for record in records:
        groups.setdefault(label(record), []).append(record)
    counts = []
    for name, group in groups.items():
        wrong = sum(map(went_wrong, group))
        count = f"{wrong} of {len(group)} {name}".strip()
        unjudged = sum(each["outcome"] in UNJUDGED and not went_wrong(each) for each in group)
        counts.append(f"{count} ({unjudged} not judged)" if unjudged else count)
    return f"Wrong: {', '.join(counts)}."
