"""All that differs between the ways to have a server. ours.py adds what it takes to start one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dsv4lab.base.files import Json
from dsv4lab.profile import Profile
from dsv4lab.runs import Run

if TYPE_CHECKING:
    from dsv4lab.client.endpoint import Endpoint
    from dsv4lab.runs.records import Request
    from dsv4lab.server.lifecycle import Server
    from dsv4lab.server.preflight.problems import Checklist


@dataclass(frozen=True)
class Launcher(ABC):
    """One way to have a profile's server. It holds no state."""

    profile: Profile

    @abstractmethod
    def describe(self) -> str:
        """The launch command as shell text, with secrets masked."""

    @abstractmethod
    def checklist(self) -> Checklist:
        """The preflight's checks that apply."""

    @abstractmethod
    def connection(self, server: Server) -> Connection:
        """A new connection for a lab's server. Nothing is started or asked yet."""

    @abstractmethod
    def machine(self) -> Json | None:
        """The hardware and the engine's versions. None where they cannot be seen."""

    def image_packages(self) -> Json | None:
        """The versions that are known of the engine's image. None where it has no image."""
        return None

    @abstractmethod
    def model_names(self, settings: Json) -> list[str | Json]:
        """What may stand for the model in a record's id, the best first.

        `settings` are the hashed settings of the server.
        """

    @abstractmethod
    def changed_since(self, run: Run) -> str | None:
        """How the server is known to differ from the one that gave the run's answers."""

    @abstractmethod
    def require_unchanged(self, run: Run) -> None:
        """Raise if the run must neither read nor add to its answers, since its server is gone."""


class Connection(ABC):
    """What a lab knows of the process that answers it, from one request to the next."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.run = server.run
        self.profile = server.profile

    @abstractmethod
    def connect(self) -> Endpoint:
        """Reach a server that generates, starting it if need be."""

    @abstractmethod
    def pin(self) -> None:
        """After the first answer of the server, tie the run to what has been learned of it."""

    @abstractmethod
    def is_stale(self) -> bool:
        """Whether the process that was reached last is known to be gone."""

    @abstractmethod
    def recover(self, record: Request) -> bool:
        """Diagnose a failed request. True if the server was lost, and will be started again."""

    @abstractmethod
    def gave(self, record: Request) -> bool | None:
        """Whether this very server gave a stored answer. None if nothing shows it either way."""

    @abstractmethod
    def changed(self, records: list[Request]) -> str | None:
        """How the server is known to differ now from the one that gave these answers."""

    @abstractmethod
    def columns(self) -> Json:
        """What each new record says of the server that it comes from."""

    @property
    def engine_label(self) -> str | None:
        """The engine and its patches, where they may not be those of the run's own profile."""
        return None

    @property
    def is_stand_in(self) -> bool:
        """Whether the model is known to be weak."""
        return self.profile.model.stand_in

    def gpu_memory(self) -> list[tuple[int, int]]:
        """The used and total bytes of the server's GPUs. Empty where they cannot be seen."""
        return []
