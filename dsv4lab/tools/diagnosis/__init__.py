"""Finds why an engine or a request failed. The kinds of failure are in failures.yaml."""

import re
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self

from dsv4lab.base import privacy
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.tools.diagnosis import kinds, scanning, suspects
from dsv4lab.tools.diagnosis.kinds import KINDS as KINDS
from dsv4lab.tools.diagnosis.scanning import MARKS, PHASES
from dsv4lab.tools.diagnosis.tracebacks import Raised
from dsv4lab.tools.diagnosis.unpacking import Unpacked

NO_CAUSE = ("unknown", "none")
NO_LAUNCH = "It shows neither an error nor a launch of vLLM. Check that it is the whole log."
BY_SIGNAL: dict[int, tuple[str, str]] = {  # the kind, and the fact for its fix
    signal.SIGKILL: ("unknown", "vanished"),
    signal.SIGTERM: ("unknown", "terminated"),
    signal.SIGSEGV: ("engine_bug", "segfault"),
    signal.SIGABRT: ("engine_bug", "abort"),
    signal.SIGBUS: ("shm_exhausted", ""),
    signal.SIGILL: ("abi_mismatch", ""),
}


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    figures: Json = field(default_factory=dict)
    evidence: list[str] = field(default_factory=list)
    fix: str = ""
    exception: str = ""  # the innermost real one
    frame: str = ""  # its last in vLLM or AITER
    phase: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    patch: str = ""  # the one of the catalogue that cures it

    @classmethod
    def of(cls, kind: str, figures: Json | None = None, evidence: Iterable[str] = ()) -> Self:
        """A diagnosis of this kind, with its fix from failures.yaml."""
        return cls(kind, dict(figures or {}), list(evidence), KINDS[kind].fix)

    def as_kind(self, kind: str, *facts: str) -> Self:
        """The same findings under another kind, with the fix that suits these facts."""
        return replace(self, kind=kind, fix=KINDS[kind].advice(facts))

    def __str__(self) -> str:
        lines = [f"Cause: {self.kind}", *([NO_LAUNCH] if self == Diagnosis("none") else [])]
        lines += [f"  {name} = {value}" for name, value in self.figures.items()]
        lines += [f"  | {line}" for line in self.evidence if line != self.exception]
        told = {
            "Exception": self.exception,
            "Raised at": self.frame,
            "Phase": self.phase,
            "Versions": ", ".join(f"{name} {number}" for name, number in self.versions.items()),
            "Fix": self.fix,
        }
        return "\n".join(lines + [f"{label}: {text}" for label, text in told.items() if text])


def _diagnose(blocks: Iterable[str], serving: bool = False) -> Diagnosis:
    log = suspects.read(blocks, serving)
    versions, failure = privacy.redact(log.versions), log.failure
    if not failure:
        return Diagnosis("none", log.figures, phase=log.phase, versions=versions)
    cause = failure.cause()
    kind = cause.kind if cause else "unknown"
    errors = sorted(failure.errors, key=lambda suspect: suspect.kind != kind)
    error = errors[0].error if errors else None
    said = [s.message for s in (failure.warnings.get(kind), failure.messages.get(kind)) if s]
    figures = log.figures | (said[-1].figures if said and said[-1] else {})
    lines = [line for message in said if message for line in message.lines]
    phase = next((s.phase for s in (cause, failure.death) if s), log.phase)
    found = Diagnosis(kind, _in_our_units(figures), _tidy(lines), phase=phase, versions=versions)
    if error:
        return _with_error(found, error, log.facts - {"cut"})
    if not cause and failure.death and failure.death.message:
        found = replace(found, evidence=_tidy(failure.death.message.lines))
    return found.as_kind(kind, phase, *log.facts, "cut" if "cut" in log.facts else "vanished")


def _with_error(found: Diagnosis, error: Raised, facts: set[str]) -> Diagnosis:
    """Add what the innermost error shows, and the fix."""
    exception, frame = (_tidy([text or " "])[0].strip() for text in (str(error), error.frame))
    inside = (name for name, phase in PHASES.items() if re.search(phase["in"], error.stack))
    phase = "serving" if found.phase == "serving" else next(inside, found.phase)
    evidence = [line for line in found.evidence if not line.startswith("raise ")] or [exception]
    found = replace(found, evidence=evidence, exception=exception, frame=frame, phase=phase)
    facts = facts | kinds.traits_of(error) | {phase}
    if cure := kinds.cure_of(error, facts, found.versions.get("vllm", "")):
        return replace(found, kind=cure.kind or found.kind, patch=cure.patch, fix=cure.fix)
    return found.as_kind(found.kind, *facts)


def _in_our_units(figures: Json) -> Json:
    if "timeout_ms" in figures:
        figures["timeout_s"] = figures.pop("timeout_ms") / 1000
    if figures.get("free_mb", 0) > 1 << 40:  # the runtime prints a shortfall as a huge number
        figures["free_mb"] = 0
    return figures


def _tidy(lines: list[str]) -> list[str]:
    masked = privacy.redact(list(dict.fromkeys(filter(None, lines)))[:10])
    return [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line[:1000]) for line in masked]


def diagnose_stream(stream: IO[bytes]) -> Diagnosis:
    """Diagnose a log's latest failure. Of several logs in a zip, the first with a cause counts."""
    unpacked = Unpacked(stream)
    each = [_diagnose(blocks) for blocks in unpacked] or [Diagnosis("none")]
    found = min(each, key=lambda one: (one.kind == "none", one.kind == "unknown"))
    if unpacked.problems and found.kind == "none":
        raise BadInput(unpacked.problems[0])
    return found


def diagnose_file(path: Path) -> Diagnosis:
    try:
        with path.open("rb", buffering=0) as file:
            return diagnose_stream(file)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def after_exit(found: Diagnosis, status: int | None) -> Diagnosis:
    """The diagnosis of an engine that is gone. Its exit status can tell what its log does not."""
    if found.kind not in NO_CAUSE or found.exception:
        return found
    number = 0 if status is None else -status if status < 0 else status - 128  # as shells give it
    if number in BY_SIGNAL:
        return found.as_kind(*BY_SIGNAL[number])
    if found.kind == "unknown":
        return found
    return found.as_kind("unknown", "vanished" if status is None else "exited")


def diagnose_request(record: Mapping[str, Any], log: Path | None = None) -> Diagnosis:
    """Why one request got no answer, from its error and from the server's log.

    `record` has the request's `error`, its `outcome`, and perhaps its `http_status`.
    """
    error, status = str(record["error"]), record.get("http_status") or 0
    figures = {"http_status": status} if status else {}
    if scanning.find(MARKS["refusal"], error) is not None:
        figures |= scanning.find("context length is {max_model_len}", error) or {}
        return Diagnosis.of("prompt_too_long", figures, [error])
    if status in (401, 403):
        return Diagnosis("request_refused", figures, [error], "Export the key as VLLM_API_KEY.")
    told = _diagnose([error], serving=True)  # as if serving, or the client's own errors would count
    if 400 <= status < 500 and told.kind != "engine_bug":  # vLLM answers a NaN with status 400
        return Diagnosis.of("request_refused", figures, [error])
    for found in (told, *([diagnose_file(log)] if log else [])):
        if found.kind not in NO_CAUSE:
            return found
    if record["outcome"] == "timeout":
        return Diagnosis.of("request_timeout", figures, [error])
    return Diagnosis("unknown", figures, [error], "Give the server's log to `dsv4lab diagnose`.")
