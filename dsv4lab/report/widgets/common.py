"""What the widgets share: plain text, refreshing, and running a command."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from subprocess import PIPE, STDOUT, Popen

import ipywidgets as w

from dsv4lab import display
from dsv4lab.base import files, privacy, processes

WRAPPING = {"flex_flow": "row wrap"}
REFRESH_S = 0.5


def pre(text: str) -> str:
    """Plain text as HTML, with its secrets masked."""
    style = "white-space: pre-wrap; line-height: 1.3; max-height: 20em; overflow: auto; margin: 0"
    return display.WRAPPER.format(f'<pre style="{style}">{escape(privacy.mask(text))}</pre>')


def show_refreshing(box: w.VBox, refresh: Callable[[], None]) -> None:
    """Show a widget, and refresh it from one thread alone, so that no stale state can win."""

    def follow() -> None:
        while box.comm:
            refresh()
            time.sleep(REFRESH_S)

    threading.Thread(target=follow, daemon=True).start()
    display.show(box)


@dataclass
class Job:
    """One dsv4lab command at a time, which runs while the notebook goes on.

    `children.run_logged` would kill the command. Here it gets SIGTERM, so that it can stop a server
    that it has half started. It has a session of its own, so an interrupted cell does not end it.
    """

    lines: list[str] = field(default_factory=list)
    process: Popen[bytes] | None = None
    cancelled: bool = False

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, *arguments: object) -> None:
        if self.running:
            return
        self.lines = []
        self.cancelled = False
        argv = [sys.executable, "-m", "dsv4lab", *map(str, arguments)]
        self.process = processes.start(argv, stdout=PIPE, stderr=STDOUT)
        threading.Thread(target=self._follow, args=(self.process,), daemon=True).start()

    def cancel(self) -> None:
        if self.process and self.running:
            self.cancelled = True
            self.process.send_signal(signal.SIGTERM)

    def last_lines(self, count: int) -> str:
        return "\n".join(self.lines[-count:])

    def _follow(self, process: Popen[bytes]) -> None:
        assert process.stdout
        with process:
            for line in process.stdout:
                self.lines += files.as_text(line).splitlines()
        if self.cancelled:
            self.lines.append("Cancelled.")
