"""What the widgets share: long work that can be cancelled, and text that stays text."""

from __future__ import annotations

import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from typing import Any

from dsv4lab import privacy
from dsv4lab.views.inline import WRAPPER


def live() -> bool:
    """Whether a person is at the other end. papermill and nbconvert allow no input."""
    from IPython.core.getipython import get_ipython

    return bool(getattr(getattr(get_ipython(), "kernel", None), "_allow_stdin", False))


def show(widget: Any) -> None:
    from IPython.display import display

    display(widget)  # type: ignore[no-untyped-call]


def pre(text: str) -> str:
    style = "white-space: pre-wrap; line-height: 1.3; max-height: 20em; overflow: auto; margin: 0"
    return WRAPPER.format(f'<pre style="{style}">{escape(privacy.mask(text))}</pre>')


@dataclass
class Job:
    """One dsv4lab command at a time, in a process of its own so that cancelling is a Ctrl-C."""

    on_change: Callable[[], None]
    lines: list[str] = field(default_factory=list)
    process: subprocess.Popen[str] | None = None
    cancelled: bool = False

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, *arguments: object) -> None:
        if self.running:
            return
        self.lines, self.cancelled = [], False
        self.process = subprocess.Popen(
            [sys.executable, "-m", "dsv4lab", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # interrupting the kernel is meant for a cell, not for this
        )
        threading.Thread(target=self._follow, args=(self.process,), daemon=True).start()
        self.on_change()

    def cancel(self) -> None:
        if self.process and self.running:
            self.cancelled = True
            self.process.send_signal(signal.SIGTERM)

    def _follow(self, process: subprocess.Popen[str]) -> None:
        with process:
            for line in process.stdout or ():
                self.lines.append(line.rstrip())
                self.on_change()
        self.lines += ["Cancelled."] * self.cancelled
        self.on_change()
