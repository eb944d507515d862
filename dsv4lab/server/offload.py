"""Removes the KV offload files that killed servers leave in /dev/shm.

A deployment's entrypoint runs this file as a script, so it uses the standard library alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
from pathlib import Path

SHM = Path("/dev/shm")


def _unheld(path: Path) -> bool:
    """Whether no process has the file open or mapped. Any doubt counts as held.

    It asks the kernel for a write lease. Unlike /proc, that sees processes in other containers.
    """
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the default would kill us
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return True
        finally:
            os.close(descriptor)
    return False


def stale(folder: Path = SHM) -> list[Path]:
    return sorted(filter(_unheld, folder.glob("vllm_offload_*.mmap")))


def clear(folder: Path = SHM) -> None:
    for path in stale(folder):
        path.unlink(missing_ok=True)
        print(f"Removed {path}, which no process held.")


if __name__ == "__main__":
    clear(*map(Path, sys.argv[1:]))
