"""Ends a process's servers when that process dies, however it dies.

A detached server normally waits for the next command to clear it. On a cluster's node no next
command may ever come.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

from dsv4lab.serving import registry


@contextlib.contextmanager
def tethered(run: str) -> Iterator[None]:
    argv = [sys.executable, "-m", __name__, run]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _watch(run: str) -> None:
    sys.stdin.buffer.read()  # returns when the other end is closed, as death closes it
    time.sleep(0.2)  # its files close a moment before it counts as dead
    registry.release(run)


if __name__ == "__main__":
    _watch(sys.argv[1])
