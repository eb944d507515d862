"""The servers that the workbench has started on this machine, one file each."""

from __future__ import annotations

import contextlib
import shutil
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from dsv4lab import files, workspace
from dsv4lab.errors import BadInput
from dsv4lab.holder import Holder
from dsv4lab.prepare import tools
from dsv4lab.serving import processes


@dataclass(frozen=True)
class User:
    """A process that works with a server, on behalf of a run."""

    run: str
    holder: Holder
    batch: bool = False


@dataclass
class Server:
    mark: str
    profile: str
    fingerprint: str
    url: str
    port: int
    model: str
    log: str
    stop_timeout_s: float
    keep: bool  # left up on purpose when its last user ends
    users: list[User] = field(default_factory=list)
    leader: Holder | None = None
    ready: bool = False
    cleanup: list[str] = field(default_factory=list)

    @property
    def alive(self) -> bool:
        return self.leader is not None and self.leader.alive

    @property
    def folder(self) -> Path:
        """The empty folder that it runs in."""
        return _home() / self.mark

    @property
    def orphaned(self) -> bool:
        return not (self.alive and (self.keep or any(user.holder.alive for user in self.users)))

    def other_runs(self, run: str | None) -> list[User]:
        return [user for user in self.users if user.run != run and user.holder.alive]

    def save(self) -> None:
        files.write_json(self.folder.with_suffix(".json"), asdict(self))

    def stop(self) -> None:
        processes.end(self.mark, self.leader, self.stop_timeout_s)
        if self.cleanup:  # a container outlives the client that started it
            tools.run(self.cleanup, self.stop_timeout_s + 60)
        self.folder.with_suffix(".json").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def _home() -> Path:
    # Machines may share a home folder, but never their processes.
    return workspace.cache() / "servers" / socket.gethostname()


def known() -> list[Server]:
    servers = []
    for path in sorted(_home().glob("*.json")):
        with contextlib.suppress(BadInput):  # stopped while we looked
            data = files.read_json(path)
            data["users"] = [User(**u | {"holder": Holder(**u["holder"])}) for u in data["users"]]
            data["leader"] = Holder(**data["leader"]) if data["leader"] else None
            servers.append(Server(**data))
    return servers


@contextlib.contextmanager
def locked() -> Iterator[list[Server]]:
    """The live servers, for one caller at a time. Our own orphans are cleared on the way."""
    _home().mkdir(parents=True, exist_ok=True)
    with FileLock(_home() / ".lock"):
        live = []
        for server in known():
            server.users = [user for user in server.users if user.holder.alive]
            if server.orphaned:
                server.stop()
            else:
                live.append(server)
        yield live


def running(profile: str | None = None) -> list[Server]:
    with locked() as servers:
        return [server for server in servers if profile in (None, server.profile)]


def release(run: str) -> None:
    """A run is done with its servers. Each stops, unless another run still uses it."""
    with locked() as servers:
        for server in servers:
            others = server.other_runs(run)
            if others == server.users:
                continue
            if others:
                server.users = others
                server.save()
            else:
                server.stop()
