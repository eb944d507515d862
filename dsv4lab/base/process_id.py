"""A name for a process that no later process can take over, as one can a pid."""

import contextlib
import os
from dataclasses import dataclass
from typing import Self

import psutil

CLOCK_DRIFT_S = 1.5  # a start time is derived from the boot time, which moves with the clock


@dataclass(frozen=True)
class ProcessId:
    """Names one process. The start time tells it from a later one with the same pid."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int | None = None) -> Self:
        pid = pid or os.getpid()
        return cls(pid, psutil.Process(pid).create_time())

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(process.create_time() - self.started) < CLOCK_DRIFT_S and is_running(process):
                return process
        return None

    @property
    def alive(self) -> bool:
        return self.process() is not None


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
