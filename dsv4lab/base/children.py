"""Running a long child, such as a tuner, while its output goes to a log."""

import contextlib
import os
import re
import selectors
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dsv4lab.base import files, privacy

POLL_S = 0.2
# Kills the child's process group when our end of its input closes, as it does if we are killed.
TIED = 'exec 3<&0; (cat <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def run_logged(
    argv: Sequence[str],
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    on_line: Callable[[str], object] = lambda line: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> int | None:
    """Run a program to its end, and return its exit status. None means that we stopped it.

    Its output is added to `log` as it comes, with secrets masked. `on_line` gets each line that is
    not empty, as the program wrote it. `should_stop` is asked at least five times a second. The
    program and its children never outlive this call, nor this process.
    """
    _append(log, "")  # so that a log which cannot be written stops us before the program starts
    with tied(argv, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for text in _output(process, should_stop):
            lines = [line for line in re.split("[\r\n]", text) if line]
            # They are masked together, since a secret such as a private key has several lines.
            _append(log, privacy.redact("".join(f"{line}\n" for line in lines)))
            for line in lines:
                on_line(line)
        return process.poll()


@contextlib.contextmanager
def tied(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program whose process group is killed when the block ends, or when we are killed."""
    wrapped = ["/bin/sh", "-c", TIED, "sh", *argv]
    with subprocess.Popen(
        wrapped, stdin=subprocess.PIPE, start_new_session=True, **options
    ) as child:
        try:
            yield child
        finally:  # closing its input is not enough, since a fork of ours may hold that open too
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)


def _append(log: Path, text: str) -> None:
    with files.writing(log):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8") as file:
            file.write(text)


def _output(process: subprocess.Popen[bytes], should_stop: Callable[[], bool]) -> Iterator[str]:
    """A program's output in pieces of whole lines, until it has exited or should stop."""
    assert process.stdout
    os.set_blocking(process.stdout.fileno(), False)
    pending = b""
    with selectors.DefaultSelector() as output:
        output.register(process.stdout, selectors.EVENT_READ)
        while True:
            has_exited = process.poll() is not None  # asked first, so that its last words are read
            new = process.stdout.read()  # None if there is nothing yet, and empty at the end
            pending += new or b""
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            if end:
                yield files.as_text(pending[:end])
                pending = pending[end:]
            if has_exited or should_stop():
                break
            if new == b"":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_S)
            else:
                output.select(POLL_S)
    if pending:
        yield files.as_text(pending)
