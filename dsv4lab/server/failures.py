"""A server's failure, with its diagnosis, and the record that a run keeps of it."""

from dataclasses import asdict, replace
from pathlib import Path

from dsv4lab.errors import Failed
from dsv4lab.runs.records import Failure, Request
from dsv4lab.tools.diagnosis import Diagnosis, after_exit, diagnose_request, logs

EVIDENCE_LINES = 6
EXCERPT_LINES = 12


class ServerFailed(Failed):
    """The server did not start, or stopped working."""

    def __init__(self, what: str, diagnosis: Diagnosis, log: str | None = None) -> None:
        if diagnosis.kind == "none":  # it is gone, and its log does not show why
            diagnosis = after_exit(diagnosis, None)
        if log and not diagnosis.evidence:
            diagnosis = replace(diagnosis, evidence=logs.excerpt(Path(log), EVIDENCE_LINES))
        lines = [what, str(diagnosis)]
        if log:
            lines.append(f"The whole log: {log}")
        super().__init__("\n".join(lines))
        self.what = what
        self.diagnosis = diagnosis
        self.log = log

    def record(self) -> Failure:
        """What a run stores of this failure."""
        return failure(self.what, self.diagnosis, Path(self.log) if self.log else None)


def failure(what: str, diagnosis: Diagnosis, log: Path | None = None) -> Failure:
    """The record of a failure, with the last lines of its log."""
    return Failure(
        what=what,
        diagnosis=asdict(diagnosis),
        excerpt=logs.excerpt(log, EXCERPT_LINES) if log else [],
        log=log.name if log else None,
    )


def of_request(record: Request, log: Path | None) -> ServerFailed:
    """The failure of one request, whose server still works."""
    return ServerFailed("A request got no answer.", diagnose_request(record, log))
