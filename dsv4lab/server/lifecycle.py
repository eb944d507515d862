"""A profile's server over the life of a stage. A lab has one, as `lab.backend`.

    endpoint = server.endpoint()  # starts or reaches it, and ties the run to it
    server.store(record)          # with the hardware and the settings that it comes from
    server.recover(record)        # after a request that got no answer

What differs between a server of ours and someone else's is in its `Connection`, in launcher/.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.runs.records import Failure, Request
from dsv4lab.server import identity, launcher, patching, registry
from dsv4lab.server.identity import Identity

if TYPE_CHECKING:
    from dsv4lab.client.endpoint import Endpoint
    from dsv4lab.server.failures import ServerFailed
    from dsv4lab.server.launcher.base import Connection
    from dsv4lab.server.starting import Starter

# The sections of a profile that say how a server is run and asked.
SECTIONS = ("model", "engine", "patches", "stack", "requests")


@dataclass
class Server:
    """A profile's server. It starts at the first request, so stored results need none."""

    run: Run
    profile: Profile
    stage: str
    keep: bool = False
    verbose: bool = True
    planned: bool = False  # its failures are provoked on purpose, and no preflight stops them
    fresh: bool = False  # restart it even if one that matches is running
    _endpoint: Endpoint | None = field(default=None, init=False)
    _identity: Identity | None = field(default=None, init=False)

    def for_profile(self, other: Profile, planned: bool) -> Self:
        """The server of another profile: this one, if they are run and asked alike."""
        alike = all(getattr(other, name) == getattr(self.profile, name) for name in SECTIONS)
        if alike and planned == self.planned:
            return self
        return replace(self, profile=other, planned=planned, fresh=False)

    @cached_property
    def _connection(self) -> Connection:
        return launcher.load(self.profile).connection(self)

    # Which server it is

    @property
    def identity(self) -> Identity:
        if self._identity is None:
            self._identity = identity.of(self.run, self.profile)
        return self._identity

    def refresh_identity(self) -> None:
        """Look at the weights and patches again, since they may have been edited."""
        if self._identity is not None:
            self._identity = identity.of(self.run, self.profile)

    def forget_identity(self) -> None:
        self._identity = None

    @cached_property
    def differences(self) -> Json:
        """The settings in which this server departs from its run's profile."""
        changed = profile.differences(self.run.profile, self.profile)
        changed.pop("model.run_dir", None)
        return {key: new for key, (_, new) in changed.items() if key.partition(".")[0] in SECTIONS}

    @cached_property
    def varied_settings(self) -> Json:
        """Those of the differences that can change a result."""
        return {k: value for k, value in self.differences.items() if profile.can_change_a_result(k)}

    @property
    def engine_label(self) -> str | None:
        """The engine and its patches, where they may not be those of the run's own profile."""
        return self._connection.engine_label

    @property
    def is_stand_in(self) -> bool:
        """Whether the model is declared to be weak, or is one that we serve as such."""
        return self._connection.is_stand_in

    @property
    def compares_patches(self) -> bool:
        """Whether it skips or edits other patches than its run, which has every fix itself."""
        if not {"patches.skip", "patches.files"} & self.differences.keys():
            return False
        return not any(defect.chosen for defect in patching.known_defects(self.run.profile))

    def gave(self, record: Request) -> bool | None:
        """Whether this very server gave a stored answer. None if nothing shows it either way."""
        return self._connection.gave(record)

    def changed(self, records: list[Request]) -> str | None:
        """How the server is known to differ now from the one that gave these answers."""
        return self._connection.changed(records)

    # Asking it

    def endpoint(self) -> Endpoint:
        """The API of a server that generates. One that has been stopped is started again."""
        if self._endpoint and not self._connection.is_stale():
            return self._endpoint
        self._endpoint = None
        hashes = self.identity
        endpoint = self._connect()
        # The run is tied to its weights only now, so that damaged ones can be mended within it.
        with self.run.editing() as info:
            info.setdefault("content", {})[hashes.settings] = hashes.content
        self._connection.pin()
        self._endpoint = endpoint
        return endpoint

    def _connect(self) -> Endpoint:
        return self._connection.connect()

    def disconnect(self) -> None:
        """Make the next request look for a server afresh."""
        self._endpoint = None

    @property
    def notes(self) -> list[Sentence]:
        """How requests had to be changed for this server."""
        return self._endpoint.dialect.notes if self._endpoint else []

    @property
    def max_model_len(self) -> int | None:
        """The limit that the server states, or before it is asked the profile's."""
        return (self._endpoint or self.profile.engine).max_model_len

    def gpu_memory(self) -> list[tuple[int, int]]:
        """The used and total bytes of the server's GPUs. Empty for someone else's server."""
        return self._connection.gpu_memory()

    def store(self, *records: Json) -> Any:
        """Add records to the run, with the stage, hardware and settings that they come from."""
        shared: Json = {"stage": self.stage}
        if machine := self.run.read().get("machine"):
            shared["hardware"] = machine["hardware"]
        if self.varied_settings:
            shared["settings"] = self.varied_settings
        shared |= self._connection.columns()
        return self.run.records.add(*(shared | record for record in records))

    # Starting and leaving it

    @cached_property
    def starter(self) -> Starter:
        """What starts a server of ours. It loads the preflight and the diagnosis."""
        from dsv4lab.server.starting import Starter

        return Starter(self)

    def start(self, fresh: bool = False) -> registry.RunningServer:
        """The running server that matches the profile, or a new one."""
        return self.starter.start(fresh)

    def preflight(self) -> None:
        """Raise if the launch is certain to fail, or is known to give wrong answers."""
        self.starter.preflight()

    def build_patches(self) -> None:
        self.starter.build_patches()

    def leave(self) -> None:
        """At the end of a notebook: stop the run's servers, or say that they stay up."""
        if not self.keep:
            registry.release(self.run.key)
            return
        for running in registry.running(self.profile.name):
            running.mask_log()
            stop = f"dsv4lab server down {running.profile}"
            print(f"The server stays up at {running.url}. To stop it: {stop}")

    # When it fails

    def recover(self, record: Request) -> bool:
        """Diagnose a failed request. True if the server was lost, and will be started again."""
        return self._connection.recover(record)

    def explain(self, record: Request, log: Path | None) -> None:
        """Record why a request failed on a server that still works. Each cause is printed once."""
        from dsv4lab.server import failures

        error = failures.of_request(record, log)
        if self._is_news(error):
            print(error)
        self.record_failure(error, of_request=record["id"])

    def record_loss(self, error: ServerFailed, after: Request) -> None:
        self.record_failure(error, id=_id_of_a_loss(after))

    def was_lost_after(self, record: Request) -> bool:
        return bool(self.run.records.with_id(_id_of_a_loss(record)))

    def record_failure(self, error: ServerFailed, **more: str) -> Failure:
        head = {"kind": "failure", "planned": self.planned, "settings": self.differences}
        record: Failure = self.store({**head, **error.record(), **more})
        if self._is_news(error):
            with self.run.editing() as info:
                info.setdefault("unplanned", []).append([self.stage, error.diagnosis.kind])
        return record

    def _is_news(self, error: ServerFailed) -> bool:
        """Whether the failure is unplanned, and is the first of its kind in this stage."""
        seen = self.run.read().get("unplanned", ())
        return not self.planned and [self.stage, error.diagnosis.kind] not in seen


def _id_of_a_loss(record: Request) -> str:
    return f"after {record['id']} {record['attempt']}"
