"""An append-only file with a line for every finished request."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from dsv4lab import files, privacy
from dsv4lab.errors import Failed
from dsv4lab.files import Json


class Records:
    """With no path, the records are kept in memory only."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._all: list[Json] = []
        self._by_id: dict[str, list[Json]] = defaultdict(list)
        self._by_kind: dict[str, list[Json]] = defaultdict(list)
        self._read_to = 0
        self.stamp: Json = {}  # added to every new record
        self.listener: Callable[[list[Json]], None] = lambda records: None
        self._lock = threading.RLock()
        self._secrets = privacy.secrets()

    def add(self, *records: Json) -> Json:
        """Store the records, on disk before this returns, and give back the last as stored."""
        now = round(time.time(), 3)
        stored: list[Json] = [
            privacy.mask({"time": now, **self.stamp, **r}, self._secrets) for r in records
        ]
        with self._lock:
            if self.path is None:
                for record in stored:
                    self._index(record)
            else:
                _store(self.path, "".join(json.dumps(r) + "\n" for r in stored).encode())
        self.listener(stored)
        return stored[-1]

    def with_id(self, id: str) -> list[Json]:
        self._catch_up()
        return list(self._by_id.get(id, ()))

    def of(self, kind: str | None = None) -> list[Json]:
        self._catch_up()
        return list(self._all if kind is None else self._by_kind.get(kind, ()))

    def recover_spilled(self) -> None:
        """Take back what was put aside when the disk was full."""
        for spill in _spills(self.path) if self.path else ():
            if self.path and spill.is_file() and spill.lstat().st_uid == os.getuid():
                _append(self.path, spill.read_bytes())
                spill.unlink()

    def _catch_up(self) -> None:
        """Read what any process has appended since the last look."""
        if self.path is None or not self.path.exists():
            return
        with self._lock, self.path.open("rb") as file:
            file.seek(self._read_to)
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    if not line.endswith(b"\n"):
                        return  # still being written, or torn by a crash
                    record = None
                self._read_to += len(line)
                if isinstance(record, dict) and "kind" in record:
                    self._index(record)

    def _index(self, record: Json) -> None:
        self._all.append(record)
        self._by_kind[record["kind"]].append(record)
        if "id" in record:
            self._by_id[record["id"]].append(record)


def _append(path: Path, lines: bytes) -> None:
    """All of the lines or none, whoever else is appending."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        size = os.fstat(descriptor).st_size
        torn = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
        rest = b"\n" * torn + lines
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            os.fsync(descriptor)
        except OSError:
            os.ftruncate(descriptor, size)
            raise
    finally:
        os.close(descriptor)


def _spills(path: Path) -> list[Path]:
    name = f"dsv4lab-{files.digest(path.resolve())}.jsonl"
    return [Path(folder, name) for folder in (tempfile.gettempdir(), "/dev/shm")]


def _store(path: Path, lines: bytes) -> None:
    try:
        _append(path, lines)
    except OSError as error:
        kept = f"This one could not be kept: {lines[:2000].decode()}"
        for spill in _spills(path):
            with contextlib.suppress(OSError):
                _append(spill, lines)
                kept = f"This one waits in {spill}."
                break
        raise Failed(
            f"Cannot write to {path}: {error.strerror}. Earlier records are safe. {kept} "
            "Free some space, and go on with `dsv4lab run --resume`."
        ) from None
