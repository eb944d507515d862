"""A run's records: their keys, and the append-only file that has a line for each.

docs/runs.md says what the keys mean. A record leaves out those that do not apply to it.
"""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from typing_extensions import TypedDict

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.errors import Failed

# "done" is an answer that nobody judged. A tool call can be wrong in several ways.
Outcome = (
    Literal["pass", "wrong", "cut_off", "error", "timeout", "truncated", "done"]
    | Literal["no_call", "wrong_tool", "near_miss_name", "invalid_arguments", "wrong_arguments"]
    | Literal["leaked_markup", "tools_dropped", "result_ignored", "garbled"]
)
UNANSWERED = ("error", "timeout")
UNJUDGED = ("cut_off", "truncated", *UNANSWERED)


class Record(TypedDict, total=False):
    kind: str
    time: float
    id: str
    stage: str
    hardware: str
    start: str  # which start of the server
    process: str  # when someone else's server says that it started
    served_model: str  # where it is not the run's own
    settings: Json  # where they differ from the run's profile


class Request(Record, total=False):
    attempt: int
    outcome: Outcome
    answer: str
    reasoning: str
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    http_status: int | None
    error: str | None
    seconds: float
    flaw: str
    load_held: bool  # whether the other streams were served meanwhile


class Ask(Request, total=False):
    """From `lab.ask`. Its sampling settings and the user's columns are further keys."""

    prompt: str
    request: str  # a hash of all that was sent
    max_tokens: int
    tool_calls: list[Json]
    logprobs: Json | None
    may_fail: bool


class SizedRequest(Request, total=False):
    """A request whose prompt was made to a length. In a sweep it has an arm and a value."""

    target_tokens: int
    repeat: int
    arm: str
    value: str


class Timing(SizedRequest, total=False):
    ttft_s: float | None
    prefill_tok_s: float | None
    phase: str
    warms: str
    again: "Timing | None"
    alone_ttft_s: float | None
    long_ttft_s: float | None


class Failure(Record, total=False):
    """A failure that was met, or the negative case that provoked one."""

    what: str
    diagnosis: Json
    excerpt: list[str]
    log: str | None
    planned: bool
    of_request: str  # the id of the request that got no answer
    name: str
    result: str
    times: int


class Records:
    """The records of one run. `listener` is told of each that this process adds."""

    def __init__(self, path: Path, listener: Callable[[list[Json]], None] | None = None) -> None:
        self.path = path
        self.listener = listener
        self._all: list[Json] = []
        self._by_id: dict[str, list[Json]] = defaultdict(list)
        self._by_kind: dict[str, list[Json]] = defaultdict(list)
        self._read_to = 0
        self._lock = threading.Lock()

    def add(self, *records: Mapping[str, Any]) -> Any:
        """Store the records, on disk before this returns, and give back the last as stored."""
        timed = [{"time": round(time.time(), 3), **record} for record in records]
        stored = privacy.mask(timed)
        _store(self.path, "".join(json.dumps(record) + "\n" for record in stored).encode())
        if self.listener:
            self.listener(stored)
        return stored[-1]

    def of(self, kind: str | None = None) -> list[Any]:
        """Every record of a kind, failed attempts included."""
        self._catch_up()
        return list(self._all if kind is None else self._by_kind.get(kind, ()))

    def last_attempts(self, kind: str | None = None, stage: str | None = None) -> list[Any]:
        """The last attempt at each question."""
        found = {r.get("id", index): r for index, r in enumerate(self.of(kind))}
        return [record for record in found.values() if stage in (None, record.get("stage"))]

    def with_id(self, id: str) -> list[Any]:
        self._catch_up()
        return list(self._by_id.get(id, ()))

    @contextlib.contextmanager
    def asking(self, id: str) -> Iterator[None]:
        """Hold a question while it is asked. Another notebook that wants it waits for it."""
        path = self.path.with_name(f".asking-{id}")
        with _locked(path):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()

    def recover_spilled(self) -> None:
        """Take back what was put aside when the disk was full."""
        for spill in _spills(self.path):
            if spill.is_file() and spill.lstat().st_uid == os.getuid():
                with files.writing(self.path):
                    _append(self.path, spill.read_bytes())
                spill.unlink()

    def _catch_up(self) -> None:
        """Read what any process has appended since the last look."""
        if not self.path.exists():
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
                    self._keep(record)

    def _keep(self, parsed: Json) -> None:
        # Each line brings its own copies of the same keys, which would be half of the memory.
        record = dict(zip(map(sys.intern, parsed), parsed.values(), strict=True))
        self._all.append(record)
        self._by_kind[record["kind"]].append(record)
        if "id" in record:
            self._by_id[record["id"]].append(record)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock a file that its holder deletes. A lock on a deleted file keeps nobody out."""
    while True:
        with files.writing(path):
            lock = path.open("w")
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if _is_still_there(lock.fileno(), path):
                yield
                return


def _is_still_there(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _append(path: Path, lines: bytes) -> None:
    """Append all of the lines or none, whoever else is appending."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        size = os.fstat(descriptor).st_size
        torn = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
        rest = b"\n" + lines if torn else lines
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
