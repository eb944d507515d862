"""A server that someone else started. It is only asked, and may change at any time."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint, connect
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.runs import Run
from dsv4lab.server import external, registry
from dsv4lab.server.launcher.base import Connection, Launcher

if TYPE_CHECKING:
    from dsv4lab.runs.records import Request
    from dsv4lab.server.lifecycle import Server
    from dsv4lab.server.preflight.problems import Checklist

OF_THE_CLIENT = ("requests.", "model.served_name")  # these settings apply to any server


class ExternalLauncher(Launcher):
    def describe(self) -> str:
        return f"# Nothing is launched: the server at {self.profile.engine.url} is someone else's."

    def checklist(self) -> Checklist:
        from dsv4lab.server.preflight import external as preflight

        return preflight.CHECKLIST

    def connection(self, server: Server) -> Connection:
        return TheirConnection(server)

    def machine(self) -> None:
        return None

    def model_names(self, settings: Json) -> list[str | Json]:
        return [settings]  # its files cannot be seen

    def changed_since(self, run: Run) -> str | None:
        return external.changed(run)

    def require_unchanged(self, run: Run) -> None:
        """A run may hold the answers of several processes, since each record names its own."""


class TheirConnection(Connection):
    """Someone else's server. Its start time in /metrics tells one process from the next."""

    _started: str | None = None  # when the process that was reached last had started
    _model: str | None = None  # the model that it is asked for

    @cached_property
    def _process(self) -> external.Process | None:
        url = self.profile.engine.url
        return external.process_of(self.run, url) if url else None

    @property
    def _is_elsewhere(self) -> bool:
        """Whether it is another address or model than the run's own."""
        return bool(self.server.differences.keys() & {"engine.url", "model.served_name"})

    def connect(self) -> Endpoint:
        if not self._process:
            raise BadInput("This profile needs a server: pass --url, or set engine.url.")
        self._refuse_settings_that_need_a_restart()
        self._started = self._process.started()
        self._model = None
        endpoint = self._reach(self._process.url)
        if not self._is_elsewhere:
            self._pin_model(endpoint.model)
        self._model = endpoint.model
        return replace(endpoint, start=f"seen at {time.time():.3f}")

    def _refuse_settings_that_need_a_restart(self) -> None:
        varied = self.server.varied_settings
        if self.server.planned or "engine.url" in varied:
            return
        for key in varied:
            if not key.startswith(OF_THE_CLIENT):
                raise BadInput(
                    f"{key} needs a restart, and this server was started by someone else. "
                    'Restart it yourself, and open a lab with run="new".'
                )

    def _reach(self, url: str) -> Endpoint:
        """Of several models, ask the one that is named, or the run's own, or else the first."""
        options = self.profile.requests.model_dump(include={"timeout_s", "thinking"})
        endpoint = connect(url, self.profile.model.served_name, **options)
        pinned = self.run.read().get("served_model")
        if pinned in endpoint.other_models:
            return connect(url, pinned, **options)
        if endpoint.other_models and pinned is None:
            print(
                f"Asking {endpoint.model}, the first model that the server lists. For "
                f"{', '.join(endpoint.other_models)}, pass --model or set model.served_name."
            )
        return endpoint

    def _pin_model(self, model: str) -> None:
        """Tie the run to the model that it meets first, and refuse any other."""
        with self.run.editing() as info:
            if info.setdefault("served_model", model) != model:
                raise BadInput(
                    f"The run {self.run.name} measured {info['served_model']}, "
                    f"and that address now serves {model}. Start a new run."
                )

    def pin(self) -> None:
        if self._is_elsewhere:
            return
        with self.run.editing() as info:
            if self._started:
                info.setdefault("surroundings", {}).setdefault(external.STARTED_KEY, self._started)
            for ours in self._ours_at_that_address():
                log = Path(ours.log).name
                info["served_by"] = {"model": ours.title, "stand_in": ours.stand_in, "log": log}

    def _ours_at_that_address(self) -> list[registry.RunningServer]:
        """The address may be that of a server which `dsv4lab server up` has started."""
        address = str(self.profile.engine.url).replace("//localhost", "//127.0.0.1")
        return [each for each in registry.known() if each.url == address and each.alive]

    def is_stale(self) -> bool:
        if not self._process:
            return False
        started = self._process.started()
        is_known = bool(started) or self._process.gives_no_time
        return is_known and started != self._started

    def recover(self, record: Request) -> bool:
        self.server.explain(record, log=None)
        return False

    def gave(self, record: Request) -> bool | None:
        process = self._process
        if not process:
            return True  # with no address, there is no other server to take it for
        started = process.started()
        if self._serves_instead(process, record):
            return False
        if record.get("process") is None:
            return False if process.began_after(record["time"]) else None
        if started is None:
            return False if process.gives_no_time else None
        return record["process"] == started

    def changed(self, records: list[Request]) -> str | None:
        if not self._process:
            return None
        self._process.started(look_again=True)
        for record in records:
            if model := self._serves_instead(self._process, record):
                return say("it now serves {model}", model=model)
            if self.gave(record) is False:
                return say("it has been restarted")
        return None

    def _serves_instead(self, process: external.Process, record: Request) -> str | None:
        """The model that the server lists, if it no longer lists the one that gave this answer."""
        asked = record.get("served_model") or self._model
        listed = process.models() if asked else []
        return listed[0] if listed and asked not in listed else None

    def columns(self) -> Json:
        columns = {}
        if self._started:
            columns["process"] = self._started
        if self._model and self._is_elsewhere:
            columns["served_model"] = self._model
        return columns

    @property
    def is_stand_in(self) -> bool:
        """Whether the model is declared to be weak, or is one that we serve as such."""
        if self.profile.model.stand_in:
            return True
        if self._is_elsewhere:
            return any(ours.stand_in for ours in self._ours_at_that_address())
        return bool(self.run.read().get("served_by", {}).get("stand_in"))
