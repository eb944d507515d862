"""A process named so that a reused pid, or the same pid after a reboot, is not taken for it."""

from __future__ import annotations

import os
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Holder:
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int | None = None) -> Holder:
        pid = pid or os.getpid()
        return cls(pid, psutil.Process(pid).create_time())

    def process(self) -> psutil.Process | None:
        try:
            process = psutil.Process(self.pid)
            # The start time is derived from the boot time, which moves a little with the clock.
            same = abs(process.create_time() - self.started) < 1.5
            return process if same and process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None

    @property
    def alive(self) -> bool:
        return self.process() is not None
