"""How long work shows that it goes on: a bar in a terminal, and plain lines in a notebook or log.

    with Progress("asking", total=40) as progress:
        for question in questions:
            ask(question)
            progress.advance()

In a log, that prints `asking: 12 of 40, 00:31 so far, about 01:12 left` every half minute.
"""

import contextlib
import contextvars
import io
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

from dsv4lab.base import privacy

QUIET_S = 30  # the longest that long work goes without a line
BAR_AFTER_S = 2  # shorter work gets no bar
REDRAW_S = 0.5
LONGEST_LINE = 200
COUNTED = "{desc}: {n_fmt} of {total_fmt}, {elapsed} so far, about {remaining} left{postfix}"
UNCOUNTED = "still {desc}: {elapsed} so far{postfix}"


class Progress:
    """One piece of work. `note` is asked now and then for a few words on how far it is.

    `total` may be in any unit that grows with time, such as requests or tokens.
    """

    def __init__(self, what: str, total: int | None = None, note: Callable[[], str] = str) -> None:
        from tqdm import tqdm

        self._note = note
        self._has_a_terminal = sys.stdout.isatty()
        self._ended = threading.Event()
        self._bar = tqdm(
            desc=what,
            total=total,
            file=sys.stdout if self._has_a_terminal else io.StringIO(),  # then it only counts
            disable=False,  # whatever TQDM_DISABLE says, since a disabled bar does not count
            leave=False,
            smoothing=0,
            miniters=0,
            delay=BAR_AFTER_S if self._has_a_terminal else float("inf"),
            bar_format=None if total else UNCOUNTED,
        )

    def __enter__(self) -> Self:
        # The context tells a notebook's kernel which cell a line belongs to.
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._tick], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self._bar.clear()  # `write` may have drawn it early, and then `close` would leave it
        self._bar.close()

    def advance(self, done: int = 1) -> None:
        self._bar.update(done)

    def plan(self, left: int) -> None:
        """Correct the total, given how much is now known to be left."""
        self._bar.total = self._bar.n + left
        self._bar.bar_format = None

    def write(self, line: str) -> None:
        """Print a line of results, above the bar if there is one."""
        line = privacy.mask(line)
        if self._has_a_terminal:
            self._bar.write(line, file=sys.stdout)
        else:
            print(line, flush=True)

    def __str__(self) -> str:
        layout = COUNTED if self._bar.total and self._bar.n else UNCOUNTED
        state: dict[str, Any] = {**self._bar.format_dict, "bar_format": layout, "ncols": None}
        return self._bar.format_meter(**state)

    def _tick(self) -> None:
        while not self._ended.wait(REDRAW_S if self._has_a_terminal else QUIET_S):
            with contextlib.suppress(OSError):  # a note may look at a file that has just gone
                self._bar.set_postfix_str(privacy.redact(self._note()), refresh=False)
            if self._has_a_terminal:
                self._bar.update(0)
            else:
                print(f"  {self}"[:LONGEST_LINE], flush=True)
