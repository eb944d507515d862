"""The servers that the workbench has started on this machine, one file each."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import psutil
from filelock import FileLock
from pydantic import TypeAdapter

from dsv4lab import workspace
from dsv4lab.base import files, privacy, processes
from dsv4lab.base.process_id import ProcessId
from dsv4lab.errors import BadInput

DIGEST_KEY = "fingerprint"  # in an entry's file, which other releases of the workbench read too


@dataclass(frozen=True)
class User:
    """A process that works with a server, on behalf of a run."""

    run: str
    holder: ProcessId
    batch: bool = False


@dataclass
class RunningServer:
    """A server's entry in the registry, which every process on the machine can read."""

    mark: str
    profile: str
    digest: str  # of all that it read at its start
    url: str
    port: int
    model: str
    log: str
    stop_timeout_s: float
    keep: bool = False  # left up on purpose when its last user ends
    users: list[User] = field(default_factory=list)
    leader: ProcessId | None = None
    ready: bool = False
    cleanup: list[str] = field(default_factory=list)
    title: str = ""  # names the weights. `model` may be a folder, or a name that two models share
    stand_in: bool = False

    def __post_init__(self) -> None:
        self.title = self.title or self.model

    @property
    def alive(self) -> bool:
        return self.leader is not None and self.leader.alive

    @property
    def folder(self) -> Path:
        """The empty folder that it runs in."""
        return _home() / self.mark

    @property
    def orphaned(self) -> bool:
        """Whether it is dead, or nobody wants it any more."""
        is_wanted = self.keep or any(user.holder.alive for user in self.users)
        return not (self.alive and is_wanted)

    @property
    def listed(self) -> bool:
        """Whether its entry is still in the registry."""
        return self._entry_file.exists()

    @property
    def was_stopped(self) -> bool:
        """Whether some process stopped it on purpose, so that its end is no failure."""
        return self._stop_marker.exists()

    @property
    def _entry_file(self) -> Path:
        return self.folder.with_suffix(".json")

    @property
    def _stop_marker(self) -> Path:
        return Path(self.log).with_name(f".{self.mark}.stopped")

    def other_runs(self, run: str | None) -> list[User]:
        """Its living users that work for another run than this one."""
        return [user for user in self.users if user.run != run and user.holder.alive]

    def save(self) -> None:
        entry = asdict(self)
        entry[DIGEST_KEY] = entry.pop("digest")
        files.write_json(self._entry_file, entry)
        with contextlib.suppress(OSError):  # the engine may print a secret before we can mask it
            Path(self.log).chmod(0o600)

    def mask_log(self) -> None:
        """Hide the secrets that the engine has printed so far."""
        privacy.mask_file(Path(self.log), self._secrets())

    def _secrets(self) -> list[str]:
        """Ours and the server's own, since it may have been started from another shell."""
        with contextlib.suppress(psutil.Error, OSError):
            leader = self.leader.process() if self.leader else None
            if leader:
                return privacy.secrets() + privacy.secrets(leader.environ())
        return privacy.secrets()

    def stop(self, on_purpose: bool = True) -> None:
        """End its processes and remove its entry. Pass False to clear one that has failed."""
        if on_purpose and self.alive:  # first, since its users see the end at once
            with contextlib.suppress(OSError):  # a full disk must not keep it running
                self._stop_marker.touch()
        secrets = self._secrets()
        processes.end(self.mark, self.leader, self.stop_timeout_s)
        privacy.mask_file(Path(self.log), secrets)
        with contextlib.suppress(OSError):  # now whoever can read its folder may read it
            Path(self.log).chmod(Path(self.log).parent.stat().st_mode & 0o666)
        if self.cleanup:  # a container outlives the client that started it
            processes.run(self.cleanup, self.stop_timeout_s + 60)
        self._entry_file.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def _home() -> Path:
    # Machines may share a home folder, but never their processes.
    return workspace.cache() / "servers" / socket.gethostname()


def logs_of(start: str) -> list[Path]:
    """The log of the server of ours with this mark, if it is known."""
    return [Path(server.log) for server in known() if server.mark == start]


def known() -> list[RunningServer]:
    """Every entry, alive or not. It takes no lock and clears nothing."""
    servers = []
    for path in sorted(_home().glob("*.json")):
        with contextlib.suppress(BadInput):  # stopped while we looked
            servers.append(_read(path))
    return servers


def _read(path: Path) -> RunningServer:
    entry = files.read_json(path)
    return TypeAdapter(RunningServer).validate_python(entry | {"digest": entry.get(DIGEST_KEY)})


@contextlib.contextmanager
def locked() -> Iterator[list[RunningServer]]:
    """Lock the registry and give the live servers. Dead and unused ones are cleared first."""
    with FileLock(_home() / ".lock"):
        live = []
        for server in known():
            server.users = [user for user in server.users if user.holder.alive]
            if server.orphaned:
                server.stop(on_purpose=False)
            else:
                live.append(server)
        yield live


def running(profile: str | None = None) -> list[RunningServer]:
    with locked() as servers:
        return [server for server in servers if profile in (None, server.profile)]


def mark_ready(server: RunningServer) -> None:
    """Note that a server answers. Its entry is read afresh, since others may have joined it."""
    with locked() as servers:
        for stored in servers:
            if stored.mark == server.mark:
                server.ready = True
                stored.ready = True
                stored.save()


def release(run: str) -> None:
    """Stop the servers of a run, except those that another run still uses."""
    with locked() as servers:
        for server in servers:
            others = server.other_runs(run)
            if others and others != server.users:
                replace(server, users=others).save()
            elif server.users and not others:
                server.stop()


@contextlib.contextmanager
def stopped_on_exit(run: str) -> Iterator[None]:
    """Release a run's servers when the block ends, even if this process is killed.

    Otherwise the next command clears them, and on a cluster's node none may ever come.
    """
    argv = [sys.executable, "-m", __name__, run]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True):
        yield


if __name__ == "__main__":  # the watcher that stopped_on_exit starts
    sys.stdin.buffer.read()  # returns when the other end is closed, as death closes it
    time.sleep(0.2)  # its files close a moment before it counts as dead
    release(sys.argv[1])
