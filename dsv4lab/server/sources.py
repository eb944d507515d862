"""Reads an installed package, to tell whether its source has been edited.

vLLM has thousands of files. So their content is read only when a size or a time has changed, and
the result is kept in the cache.
"""

import contextlib
import hashlib
import os
import re
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.errors import BadInput
from dsv4lab.server import patching

# A run is tied to the digests that these give. A change here makes every stored run ask again.
SUFFIXES = (".py", ".json", ".csv", ".jinja", ".cu", ".cuh", ".cpp", ".h", ".hpp", ".co", ".so")
BUILT_WHILE_SERVING = ("__pycache__", "build")
WHOLE_BYTES = 16 << 20  # of a larger file, only the size and this much of the end count

READS_A_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?[(\[]|getenv\()\s*["'](\w+)""")
ONE_INSTALL_S = 600  # the files of one installation are written within this time


@dataclass(frozen=True)
class Source:
    """A package's folder, as it was when it was read."""

    listing: str  # a digest of its files' names, sizes and times
    digest: str  # of their content, which a new installation of the same release keeps
    variables: list[str]  # that its Python reads
    edited_at: float  # when a file was last changed after the installation, or 0


class _File(NamedTuple):
    path: str  # within the package's folder, with a leading slash
    size: int
    modified_ns: int


_last_seen: dict[str, Source] = {}  # by folder, in this process


def read(folder: str) -> Source:
    """A package as it is now."""
    listed = sorted(_files(folder))
    listing = files.digest(listed)
    cached = workspace.cache() / "sources" / f"{files.digest(folder)}.json"
    source = None
    with contextlib.suppress(BadInput, TypeError):
        source = Source(**files.read_json(cached))
    if source is None or source.listing != listing:
        source = _read_content(folder, listed, listing)
        files.write_json(cached, asdict(source))
    if _last_seen.get(folder, source).digest != source.digest:
        patching.forget()
    _last_seen[folder] = source
    return source


def last_seen(folder: str) -> Source:
    """A package as this process last read it."""
    return _last_seen.get(folder) or read(folder)


def file_digest(path: Path) -> str:
    return _digest(_content(path))


def variables_in(code: str | bytes) -> list[str]:
    """The environment variables that some Python code reads by name."""
    content = code.encode() if isinstance(code, str) else code
    return [name.decode() for name in READS_A_VARIABLE.findall(content)]


def _files(folder: str, inner: str = "") -> Iterator[_File]:
    is_jit = inner.endswith("/jit")  # where AITER keeps the modules that it builds
    for entry in list(os.scandir(folder + inner)):
        path = f"{inner}/{entry.name}"
        if entry.is_dir(follow_symlinks=False):
            if entry.name not in BUILT_WHILE_SERVING:
                yield from _files(folder, path)
        elif path.endswith(SUFFIXES) and entry.is_file() and not (is_jit and path.endswith(".so")):
            stat = entry.stat()
            yield _File(path, stat.st_size, stat.st_mtime_ns)


def _read_content(folder: str, listed: list[_File], listing: str) -> Source:
    digests = []
    variables = set()
    for file in listed:
        content = _content(Path(folder + file.path))
        digests.append((file.path, file.size, _digest(content)))
        if file.path.endswith(".py") and (b"environ" in content or b"getenv" in content):
            variables.update(variables_in(content))
    times = [file.modified_ns / 1e9 for file in listed] or [0.0]
    is_edited = max(times) > statistics.median(times) + ONE_INSTALL_S
    edited_at = max(times) if is_edited else 0.0
    return Source(listing, files.digest(digests), sorted(variables), edited_at)


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - WHOLE_BYTES, 0))
        return file.read()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
