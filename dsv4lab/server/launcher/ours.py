"""What the native launcher and Compose share: the workbench starts the server itself."""

from __future__ import annotations

import contextlib
import hashlib
import os
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.runs import Run
from dsv4lab.server import engines, identity, patching, provenance, surroundings, weights
from dsv4lab.server.launcher.base import Connection, Launcher
from dsv4lab.server.machine import host, packages
from dsv4lab.server.weights import shards

if TYPE_CHECKING:
    from dsv4lab.client.endpoint import Endpoint
    from dsv4lab.runs.records import Request
    from dsv4lab.server.command import Command
    from dsv4lab.server.lifecycle import Server
    from dsv4lab.server.registry import RunningServer

SAMPLE_BYTES = 64 << 10
OF_THE_ENGINE = ("patches.", "stack.image", "engine.python", "engine.install", "engine.kind")
# Given a way to read the end of the engine's log, a lock that the engine would wait on for ever
LockWatch = Callable[[Callable[[], str]], Path | None]


class OurLauncher(Launcher):
    """A launcher that starts the server. Its steps are listed in the order of a start."""

    @abstractmethod
    def require_interpreter(self) -> str:
        """The `python` for `command`. Raises if one is needed and there is none."""

    @abstractmethod
    def command(self, python: str) -> Command:
        """The command that starts the server."""

    @abstractmethod
    def software(self, python: str) -> object:
        """What the engine consists of. A running server is reused only while this is the same."""

    @abstractmethod
    def clear_stale_locks(self) -> None:
        """Remove what an earlier start left, and this one would wait on."""

    @abstractmethod
    def unbuilt_patches(self) -> patching.Survey | None:
        """The profile's patches, if their overlay has to be built and is not."""

    @abstractmethod
    def write_files(self) -> None:
        """Write what the engine reads at its start."""

    @abstractmethod
    def with_secrets(self, argv: list[str], flags: Json) -> list[str]:
        """The words that are really run. `flags` are the profile's, with their secrets."""

    @abstractmethod
    def lock_watch(self) -> LockWatch:
        """A watch for one start."""

    @abstractmethod
    def require_own_port(self, server: RunningServer) -> None:
        """Raise if what answers on the server's port is known to be another program."""

    @abstractmethod
    def traces_flag(self) -> str:
        """A folder that the engine can write traces to, as the engine names it."""

    @abstractmethod
    def traces_folder(self, server: RunningServer) -> Path:
        """That same folder, as this machine names it."""

    def describe(self) -> str:
        return str(self.command(engines.find(self.profile.engine) or "python3"))

    def connection(self, server: Server) -> Connection:
        return OurConnection(server)

    def model_names(self, settings: Json) -> list[str | Json]:
        """Digests of the model's files, which stay the same when it is downloaded again."""
        model = self.profile.model
        folder = weights.require(model)
        config = weights.config(model)
        samples = [_sample(folder / name) for name in sorted(shards.expected_shards(folder))]
        return [files.digest(revision, config, samples) for revision in weights.names(model)]

    def changed_since(self, run: Run) -> str | None:
        return surroundings.changed(run, self.profile)

    def require_unchanged(self, run: Run) -> None:
        surroundings.require_unchanged(run, self.profile)


def machine_of(python: str | None, versions: Json) -> Json:
    """This machine with an engine of these versions, as run.json keeps it."""
    emulated = versions.get("emulated")
    hardware = host.hardware(engines.gpus(python), host.cores(), host.processor(), emulated)
    machine: Json = {"hardware": hardware}
    machine |= {name: versions.get(name) for name in ("python", *packages.DISTRIBUTIONS)}
    if emulated:
        machine["emulated"] = emulated
    return machine


def _sample(shard: Path) -> tuple[str, int, str]:
    """A shard's size and last bytes. They tell another checkpoint of the same shape."""
    if not shard.is_file():
        return shard.name, 0, ""
    with shard.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - SAMPLE_BYTES, 0))
        return shard.name, size, hashlib.sha256(file.read()).hexdigest()


class OurConnection(Connection):
    """A server of ours. It starts when it is needed, and again when it is lost."""

    def connect(self) -> Endpoint:
        return self.server.starter.connect()

    def pin(self) -> None:
        if self.server.planned:
            return
        surroundings.pin(self.run, self.profile)
        if not self.engine_label:  # an arm's own label says how it is patched
            self._note_defects()

    def _note_defects(self) -> None:
        """Keep for the report the known defects that the run's results are measured with."""
        for defect in patching.known_defects(self.profile):
            sentence = defect.sentence.to_json()
            if sentence not in self.run.read().get("defects", ()):
                print(defect.sentence)
                with self.run.editing() as info:
                    info.setdefault("defects", []).append(sentence)

    def is_stale(self) -> bool:
        running = self.server.starter.running
        return running is not None and not running.listed

    def recover(self, record: Request) -> bool:
        return self.server.starter.recover(record)

    def gave(self, record: Request) -> bool:
        return True  # the run is tied to all that reaches an engine of ours

    def changed(self, records: list[Request]) -> str | None:
        if change := surroundings.changed(self.run, self.profile):
            return change
        with contextlib.suppress(BadInput):
            if identity.of(self.run, self.profile) == self.server.identity:
                return None
        return say("its weights, patches or versions have changed")

    def columns(self) -> Json:
        return {"engine": self.engine_label} if self.engine_label else {}

    @cached_property
    def engine_label(self) -> str | None:
        is_varied = any(key.startswith(OF_THE_ENGINE) for key in self.server.differences)
        return provenance.engine_label(self.profile) if is_varied else None

    def gpu_memory(self) -> list[tuple[int, int]]:
        return engines.gpu_memory(self.profile.engine)
