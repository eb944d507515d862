"""Finds why an engine or a request failed. The kinds of failure are in failures.yaml.

    diagnosis = diagnose_file(Path("server.log"))
    diagnosis.kind, diagnosis.figures    # such as "kv_budget", {"needed_gib": 13.17, ...}

A log passes through unpacking.py (its text), scanning.py and tracebacks.py (its known lines and its
errors) and suspects.py (the root cause among them). Secrets are masked in all that is given back.
"""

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
from dsv4lab.tools.diagnosis.suspects import Stretch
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
        lines = [f"Cause: {self.kind}"]
        if self == Diagnosis("none"):
            lines.append(NO_LAUNCH)
        lines += [f"  {name} = {value}" for name, value in self.figures.items()]
        lines += [f"  | {line}" for line in self.evidence if line != self.exception]
        details = {
            "Exception": self.exception,
            "Raised at": self.frame,
            "Phase": self.phase,
            "Versions": ", ".join(f"{name} {number}" for name, number in self.versions.items()),
            "Fix": self.fix,
        }
        return "\n".join(lines + [f"{label}: {text}" for label, text in details.items() if text])


def _diagnose(blocks: Iterable[str], serving: bool = False) -> Diagnosis:
    log = suspects.read(blocks, serving)
    versions = privacy.redact(log.versions)
    failure = log.failure
    if not failure:
        return Diagnosis("none", log.figures, phase=log.phase, versions=versions)
    cause = failure.cause()
    kind = cause.kind if cause else "unknown"
    figures = log.figures
    evidence = []
    if messages := _messages_of(kind, failure):
        figures = figures | messages[-1].figures
        evidence = [line for message in messages for line in message.lines]
    first_sign = cause or failure.death
    phase = first_sign.phase if first_sign else log.phase
    result = Diagnosis(
        kind, _in_our_units(figures), _tidy(evidence), phase=phase, versions=versions
    )
    errors = [each for each in failure.errors if each.kind == kind] or failure.errors
    if errors and errors[0].error:
        return _with_error(result, errors[0].error, log.facts - {"cut"})
    if not cause and failure.death and failure.death.message:
        result = replace(result, evidence=_tidy(failure.death.message.lines))
    ending = "cut" if "cut" in log.facts else "vanished"
    return result.as_kind(kind, phase, *log.facts, ending)


def _messages_of(kind: str, failure: Stretch) -> list[scanning.Event]:
    """The known messages of this kind: first a warning, and then an error."""
    both = (failure.warnings.get(kind), failure.messages.get(kind))
    return [suspect.message for suspect in both if suspect and suspect.message]


def _with_error(result: Diagnosis, error: Raised, facts: set[str]) -> Diagnosis:
    """Add what the innermost error shows, and the fix."""
    exception = _tidy_line(str(error))
    evidence = [line for line in result.evidence if not line.startswith("raise ")]
    result = replace(
        result,
        evidence=evidence or [exception],
        exception=exception,
        frame=_tidy_line(error.frame),
        phase=_phase_of(error, result.phase),
    )
    facts = facts | kinds.traits_of(error) | {result.phase}
    if cure := kinds.cure_of(error, facts, result.versions.get("vllm", "")):
        return replace(result, kind=cure.kind or result.kind, patch=cure.patch, fix=cure.fix)
    return result.as_kind(result.kind, *facts)


def _phase_of(error: Raised, reached: str) -> str:
    """The phase of a launch that an error's stack shows, or else the one that the log `reached`."""
    if reached != "serving":
        for name, phase in PHASES.items():
            if re.search(phase["in"], error.stack):
                return name
    return reached


def _in_our_units(figures: Json) -> Json:
    if "timeout_ms" in figures:
        figures["timeout_s"] = figures.pop("timeout_ms") / 1000
    if figures.get("free_mb", 0) > 1 << 40:  # the runtime prints a shortfall as a huge number
        figures["free_mb"] = 0
    return figures


def _tidy(lines: list[str]) -> list[str]:
    """A few different lines that are safe to show: no secret, and nothing that a terminal obeys."""
    different = list(dict.fromkeys(filter(None, lines)))
    masked = privacy.redact(different[:10])
    return [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line[:1000]) for line in masked]


def _tidy_line(line: str) -> str:
    return "".join(_tidy([line])).strip()


def diagnose_stream(stream: IO[bytes]) -> Diagnosis:
    """Diagnose a log's latest failure. Of several logs in a zip, the first with a cause counts."""
    unpacked = Unpacked(stream)
    results = [_diagnose(blocks) for blocks in unpacked] or [Diagnosis("none")]
    best = min(results, key=lambda each: (each.kind == "none", each.kind == "unknown"))
    if unpacked.problems and best.kind == "none":
        raise BadInput(unpacked.problems[0])
    return best


def diagnose_file(path: Path) -> Diagnosis:
    try:
        with path.open("rb", buffering=0) as file:
            return diagnose_stream(file)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def after_exit(by_log: Diagnosis, status: int | None) -> Diagnosis:
    """The diagnosis of an engine that is gone. Its exit status can tell what its log does not."""
    if by_log.kind not in NO_CAUSE or by_log.exception:
        return by_log
    number = _signal_of(status)
    if number in BY_SIGNAL:
        return by_log.as_kind(*BY_SIGNAL[number])
    if by_log.kind == "unknown":
        return by_log
    return by_log.as_kind("unknown", "vanished" if status is None else "exited")


def _signal_of(status: int | None) -> int | None:
    """The signal that an exit status may stand for. SIGKILL is -9 in Python, and 137 in a shell."""
    if status is None:
        return None
    return -status if status < 0 else status - 128


def diagnose_request(record: Mapping[str, Any], log: Path | None = None) -> Diagnosis:
    """Why one request got no answer, from its error and from the server's log.

    `record` has the request's `error`, its `outcome`, and perhaps its `http_status`.
    """
    error = str(record["error"])
    status = record.get("http_status") or 0
    figures = {"http_status": status} if status else {}
    if scanning.find(MARKS["refusal"], error) is not None:
        figures |= scanning.find("context length is {max_model_len}", error) or {}
        return Diagnosis.of("prompt_too_long", figures, [error])
    if status in (401, 403):
        return Diagnosis("request_refused", figures, [error], "Export the key as VLLM_API_KEY.")
    # The error is read as if the server were up. Otherwise the client's own errors would count.
    by_error = _diagnose([error], serving=True)
    if 400 <= status < 500 and by_error.kind != "engine_bug":  # vLLM answers a NaN with status 400
        return Diagnosis.of("request_refused", figures, [error])
    if by_error.kind not in NO_CAUSE:
        return by_error
    if log:
        by_log = diagnose_file(log)
        if by_log.kind not in NO_CAUSE:
            return by_log
    if record["outcome"] == "timeout":
        return Diagnosis.of("request_timeout", figures, [error])
    return Diagnosis("unknown", figures, [error], "Give the server's log to `dsv4lab diagnose`.")
