"""From the events of a log to its root cause."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from dsv4lab import privacy
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.serving.diagnosis import marks, reading, scanning
from dsv4lab.serving.diagnosis.kinds import KINDS
from dsv4lab.serving.diagnosis.phrases import Phrase, squash
from dsv4lab.serving.diagnosis.scanning import Event

UNKNOWN_FIX = (
    "The log holds no known cause. If it was cut, look further up. If the process simply vanished, "
    "look for the kernel's out-of-memory killer in dmesg."
)
NOT_GENERATING_FIX = (
    "The engine hangs behind a live API process, so /health and /v1/models cannot show it. "
    "Restart the server, and monitor it with a request for one token."
)
WRAPPED = re.compile("|".join(re.escape(line.strip()) for line in marks.WRAPPERS.splitlines()))


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    figures: Json = field(default_factory=dict)
    evidence: list[str] = field(default_factory=list)
    fix: str = ""

    def __str__(self) -> str:
        lines = [
            f"Cause: {self.kind}",
            *(f"  {name} = {value}" for name, value in self.figures.items()),
        ]
        lines += [f"  | {line}" for line in self.evidence]
        return "\n".join(lines + [f"Fix: {self.fix}"] * bool(self.fix))


@dataclass
class _Stretch:
    """A log up to the moment at which a server became ready, or after it."""

    serving: bool = False
    stopping: bool = False
    causes: dict[str, Event] = field(default_factory=dict)
    warnings: dict[str, Event] = field(default_factory=dict)
    wrapper: Event | None = None
    exceptions: list[str] = field(default_factory=list)
    traceback: bool = False
    refusal: bool = False

    def note(self, event: Event) -> None:
        if event.role in KINDS:
            (self.warnings if event.quiet else self.causes).setdefault(event.role, event)
        elif event.role == "stopping":
            self.stopping = True
        elif event.role == "refusal":
            self.refusal = True
        elif self.stopping or event.quiet:
            return  # a clean stop may log a dead engine after its own lines
        elif event.role == "wrapper":
            self.wrapper = self.wrapper or event
        elif event.lines[0].startswith("Traceback"):
            self.traceback = True
        elif not WRAPPED.search(event.lines[0]):
            self.exceptions = list(dict.fromkeys([*self.exceptions, *event.lines]))[-5:]

    @property
    def failed(self) -> bool:
        raised = (self.traceback or self.exceptions) and not self.refusal
        killed = "Killed" in self.exceptions
        return bool(self.causes or self.wrapper or killed or (raised and not self.serving))


def diagnose_stream(stream: IO[bytes]) -> Diagnosis:
    """The latest failure. An error that the server went on to start after was no failure."""
    stretch, crashed = _Stretch(), None
    milestones: Json = {}
    for event in scanning.scan(reading.blocks(stream)):
        if event.role == "milestone":
            milestones |= event.figures
        elif event.role == "ready":
            if stretch.wrapper:
                crashed = _judge(stretch, milestones)
            stretch = _Stretch(serving=True, warnings=stretch.warnings)
        else:
            stretch.note(event)
    if stretch.failed:
        return _judge(stretch, milestones)
    return crashed or Diagnosis("none", milestones)


def _judge(stretch: _Stretch, milestones: Json) -> Diagnosis:
    # A warning explains a failure only when no other error does.
    found = stretch.causes or ({} if stretch.exceptions else stretch.warnings)
    if not found:
        shown = stretch.exceptions or (stretch.wrapper.lines if stretch.wrapper else [])
        return Diagnosis("unknown", dict(milestones), _tidy(shown), UNKNOWN_FIX)
    name = min(found, key=lambda name: KINDS[name].rank)
    figures = milestones | found[name].figures
    if "timeout_ms" in figures:
        figures["timeout_s"] = figures.pop("timeout_ms") / 1000
    if figures.get("free_mb", 0) > 1 << 40:  # the runtime prints a shortfall as a huge number
        figures["free_mb"] = 0
    warned = stretch.warnings[name].lines if name in stretch.warnings else []
    return Diagnosis(name, figures, _tidy([*warned, *found[name].lines]), KINDS[name].fix)


def _tidy(lines: list[str]) -> list[str]:
    shown = (re.sub(r"[\x00-\x1f\x7f]", " ", line[:1000]) for line in lines if line)
    return privacy.mask(list(dict.fromkeys(shown))[:10])


def diagnose_file(path: Path) -> Diagnosis:
    try:
        with path.open("rb", buffering=0) as file:
            return diagnose_stream(file)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def diagnose_text(text: str) -> Diagnosis:
    return diagnose_stream(io.BytesIO(text.encode(errors="replace")))


def diagnose_request(record: Json, log: Path | None = None) -> Diagnosis:
    """Why one request got no answer, from its error and from the server's log."""
    error, status = str(record["error"]), record.get("http_status") or 0
    figures = {"http_status": status} if status else {}
    if any(squash(line) in squash(error) for line in marks.REFUSALS.splitlines()):
        figures |= Phrase("context length is {max_model_len}").figures(squash(error))
        return Diagnosis("prompt_too_long", figures, [error], "Shorten it, or raise max-model-len.")
    if 400 <= status < 500:
        fix = "Export the key as VLLM_API_KEY." if status in (401, 403) else "Its message says why."
        return Diagnosis("request_refused", figures, [error], fix)
    for found in (diagnose_text(error), *([diagnose_file(log)] if log else [])):
        if found.kind in KINDS:
            return found
    if record["outcome"] == "timeout":
        return Diagnosis("request_timeout", figures, [error], "Raise requests.timeout_s.")
    return Diagnosis("unknown", figures, [error], "Give the server's log to `dsv4lab diagnose`.")
