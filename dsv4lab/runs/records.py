"""An append-only file with a line for every finished request."""

from __future__ import annotations

import fcntl
import json
import os
import threading
import time
from collections import defaultdict
from pathlib import Path

from dsv4lab import privacy
from dsv4lab.errors import Failed
from dsv4lab.files import Json


class Records:
    """With no path, the records are kept in memory only."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._all: list[Json] = []
        self._by_id: dict[str, list[Json]] = defaultdict(list)
        self._read_to = 0
        self._lock = threading.RLock()
        self._secrets = privacy.secrets()

    def add(self, *records: Json) -> Json:
        """Store the records, on disk before this returns, and give back the last as stored."""
        now = round(time.time(), 3)
        stored: list[Json] = [privacy.mask({"time": now, **r}, self._secrets) for r in records]
        with self._lock:
            if self.path is None:
                for record in stored:
                    self._index(record)
            else:
                self._append(self.path, "".join(json.dumps(r) + "\n" for r in stored).encode())
        return stored[-1]

    def with_id(self, id: str) -> list[Json]:
        self._catch_up()
        return list(self._by_id.get(id, ()))

    def of(self, kind: str | None = None) -> list[Json]:
        self._catch_up()
        return [record for record in self._all if kind in (None, record["kind"])]

    @staticmethod
    def _append(path: Path, lines: bytes) -> None:
        try:
            with path.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                size = file.seek(0, os.SEEK_END)
                torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" * torn + lines)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise Failed(
                f"Cannot write to {path}: {error.strerror}. Earlier records are safe. "
                f"This one was not stored: {lines[:2000].decode()}"
            ) from None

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
        if "id" in record:
            self._by_id[record["id"]].append(record)
