"""Finds the locks that AITER's builds leave behind when they are cut off.

While AITER builds a module, it keeps a file such as `jit/build/lock_module_rmsnorm` open, and other
processes wait until that file is gone. A build that is killed leaves the file. Before AITER 0.1.18,
the next start then waits for ever.
"""

import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from dsv4lab.base import files

LOCKS = ("build/lock_*", "build/*/build/lock")  # under the folder that AITER builds in
WAITING = re.compile(r"waiting for baton release at (/.*\S)")
LOOK_EVERY_S = 15.0  # from 0.1.18, AITER breaks a stale lock itself within 10 s


def is_stale(lock: Path) -> bool:
    """Whether this lock exists and no build holds it. In doubt, it is not stale."""
    try:
        before = lock.stat()
        holder = files.as_text(lock.read_bytes()).split()  # from 0.1.18, a pid and a host
        if before.st_uid != os.geteuid():  # another user's open files cannot be seen
            return False
        if holder and holder[-1] != socket.gethostname():
            return False
        if _is_open(lock):
            return False
        after = lock.stat()
    except OSError:
        return False
    # One build may have ended, and another begun, while the processes were searched.
    return (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)


def _is_open(lock: Path) -> bool:
    wanted = str(lock.resolve())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(file.path == wanted for file in process.open_files()):
                return True
    return False


def clear(jit_folder: Path) -> None:
    """Remove the stale locks of a folder that is the workbench's own.

    In an overlay, a lock may be a link to one of the installed AITER. Only the link is removed.
    """
    for pattern in LOCKS:
        for lock in jit_folder.glob(pattern):
            if is_stale(lock):
                lock.unlink(missing_ok=True)


class Watch:
    """Follows an engine's log, to notice that it waits for a lock which nobody will release."""

    def __init__(self) -> None:
        self._looked_at = time.monotonic()
        self._stale: set[Path] = set()

    def stuck_on(self, read_log: Callable[[], str]) -> Path | None:
        """A lock that the engine waits for, and that was stale at two looks in a row."""
        if time.monotonic() - self._looked_at < LOOK_EVERY_S:
            return None
        self._looked_at = time.monotonic()
        awaited = set(map(Path, WAITING.findall(read_log())))
        stale_before = self._stale
        self._stale = set(filter(is_stale, awaited))
        return min(self._stale & stale_before, default=None)
