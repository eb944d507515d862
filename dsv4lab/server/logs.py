"""Reads an engine's log: while it is written, or afterwards in any size and encoding."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from dsv4lab import files, privacy
from dsv4lab.errors import BadInput

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
PROGRESS = re.compile("|".join(files.data_beside(__file__, "startup_steps.yaml")))
TAIL_BYTES = 256 << 10
BLOCK_BYTES = 32 << 10
MAX_LOG_BYTES = 4 << 30
QUIET_LEVELS = ("DEBUG", "INFO", "WARNING")
PREFIX = re.compile(
    r"""(?:\s{0,8}(?:
        \([\w .:-]{1,60}pid=\d+[^)]{0,60}\)                          # vLLM and Ray
      | \[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}(?:Z|[+-][\d:]{4,5})?\]?  # a time stamp
      | (?:[\w.-]{1,60}\s{0,20})?\|(?=\s)                            # Docker Compose
      | std(?:out|err)\ [FP](?=\s)                                   # Kubernetes
      | \[(?:rank\d+|pod/[^\]]{1,100}|Error|Info|\w+\.py:\d+)\]:?
      | \(Process\)
      | (?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL)
        (?::|\ \d\d-\d\d\ [\d:.]{8,16}(?:\ [\w./]{1,80}:\d+\]|\ \[[^\]]{1,120}\])?)
    )){0,8}\ ?""",
    re.VERBOSE,
)
NEW_MESSAGE = re.compile(r"Traceback|[\w.]*(Error|Exception): |:\d:|Memory access|\S+: error: ")
PYTHON_WARNING = re.compile(r"\S*:\d+: \w*Warning: ")


def uncoloured(text: str) -> str:
    return COLOUR.sub("", text) if "\x1b" in text else text


def plain(line: str) -> str:
    """A line without colours, prefixes or secrets."""
    line = uncoloured(line)
    prefix = PREFIX.match(line)
    if prefix and prefix[0].strip():
        line = line[prefix.end() :].lstrip()
    return str(privacy.mask(line.rstrip()))


def tail(path: Path, lines: int = 30) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - max(TAIL_BYTES, 500 * lines), 0))
        text = file.read().decode(errors="replace")
    return str(privacy.mask(uncoloured("\n".join(text.splitlines()[-lines:]))))


def follow(path: Path) -> Iterator[tuple[list[str], str]]:
    """Follow a log. Each turn gives the new steps of start-up, and the latest line."""
    offset, last_line, last_bar = 0, "no output yet", ""
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read()
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        offset, steps = offset + whole, []
        for line in filter(None, map(plain, data[:whole].decode(errors="replace").splitlines())):
            last_line = line
            bar = re.sub(r"\d%.*", "", line)  # a progress bar is shown once every ten percent
            if PROGRESS.search(line) and bar != last_bar:
                steps.append(line)
                last_bar = bar
        yield steps, last_line


def first_missing(path: Path, texts: list[str]) -> str | None:
    """The first of `texts` that the log does not hold after the one before it."""
    waiting = list(texts)
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            rest = uncoloured(line)
            while waiting and waiting[0] in rest:
                rest = rest.partition(waiting.pop(0))[2]
    return waiting[0] if waiting else None


def excerpt(path: Path, lines: int) -> list[str]:
    """The last lines, short and plain enough to keep with a failure."""
    return [plain(line)[:400] for line in tail(path, lines).splitlines()]


@dataclass(frozen=True)
class Line:
    text: str
    quiet: bool  # logged below the level of an error


def blocks(stream: IO[bytes]) -> Iterator[str]:
    """The log as blocks of whole lines. A gzip file that is cut short gives what it has."""
    source: io.BufferedIOBase = io.BufferedReader(stream)  # type: ignore[type-var]
    if source.peek(2)[:2] == b"\x1f\x8b":  # type: ignore[attr-defined]
        source = gzip.GzipFile(fileobj=source)
    decoder, rest, total = None, "", 0
    while data := _read_block(source):
        total += len(data)
        if total > MAX_LOG_BYTES:
            raise BadInput("The log is over the limit of 4 GiB. Pass its end, with tail -c.")
        decoder = decoder or codecs.getincrementaldecoder(files.encoding_of(data))("replace")
        text = rest + decoder.decode(data)
        cut = text.rfind("\n") + 1 or len(text)
        rest = text[cut:]
        yield text[:cut]
    yield rest


def _read_block(source: io.BufferedIOBase) -> bytes:
    data = b""
    with contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile):
        while len(data) < BLOCK_BYTES and (more := source.read1(BLOCK_BYTES)):
            data += more
    return data


def lines(text: str, width: int) -> list[Line]:
    """Lines without their prefixes. The rest of one that was wrapped at `width` keeps its level."""
    found: list[Line] = []
    before = ""
    for raw in uncoloured(text).replace("\0", "").splitlines():
        prefix = PREFIX.match(raw)
        level, body = (prefix["level"], raw[prefix.end() :]) if prefix else (None, raw)
        wrapped = 0 < width <= len(before) + len(raw.partition(" ")[0])
        continued = wrapped and body.strip() == raw.strip() and not NEW_MESSAGE.match(body)
        quiet = level in QUIET_LEVELS or bool(PYTHON_WARNING.match(body))
        found.append(Line(body, found[-1].quiet if continued and found else quiet))
        before = raw
    return found


def wrap_width(text: str) -> int:
    """The width that a terminal or a mail program wrapped this at, or 0."""
    widths = sorted(map(len, uncoloured(text).splitlines()), reverse=True)
    return widths[0] if len(widths) > 2 and widths[0] <= 260 and widths[0] - widths[1] <= 3 else 0
