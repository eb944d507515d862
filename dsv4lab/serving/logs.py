"""Reading an engine's log while it is written."""

from __future__ import annotations

import os
import re
from pathlib import Path

from dsv4lab import privacy

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
PREFIX = re.compile(
    r"^(\(\w[^)]{0,40}pid=\d+[^)]{0,40}\) *)*"
    r"((DEBUG|INFO|WARNING|ERROR|CRITICAL)( [\d-]+ [\d:.]+ \[[^\]]+\]|:) *)?"
)
PROGRESS = re.compile(
    r"overlay loaded|Resolved architecture|Initializing a V\d|Starting to load"
    r"|Loading safetensors.*[1-9]\d*%"
    r"|Loading weights took|Model loading took|KV cache size|Available KV|Capturing CUDA graphs"
    r"|init engine|start build|Application startup complete"
)
TAIL_BYTES = 256 << 10


def plain(line: str) -> str:
    """A line without colours, vLLM's own prefixes or secrets."""
    text: str = privacy.mask(PREFIX.sub("", COLOUR.sub("", line)).rstrip())
    return text


def tail(path: Path, lines: int = 30) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - max(TAIL_BYTES, 500 * lines), 0))
        text = file.read().decode(errors="replace")
    last: str = privacy.mask(COLOUR.sub("", "\n".join(text.splitlines()[-lines:])))
    return last


class Follower:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.last_line = "no output yet"
        self.last_bar = ""

    def progress(self) -> list[str]:
        """The steps of start-up that were logged since the last call."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read()
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self.offset += whole
        lines = [plain(line) for line in data[:whole].decode(errors="replace").splitlines()]
        steps = []
        for line in filter(str.strip, lines):
            self.last_line = line
            bar = re.sub(r"\d%.*", "", line)  # a progress bar is shown once every ten percent
            if PROGRESS.search(line) and bar != self.last_bar:
                steps.append(line)
                self.last_bar = bar
        return steps


def first_missing(path: Path, texts: list[str]) -> str | None:
    """The first of `texts` that the log does not hold after the one before it."""
    waiting = list(texts)
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            rest = COLOUR.sub("", line)
            while waiting and waiting[0] in rest:
                rest = rest.partition(waiting.pop(0))[2]
    return waiting[0] if waiting else None


def excerpt(path: Path, lines: int) -> list[str]:
    """The last lines, short and plain enough to keep with a failure."""
    return [plain(line)[:400] for line in tail(path, lines).splitlines()]
