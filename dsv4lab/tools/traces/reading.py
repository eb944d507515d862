"""The events of a torch profiler's trace, one at a time, so that its size costs no memory."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from dsv4lab.base.encodings import UTF_8, encoding_of
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput

HEAD_BYTES = 4096  # these tell the encoding
BLOCK_CHARS = 1 << 20
MAX_VALUE_CHARS = 16 << 20
MAX_TRACE_BYTES = 16 << 30
MAX_RATIO = 200  # real traces unpack to 10 to 20 times their size
RATIO_FROM_BYTES = 4 << 20
HEADER_KEYS = ("deviceProperties", "distributedInfo")
SEPARATORS = re.compile(r"[\s,:]*")
DECODE = json.JSONDecoder(strict=False).raw_decode  # the profiler leaves control characters in
NOT_A_TRACE = "is not a trace of torch's profiler. That is JSON with traceEvents, plain or gzip"
CUT_SHORT = (
    "is cut short or damaged, and its kernels come last. A profiler writes for a while after "
    "/stop_profile, so copy the file when it has stopped growing"
)


class _Text:
    """A window on a file's text, from which JSON values are taken in turn."""

    def __init__(self, path: Path, packed: BinaryIO) -> None:
        self.path = path
        self.packed = packed
        self.text = ""  # the window
        self.at = 0  # how far the window has been read
        self.chars = 0  # how many have come from the file
        is_gzip = packed.read(2) == b"\x1f\x8b"
        packed.seek(0)
        data: Any = gzip.open(packed) if is_gzip else packed  # noqa: SIM115
        encoding = encoding_of(data.read(HEAD_BYTES)) or UTF_8
        data.seek(0)
        self.source = io.TextIOWrapper(data, encoding, errors="replace", newline="")

    def refused(self, why: str) -> BadInput:
        return BadInput(f"{self.path} {why}.")

    def _more(self) -> None:
        if len(self.text) - self.at > MAX_VALUE_CHARS:
            raise self.refused(f"is damaged, or has an event of over {MAX_VALUE_CHARS >> 20} MiB")
        block = self.source.read(BLOCK_CHARS)
        if not block:
            raise self.refused(CUT_SHORT if self.chars else "is empty")
        self.text = self.text[self.at :] + block
        self.at = 0
        self.chars += len(block)
        if self.chars > max(RATIO_FROM_BYTES, MAX_RATIO * self.packed.tell()):
            raise self.refused(f"unpacks to over {MAX_RATIO} times its size, which no trace does")
        if self.chars > MAX_TRACE_BYTES:
            raise self.refused(f"is over the limit of {MAX_TRACE_BYTES >> 30} GiB")

    def peek(self) -> str:
        """The next character that is not a separator."""
        while True:
            self.at = SEPARATORS.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text):
                return self.text[self.at]
            self._more()

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODE(self.text, self.at)
                if end < len(self.text):  # or a number might go on in the next block
                    self.at = end
                    return value
            except ValueError:
                pass
            self._more()

    def items(self) -> Iterator[Any]:
        """The values of the list that starts here, which are objects."""
        self.at += 1
        if self.peek() not in "{]":
            raise self.refused(NOT_A_TRACE)
        tried_at = 0  # `_many` is tried once for each block
        while self.peek() != "]":
            many = self._many() if tried_at != self.chars else []
            tried_at = self.chars
            yield from many or [self.value()]
        self.at += 1

    def _many(self) -> list[Any]:
        """Most of the window's events at once, which is faster. Empty if its end is misjudged."""
        end = self.text.rfind("{", self.at, self.text.rfind('"ph"'))
        with contextlib.suppress(ValueError):
            listed = self.text[self.at : max(end, 0)].rstrip().removesuffix(",")
            if events := from_json(f"[{listed}]"):
                self.at = end
                return list(events)
        return []


def events(path: Path, header: Json) -> Iterator[Any]:
    """Give each event, and put what the file says of its GPU and rank into `header`."""
    try:
        with path.open("rb") as packed:
            yield from _events(_Text(path, packed), header)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise BadInput(f"{path} {CUT_SHORT}.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror or error}.") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a trace.") from None


def _events(text: _Text, header: Json) -> Iterator[Any]:
    if text.peek() == "[":  # Chrome's other form: the list alone
        yield from text.items()
        return
    if text.peek() != "{":
        raise text.refused(NOT_A_TRACE)
    text.at += 1
    has_events = False
    while text.peek() != "}":
        key = text.value()
        if text.peek() == "[" and key == "traceEvents":
            has_events = True
            yield from text.items()
        else:
            value = text.value()
            if value and key in HEADER_KEYS:
                header[key] = value
    if not has_events:
        raise text.refused(NOT_A_TRACE)
