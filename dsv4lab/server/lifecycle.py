"""A profile's server over the life of a stage: its start, its health and its recovery."""

import contextlib
import time
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint, connect
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Sentence, say, seconds_label
from dsv4lab.errors import BadInput, Failed, Stopped
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.runs.records import Failure, Request
from dsv4lab.server import (
    engines,
    external,
    kv_budget,
    launch,
    patching,
    preflight,
    provenance,
    registry,
    snapshot,
    surroundings,
)
from dsv4lab.server.launch import ServerFailed
from dsv4lab.server.preflight.problems import Problem
from dsv4lab.server.registry import RunningServer
from dsv4lab.tools.diagnosis import KINDS, Diagnosis, diagnose_file, diagnose_request, logs

# The sections of a profile that say how a server is run and asked.
SECTIONS = ("model", "engine", "patches", "stack", "requests")
OF_THE_CLIENT = ("requests.", "model.served_name")  # these apply to any server
OF_THE_ENGINE = ("patches.", "stack.image", "engine.python", "engine.install", "engine.kind")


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
    _running: RunningServer | None = field(default=None, init=False)
    _restarts: int = field(default=0, init=False)
    _connected_to: str | None = field(default=None, init=False)  # someone else's process

    def for_profile(self, other: Profile, planned: bool) -> Self:
        """The server of another profile: this one, if they are run and asked alike."""
        alike = all(getattr(other, name) == getattr(self.profile, name) for name in SECTIONS)
        if alike and planned == self.planned:
            return self
        return replace(self, profile=other, planned=planned, fresh=False)

    @cached_property
    def identity(self) -> provenance.Identity:
        return provenance.identity(self.run, self.profile)

    @cached_property
    def differences(self) -> Json:
        """The settings in which this server departs from its run's profile."""
        changed = profile.differences(self.run.profile, self.profile)
        ours = [key for key in changed if key.partition(".")[0] in SECTIONS]
        return {key: changed[key][1] for key in ours if key != "model.run_dir"}

    @cached_property
    def engine_label(self) -> str | None:
        """The engine and its patches, where they may not be those of the run's own profile."""
        varied = any(key.startswith(OF_THE_ENGINE) for key in self.differences)
        return provenance.engine_label(self.profile) if varied and self.profile.launches else None

    @cached_property
    def process(self) -> external.Process | None:
        """The process of someone else's server. None for a server of ours."""
        url = self.profile.engine.url
        return external.process_of(self.run, url) if url and not self.profile.launches else None

    @property
    def is_elsewhere(self) -> bool:
        """Whether it is another address or model than the run's own, of someone else's."""
        varied = self.differences.keys() & {"engine.url", "model.served_name"}
        return bool(varied) and not self.profile.launches

    @property
    def is_stand_in(self) -> bool:
        """Whether the model is declared to be weak, or is one that we serve as such."""
        if self.profile.model.stand_in or self.profile.launches:
            return self.profile.model.stand_in
        if self.is_elsewhere:
            return any(ours.stand_in for ours in self._ours_at_that_address())
        return bool(self.run.read().get("served_by", {}).get("stand_in"))

    def _ours_at_that_address(self) -> list[RunningServer]:
        address = str(self.profile.engine.url).replace("//localhost", "//127.0.0.1")
        return [each for each in registry.known() if each.url == address and each.alive]

    def gave(self, record: Request) -> bool | None:
        """Whether this very server gave a stored answer. None if nothing shows it either way."""
        if self.process is None:
            return True  # the run is tied to all that reaches an engine of ours
        started = self.process.started()
        if self._serves_instead(record):
            return False
        if record.get("process") is None:
            return False if self.process.began_after(record["time"]) else None
        if started is None:
            return False if self.process.gives_no_time else None
        return record["process"] == started

    def _serves_instead(self, record: Request) -> str | None:
        """What someone else's server lists, if no longer the model that gave this answer."""
        asked = record.get("served_model") or (self._endpoint and self._endpoint.model)
        listed = self.process.models() if self.process and asked else []
        return listed[0] if listed and asked not in listed else None

    def changed(self, records: list[Request]) -> str | None:
        """How the server is known to differ now from the one that gave these answers."""
        if self.process is None:
            return surroundings.changed(self.run, self.profile) or self._other_content()
        self.process.started(look_again=True)
        for record in records:
            if model := self._serves_instead(record):
                return say("it now serves {model}", model=model)
            if self.gave(record) is False:
                return say("it has been restarted")
        return None

    def _other_content(self) -> str | None:
        with contextlib.suppress(BadInput):
            if provenance.identity(self.run, self.profile) == self.identity:
                return None
        return say("its weights, patches or versions have changed")

    @property
    def notes(self) -> list[Sentence]:
        """How requests had to be changed for this server."""
        return self._endpoint.dialect.notes if self._endpoint else []

    @property
    def max_model_len(self) -> int | None:
        """The limit that the server states, or before it is asked the profile's."""
        return (self._endpoint or self.profile.engine).max_model_len

    def store(self, *records: Json) -> Any:
        """Add records to the run, with the stage, hardware and settings that they come from."""
        shared: Json = {"stage": self.stage}
        if machine := self.run.read().get("machine"):
            shared["hardware"] = machine["hardware"]
        if varied := {k: v for k, v in self.differences.items() if profile.can_change_a_result(k)}:
            shared["settings"] = varied
        if self.engine_label:
            shared["engine"] = self.engine_label
        if self._connected_to:
            shared["process"] = self._connected_to
        if self._endpoint and self.is_elsewhere:
            shared["served_model"] = self._endpoint.model
        return self.run.records.add(*(shared | record for record in records))

    def endpoint(self) -> Endpoint:
        """The API of a server that generates. One that has been stopped is started again."""
        started = self.process.started() if self.process else None
        is_known = started or (self.process and self.process.gives_no_time)
        if is_known and started != self._connected_to:
            self._endpoint = None
        if not self._endpoint or (self._running and not self._running.listed):
            self._connected_to = started
            identity = self.identity
            self._endpoint = self._connect() if self.profile.launches else self._connect_external()
            # The run is tied to its weights only now, so that damaged ones can be mended within it.
            with self.run.editing() as info:
                info.setdefault("content", {})[identity.settings] = identity.content
            if self.profile.launches and not self.planned:
                surroundings.pin(self.run, self.profile)
            self._note_defects()
        return self._endpoint

    def _note_defects(self) -> None:
        """Keep for the report the known defects that the run's results were measured with."""
        if self.planned or self.engine_label:  # a provoked failure and an arm have their own labels
            return
        for defect in patching.known_defects(self.profile):
            said = defect.sentence.to_json()
            if said not in self.run.read().get("defects", ()):
                print(defect.sentence)
                with self.run.editing() as info:
                    info.setdefault("defects", []).append(said)

    def start(self, fresh: bool = False) -> RunningServer:
        """The running server that matches the profile, or a new one."""
        verbose, began = self.verbose and not self.planned, time.monotonic()
        provenance.keep_patches(self.run, self.profile)
        snapshot.keep(self.run)
        surroundings.require_unchanged(self.run, self.profile)
        if "identity" in vars(self):  # the weights or patches may have been edited since
            self.identity = provenance.identity(self.run, self.profile)
        try:
            server, started = launch.obtain(
                self.run, self.profile, self._before_use, self.keep, fresh, verbose
            )
        except ServerFailed as error:
            vars(self).pop("identity", None)  # the weights may be mended before the next try
            self.record_failure(error)
            kv_budget.remember(self.run, self.profile, error.diagnosis.figures)
            raise
        if started:
            log, seconds = Path(server.log), round(time.monotonic() - began, 1)
            figures = diagnose_file(log).figures
            kv_budget.remember(self.run, self.profile, figures)
            facts = {"log": log.name, "settings": self.differences, "figures": figures}
            self.store({"kind": "launch", "start": server.mark, "seconds": seconds, **facts})
            if verbose:
                print(f"The server is up at {server.url}, after {seconds_label(seconds)}.")
        return server

    def leave(self) -> None:
        """At the end of a notebook: stop the run's servers, or say that they stay up."""
        if not self.keep:
            registry.release(self.run.key)
        for server in registry.running(self.profile.name) if self.keep else ():
            server.mask_log()
            stop = f"dsv4lab server down {server.profile}"
            print(f"The server stays up at {server.url}. To stop it: {stop}")

    @property
    def compares_patches(self) -> bool:
        """Whether it skips or edits other patches than its run, which has every fix itself."""
        if not {"patches.skip", "patches.files"} & self.differences.keys():
            return False
        return not any(defect.chosen for defect in patching.known_defects(self.run.profile))

    def preflight(self) -> None:
        """Raise if the launch is certain to fail, or is known to give wrong answers."""
        self._refuse(preflight.check(self.profile))

    def _refuse(self, problems: list[Problem]) -> None:
        if errors := preflight.blocking(self.profile, problems, self.compares_patches):
            fix = f"{KINDS[errors[0].kind].fix} {preflight.OVERRIDE}".lstrip()
            messages = [error.message for error in errors]
            found = Diagnosis(errors[0].kind, {}, messages, fix)
            raise ServerFailed("The preflight refused the launch.", found)

    def build_patches(self) -> None:
        try:
            patching.build(self.profile)
        except Failed as error:
            raise ServerFailed(str(error), Diagnosis("patches_not_built")) from None

    def gpu_memory(self) -> list[tuple[int, int]]:
        """The used and total bytes of the server's GPUs. Empty for someone else's server."""
        return engines.gpu_memory(self.profile.engine) if self.profile.launches else []

    def recover(self, record: Request) -> bool:
        """Diagnose a failed request. True if the server was lost, and will be started again."""
        server, limit = self._running, self.profile.engine.max_restarts
        if not (server and self._endpoint and server_fault(record)):
            return self._explain(record, None)
        trouble = self._trouble(server, self._endpoint)
        if trouble is None:
            return self._explain(record, Path(server.log))
        error, self._endpoint = self._lost(server, trouble), None
        self.record_failure(error, id=f"after {record['id']} {record['attempt']}")
        self._restarts += 1
        if self._restarts > limit:
            self._restarts = 0
            raise error
        print(f"{error}\nRestart {self._restarts} of at most {limit}.")
        return True

    def was_lost_after(self, record: Request) -> bool:
        return bool(self.run.records.with_id(f"after {record['id']} {record['attempt']}"))

    def record_failure(self, error: ServerFailed, **more: str) -> Failure:
        head = {"kind": "failure", "planned": self.planned, "settings": self.differences}
        record: Failure = self.store({**head, **capture(error), **more})
        seen = [self.stage, error.diagnosis.kind]
        if not self.planned and seen not in self.run.read().get("unplanned", ()):
            with self.run.editing() as info:
                info.setdefault("unplanned", []).append(seen)
        return record

    def _before_use(self, starting: bool) -> None:
        if starting:
            self._before_start()
        elif not self.planned:  # another command may have forced its launch
            self._refuse(list(preflight.defects(self.profile)))

    def _before_start(self) -> None:
        engine = self.profile.engine
        survey = None if engines.in_container(engine) else patching.plan(self.profile)
        if survey and not patching.is_built(survey):
            # Fixes are built by their own stage. But a sweep's point may need others than its run.
            left_to_its_stage = patching.awaits_build(survey) and not self.differences
            if not left_to_its_stage or self.planned or engine.ignore_preflight:
                self.build_patches()
        if not self.planned:
            self.preflight()
        for problem in preflight.address(self.profile) if self.planned else ():
            raise BadInput(problem.message)

    def _connect_external(self) -> Endpoint:
        url, name = self.profile.engine.url, self.profile.model.served_name
        if not url:
            raise BadInput("This profile needs a server: pass --url, or set engine.url.")
        varied = [key for key in self.differences if profile.can_change_a_result(key)]
        unapplied = [key for key in varied if not key.startswith(OF_THE_CLIENT)]
        if unapplied and not self.planned and "engine.url" not in varied:
            raise BadInput(
                f"{unapplied[0]} needs a restart, and this server was started by someone else. "
                'Restart it yourself, and open a lab with run="new".'
            )
        found = connect(url, name, **self.profile.requests.model_dump())
        if (pinned := self.run.read().get("served_model")) in found.other_models:
            found = connect(url, pinned, **self.profile.requests.model_dump())
        if found.other_models and "served_model" not in self.run.read():
            print(
                f"Asking {found.model}, the first model that the server lists. For "
                f"{', '.join(found.other_models)}, pass --model or set model.served_name."
            )
        if not self.is_elsewhere:
            self._pin_external(found)
        return replace(found, start=f"seen at {time.time():.3f}")

    def _pin_external(self, found: Endpoint) -> None:
        """Tie the run to the model and the process that it meets first."""
        with self.run.editing() as info:
            if info.setdefault("served_model", found.model) != found.model:
                raise BadInput(
                    f"The run {self.run.name} measured {info['served_model']}, "
                    f"and that address now serves {found.model}. Start a new run."
                )
            if self._connected_to:
                pinned = info.setdefault("surroundings", {})
                pinned.setdefault(external.STARTED_KEY, self._connected_to)
            for ours in self._ours_at_that_address():
                info["served_by"] = {"model": ours.title, "stand_in": ours.stand_in}
                info["served_by"]["log"] = Path(ours.log).name

    def _connect(self) -> Endpoint:
        engine, requests = self.profile.engine, self.profile.requests.model_dump()
        for attempt in range(engine.max_restarts + 2):
            launches = len(self.run.records.of("launch"))
            server = self.start(self.fresh or attempt > 0)
            known = {"start": server.mark, "max_model_len": engine.max_model_len}
            try:
                found = connect(server.url, server.model, **known, **requests)
                trouble = self._trouble(server, found)
            except Failed as unreachable:
                trouble = str(unreachable)
            if trouble is None:
                self._running = server
                return found
            error = self._lost(server, trouble)
            self.record_failure(error)
            is_new = len(self.run.records.of("launch")) > launches
            if is_new and (error.diagnosis.kind != "unknown" or attempt >= engine.max_restarts):
                break  # another start would fare no better
        raise error

    def _trouble(self, server: RunningServer, endpoint: Endpoint) -> str | None:
        """Why the server generates no token. None if it does."""
        if server.was_stopped:
            return "it was stopped"
        return endpoint.unhealthy(self.profile.engine.health_timeout_s)

    def _explain(self, record: Request, log: Path | None) -> bool:
        found = diagnose_request(record, log)
        error = ServerFailed("A request got no answer.", found)
        told = self.run.read().get("unplanned", ())
        if [self.stage, found.kind] not in told and not self.planned:
            print(error)
        self.record_failure(error, of_request=record["id"])
        return False

    @staticmethod
    def _lost(server: RunningServer, trouble: str) -> ServerFailed:
        if server.was_stopped:
            raise Stopped("The server was stopped. Finished requests are stored, and are reused.")
        state = "generates no token" if server.alive else "has exited"
        diagnosis = diagnose_file(Path(server.log))
        if diagnosis.kind in ("none", "unknown") and server.alive:
            diagnosis = Diagnosis.of("not_generating", evidence=diagnosis.evidence)
        server.stop(on_purpose=False)
        return ServerFailed(f"The server {state}: {trouble.rstrip('.')}.", diagnosis, server.log)


def capture(error: ServerFailed) -> Failure:
    """The record that is stored for a server's failure."""
    return failure(error.what, error.diagnosis, Path(error.log) if error.log else None)


def failure(what: str, found: Diagnosis, log: Path | None = None) -> Failure:
    excerpt = logs.excerpt(log, 12) if log else []
    return Failure(
        what=what, diagnosis=asdict(found), excerpt=excerpt, log=log.name if log else None
    )
