"""Opens a log however it was packed and encoded, and gives its text in blocks."""

import bz2
import codecs
import gzip
import io
import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from dsv4lab.base import files
from dsv4lab.base.encodings import encoding_of
from dsv4lab.errors import BadInput

BLOCK_BYTES = 32 << 10
MAX_LOG_BYTES = 4 << 30
MAX_MEMBERS = 200
MAX_LAYERS = 3
MOST_EXTRA_JUNK_BLOCKS = 32  # with more of them than of text, the rest is not read
HEAD_BYTES = 4096  # these tell the encoding
WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be")
ZIP = b"PK\x03\x04"
UNREADABLE = (b"PK\x05\x06", b"%PDF", b"\x28\xb5\x2f\xfd")  # an empty zip, a PDF, and zstd
Opener = Callable[[IO[bytes]], Any]
OPENERS: dict[bytes, Opener] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
CONTROL = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])  # a tenth of a binary's bytes
TOO_LARGE = "The log is over the limit of 4 GiB. Pass its end, with tail -c."
NOT_TEXT = "This is not a log. Pass text: plain, or as gzip, xz, bz2 or zip."


class _Source(io.RawIOBase):
    """A stream that ends where it is damaged, and whose first bytes are known."""

    def __init__(self, stream: IO[bytes], problems: list[str]) -> None:
        self._read = getattr(stream, "read1", stream.read)  # read() drops what precedes the damage
        self._problems = problems
        self._ended = False
        self.head = self._unread = self._block()

    def _block(self) -> bytes:
        data = b""
        try:
            while len(data) < BLOCK_BYTES and not self._ended:
                more = self._read(BLOCK_BYTES)
                data += more
                self._ended = not more
        except DAMAGE:
            self._problems.append("The file is damaged or cut short.")
            self._ended = True
        return data

    def read(self, size: int = -1) -> bytes:
        data = self._unread or self._block()
        size = len(data) if size < 0 else size
        self._unread = data[size:]
        return data[:size]


class Unpacked:
    """The logs in a stream: one, or each member of a zip. A log is an iterator of blocks of text.

    What can be read is given. Afterwards `problems` says what could not.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.problems: list[str] = []
        self._bytes = self._members = 0

    def __iter__(self) -> Iterator[Iterator[str]]:
        return self._logs(self.stream, MAX_LAYERS)

    def _logs(self, stream: IO[bytes], layers: int) -> Iterator[Iterator[str]]:
        source: Any = _Source(stream, self.problems)
        opener = _opener_for(source.head)
        if layers and opener:
            yield from self._logs(opener(source), layers - 1)
        elif layers and source.head.startswith(ZIP):
            with tempfile.TemporaryFile() as copy:  # a zip is read from its end, and a pipe is not
                copy.writelines(self._counted(source))
                for member in self._zipped(copy):
                    yield from self._logs(member, layers - 1)
        elif source.head[257:262] == b"ustar":
            self.problems.append("This is a tar archive. Unpack it, or pipe it in with tar -xOf.")
        elif opener or source.head.startswith(UNREADABLE):
            self.problems.append(NOT_TEXT)
        else:
            yield self._blocks(source)

    def _zipped(self, file: IO[bytes]) -> Iterator[IO[bytes]]:
        try:
            archive = zipfile.ZipFile(file)
            members = [
                member
                for member in archive.infolist()
                if member.file_size and "__MACOSX" not in member.filename
            ]
            self._members += len(members)
            if self._members > MAX_MEMBERS:
                raise BadInput(f"The zip holds over {MAX_MEMBERS} files. Pass the log alone.")
            if sum(member.file_size for member in members) > MAX_LOG_BYTES:
                raise BadInput(TOO_LARGE)
            if not members or "[Content_Types].xml" in archive.namelist():  # Word or Excel
                raise BadInput(NOT_TEXT)
            for member in members:
                has_a_password = member.flag_bits & 1
                # Python unpacks the other methods with no bound on memory.
                if has_a_password or member.compress_type > zipfile.ZIP_DEFLATED:
                    self.problems.append("The zip has a password or a rare method. Unpack it.")
                else:
                    yield archive.open(member)
        except (*DAMAGE, ValueError, NotImplementedError):
            self.problems.append("The zip is damaged or cut short.")

    def _counted(self, source: _Source) -> Iterator[bytes]:
        while data := source.read():
            self._bytes += len(data)
            if self._bytes > MAX_LOG_BYTES:
                raise BadInput(TOO_LARGE)
            yield data

    def _blocks(self, source: _Source) -> Iterator[str]:
        """Blocks of whole lines. A crash can leave zeros or some junk in a log, but not mostly."""
        pieces = self._counted(source)
        encoding = encoding_of(source.head[:HEAD_BYTES])
        if encoding in WIDE_ENCODINGS:  # in these, the byte of a line's end is in other letters too
            pieces = (text.encode() for text in codecs.iterdecode(pieces, encoding, "replace"))
        rest = b""
        text_blocks = junk_blocks = 0
        for piece in pieces:
            data = piece.replace(b"\0", b"")
            if _is_junk(data):
                junk_blocks += 1
            elif data:
                text_blocks += 1
            if junk_blocks > text_blocks + MOST_EXTRA_JUNK_BLOCKS:
                break
            data = rest + data
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1 or len(data)
            rest = data[end:]
            yield files.as_text(data[:end])
        yield files.as_text(rest)
        if source.head and junk_blocks >= text_blocks:
            self.problems.append(NOT_TEXT)


def _is_junk(data: bytes) -> bool:
    """Whether the bytes have as many control characters as a binary file has."""
    sample = data[:2000]
    return len(sample.translate(None, CONTROL)) < 0.95 * len(sample)


def _opener_for(head: bytes) -> Opener | None:
    return next((opener for magic, opener in OPENERS.items() if head.startswith(magic)), None)
