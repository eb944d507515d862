"""A log of any size and encoding, as blocks of text and then as clean lines."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from dsv4lab import files
from dsv4lab.errors import BadInput
from dsv4lab.serving.logs import COLOUR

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


@dataclass(frozen=True)
class Line:
    text: str
    quiet: bool  # logged below the level of an error


def blocks(stream: IO[bytes]) -> Iterator[str]:
    """Blocks end at a line's end where there is one. A gzip file cut short gives what it has."""
    source: io.BufferedIOBase = io.BufferedReader(stream)  # type: ignore[type-var]
    if source.peek(2)[:2] == b"\x1f\x8b":  # type: ignore[attr-defined]
        source = gzip.GzipFile(fileobj=source)
    decoder, rest, total = None, "", 0
    while data := _some(source):
        total += len(data)
        if total > MAX_LOG_BYTES:
            raise BadInput("The log is over the limit of 4 GiB. Pass its end, with tail -c.")
        decoder = decoder or codecs.getincrementaldecoder(files.encoding_of(data))("replace")
        text = rest + decoder.decode(data)
        cut = text.rfind("\n") + 1 or len(text)
        rest = text[cut:]
        yield text[:cut]
    yield rest


def _some(source: io.BufferedIOBase) -> bytes:
    data = b""
    try:
        while len(data) < BLOCK_BYTES and (more := source.read1(BLOCK_BYTES)):
            data += more
    except (EOFError, zlib.error, gzip.BadGzipFile):
        pass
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


def uncoloured(text: str) -> str:
    return COLOUR.sub("", text) if "\x1b" in text else text


def wrap_width(text: str) -> int:
    """The width that a terminal or a mail program wrapped this at, or 0."""
    widths = sorted(map(len, uncoloured(text).splitlines()), reverse=True)
    return widths[0] if len(widths) > 2 and widths[0] <= 260 and widths[0] - widths[1] <= 3 else 0
