"""Running a long child, such as a tuner, while its output goes to a log."""

import contextlib
import os
import subprocess
import time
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

    Its output is added to `log` as it comes, with secrets masked. `on_line` gets each line as the
    program wrote it. `should_stop` is asked five times a second. The program and its children never
    outlive this call, nor this process.
    """
    with (
        files.writing(log),
        log.open("a", encoding="utf-8") as kept,
        tied(argv, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
    ):
        for line in _lines(process, should_stop):
            print(privacy.redact(line), file=kept, flush=True)
            on_line(line)
        return process.poll()


@contextlib.contextmanager
def tied(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program whose process group is killed when the block ends, or when we are killed."""
    wrapped = ["/bin/sh", "-c", TIED, "sh", *argv]
    with subprocess.Popen(
        wrapped, stdin=subprocess.PIPE, start_new_session=True, **options
    ) as child:
        yield child


def _lines(process: subprocess.Popen[bytes], should_stop: Callable[[], bool]) -> Iterator[str]:
    """Each line of a program's output, until it has exited or should stop."""
    assert process.stdout
    os.set_blocking(process.stdout.fileno(), False)
    pending = b""
    while True:
        has_exited = process.poll() is not None  # asked first, so that its last words are read
        new = process.stdout.read() or b""
        whole, newline, pending = (pending + new).replace(b"\r", b"\n").rpartition(b"\n")
        if newline:
            yield from filter(None, files.as_text(whole).split("\n"))
        if has_exited or should_stop():
            break
        if not new:
            time.sleep(POLL_S)
    if pending:
        yield files.as_text(pending)
