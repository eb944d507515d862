"""Running another program that may be missing, may fail or may hang."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dsv4lab.workspace import NO_TELEMETRY

MAX_OUTPUT_BYTES = 16 << 20


@dataclass(frozen=True)
class Output:
    text: str = ""
    problem: str | None = None

    def json(self) -> Any:
        """The JSON that the program printed, after any warnings. None when there is none."""
        start = 0
        for line in self.text.splitlines(keepends=True):
            if line.startswith(("{", "[")):
                with contextlib.suppress(ValueError):
                    return json.JSONDecoder().raw_decode(self.text, start)[0]
            start += len(line)
        return None


def run(argv: Sequence[str], timeout_s: float, env: Mapping[str, str] | None = None) -> Output:
    # Files, not pipes: a process stuck in a GPU driver may never close its end of a pipe.
    with (
        tempfile.TemporaryFile() as out,
        tempfile.TemporaryFile() as err,
        tempfile.TemporaryDirectory() as empty,
    ):
        try:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=empty,
                env={**os.environ, **NO_TELEMETRY, **(env or {})},
                start_new_session=True,
            )
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            return Output(problem="not found" if missing else f"cannot run: {error.strerror}")
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return Output(problem=f"no answer within {timeout_s:g} s")
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
        out.seek(0)
        err.seek(0)
        text, errors = (file.read(MAX_OUTPUT_BYTES).decode(errors="replace") for file in (out, err))
    if status == 0:
        return Output(text)
    last_line = ((errors.strip() or text.strip()).splitlines() or [""])[-1]
    return Output(text, f"exit status {status}: {last_line[:400]}")
