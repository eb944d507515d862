"""A profile at work on a run: its server, and the records of what that server is asked."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dsv4lab import files, profile, provenance
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import BadInput, Failed
from dsv4lab.files import Json
from dsv4lab.holder import Holder
from dsv4lab.prepare import gpus
from dsv4lab.probes import endpoint
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target, unanswered
from dsv4lab.profile import Profile, Settings
from dsv4lab.runs import Run
from dsv4lab.serving import engines, launch, logs, patching, preflight, registry
from dsv4lab.serving.diagnosis import Diagnosis, diagnose_file, diagnose_request
from dsv4lab.serving.diagnosis.kinds import KINDS
from dsv4lab.serving.diagnosis.verdict import NOT_GENERATING_FIX
from dsv4lab.serving.kv import budget
from dsv4lab.serving.launch import ServerFailed
from dsv4lab.serving.registry import Server, User

# These say where and how patiently a server runs, and cannot change what it answers.
NOT_IDENTITY = {
    "model": {"dir", "run_dir", "size", "from_variables", "stand_in"},
    "engine": {"python", "host", "port", "allow_open_server", "max_restarts"}
    | {"start_timeout_s", "health_timeout_s", "stop_timeout_s", "ignore_preflight", "milestones"},
}


@dataclass
class Lab:
    run: Run
    profile: Profile
    stage: str = ""
    keep_server: bool = False
    verbose: bool = True
    planned: bool = False  # its failures are provoked on purpose, and no preflight stops them

    def at(self, settings: Settings, *, planned: bool = False) -> Lab:
        """The same run under other settings. Another model or config gets a tree of its own."""
        changed = profile.change(self.profile, settings)
        if changed.model != self.profile.model:
            changed = profile.change(changed, {"model.run_dir": None})
        return Lab(self.run, changed, self.stage, self.keep_server, False, planned)

    def server(self, fresh: bool = False) -> Server:
        """The running server that matches the profile, or a new one."""
        users = [User(self.run.key, Holder.of())]
        if runner := self.run.runner():
            users.append(User(self.run.key, runner, batch=True))
        request = launch.Request(
            users, self.run.path / "logs", self.keep_server, fresh, self.verbose
        )
        began = time.monotonic()
        try:
            server, started = launch.obtain(self.profile, request, self._before_start)
        except ServerFailed as error:
            self.record_failure(error)
            budget.remember(self.run, self.profile, error.diagnosis.figures)
            raise
        if started:
            figures = diagnose_file(Path(server.log)).figures
            budget.remember(self.run, self.profile, figures)
            seconds = round(time.monotonic() - began, 1)
            self.run.records.add(
                {"kind": "launch", "stage": self.stage, "start": server.mark, "seconds": seconds}
                | {"log": Path(server.log).name, "settings": self.differences(), "figures": figures}
            )
            if self.verbose:
                print(f"The server is up at {server.url}, after {seconds_label(seconds)}.")
        return server

    def target(
        self,
        labels: Json | None = None,
        *,
        fresh: bool = False,
        observe: Callable[[Json, bool], None] | None = None,
    ) -> Target:
        """The server as probes see it. It is started only when something has to be asked."""
        provenance.pin(self.run)
        if machine := self.run.read().get("machine"):
            self.run.records.stamp = {"hardware": machine["hardware"]}
        settings = self.profile.model_dump(include={"model", "engine"}, exclude=NOT_IDENTITY)
        model, patched = provenance.content(self.run, self.profile, settings)
        thinking = self.profile.requests.thinking
        content = files.digest(settings), files.digest(model, patched)
        restarts = itertools.count(1)

        def connect() -> Endpoint:
            found = self._connect(fresh)
            provenance.pin_content(self.run, *content)
            return found

        def recover(record: Json) -> bool:
            return self._recover(target.endpoint, record, restarts)

        target = Target(
            connect=connect,
            records=self.run.records,
            identity=files.digest(settings, model, thinking, patched),
            tokenizer=files.digest(model, thinking, self._tokenizer_flags()),
            labels={"stage": self.stage, **(labels or {})},
            seed=self.run.read()["seed"],
            timeout_s=self.profile.requests.timeout_s,
            recover=recover,
            gpu_memory=self._gpu_memory,
            observe=observe or self.observe,
        )
        return target

    def observe(self, record: Json, reused: bool) -> None:
        """Called with every finished request."""

    def release(self) -> None:
        """Stop the run's servers, unless another run uses them."""
        registry.release(self.run.key)

    def differences(self) -> Json:
        """The settings in which this lab departs from its run's profile."""
        changed = profile.differences(self.run.profile, self.profile)
        return {
            key: new
            for key, (_, new) in changed.items()
            if key.startswith(("model.", "engine.", "patches.")) and key != "model.run_dir"
        }

    def record_failure(self, error: ServerFailed, id: str | None = None) -> None:
        self.run.records.add(
            {"kind": "failure", "stage": self.stage, "planned": self.planned, **capture(error)}
            | {"settings": self.differences()}
            | ({"id": id} if id else {})
        )
        seen = [self.stage, error.diagnosis.kind]
        if not self.planned and seen not in self.run.read().get("unplanned", ()):
            with self.run.editing() as head:
                head.setdefault("unplanned", []).append(seen)

    def _gpu_memory(self) -> list[tuple[int, int]]:
        """The used and total memory of the server's GPUs, where the server is ours."""
        seen = self.profile.launches and engines.gpus(engines.find(self.profile.engine))
        cards = engines.its_gpus(self.profile.engine, gpus.in_use()) if seen else []
        return [(c.used_bytes, c.total_bytes) for c in cards if c.used_bytes and c.total_bytes]

    def _tokenizer_flags(self) -> Json:
        flags = self.profile.engine.flags
        return {k: v for k, v in flags.items() if "tokenizer" in k or "template" in k}

    def preflight(self) -> None:
        """Raises on a certain failure."""
        errors = preflight.blocking(self.profile, preflight.check(self.profile))
        if errors:
            cure = f"{KINDS[errors[0].kind].fix} " if errors[0].kind in KINDS else ""
            messages = [error.message for error in errors]
            found = Diagnosis(errors[0].kind, {}, messages, cure + preflight.OVERRIDE)
            raise ServerFailed("The preflight refused the launch.", found)

    def _before_start(self) -> None:
        native = self.profile.engine.launcher == "native"
        planned = patching.plan(self.profile) if native else None
        # A sweep point may need other patches than its run, which has been through that stage.
        own_stage = planned and patching.awaits_build(planned) and not self.differences()
        if (
            planned
            and not patching.is_built(planned)
            and (not own_stage or self.planned or self.profile.engine.ignore_preflight)
        ):
            try:
                patching.build(self.profile)
            except Failed as error:
                raise ServerFailed(str(error), Diagnosis("patches_not_built")) from None
        if self.planned:
            for problem in preflight.settings.address(self.profile):
                raise BadInput(problem.message)
        else:
            self.preflight()

    def _connect(self, fresh: bool) -> Endpoint:
        engine, requests = self.profile.engine, self.profile.requests
        if not self.profile.launches:
            if not engine.url:
                raise BadInput("This profile needs a server: pass --url, or set engine.url.")
            name = self.profile.model.served_name
            found = endpoint.connect(engine.url, name, **requests.model_dump())
            with self.run.editing() as head:
                if head.setdefault("served_model", found.model) != found.model:
                    raise BadInput(
                        f"The run {self.run.name} measured {head['served_model']}, "
                        f"and that address now serves {found.model}. Start a new run."
                    )
            return replace(found, start=f"seen at {time.time():.3f}")
        for attempt in range(engine.max_restarts + 2):
            launches = len(self.run.records.of("launch"))
            server = self.server(fresh or attempt > 0)
            known: Json = {"start": server.mark, "max_model_len": engine.max_model_len}
            try:
                found = endpoint.connect(server.url, server.model, **known, **requests.model_dump())
                trouble = found.unhealthy(engine.health_timeout_s)
            except Failed as unreachable:
                trouble = str(unreachable)
            if trouble is None:
                return found
            error = self._lost(server, trouble)
            self.record_failure(error)
            is_new = len(self.run.records.of("launch")) > launches
            if is_new and (error.diagnosis.kind != "unknown" or attempt >= engine.max_restarts):
                break  # another start would fare no better
        raise error

    def _recover(self, asked: Endpoint, record: Json, restarts: Iterator[int]) -> bool:
        """Diagnose a failed request, and replace the server if it no longer generates."""
        if not self.profile.launches or not unanswered(record):
            return self._explain(record, None)
        server = next((s for s in registry.known() if s.mark == asked.start), None)
        if server is None:  # by `server down`, or it died and another command cleared it
            raise Failed("The server is gone. Finished requests are stored, and a resume goes on.")
        trouble = asked.unhealthy(self.profile.engine.health_timeout_s)
        if trouble is None:
            return self._explain(record, Path(server.log))
        error = self._lost(server, trouble)
        self.record_failure(error, f"after {record['id']} {record['attempt']}")
        if (restart := next(restarts)) > self.profile.engine.max_restarts:
            raise error
        print(f"{error}\nRestart {restart} of at most {self.profile.engine.max_restarts}.")
        return True

    def _explain(self, record: Json, log: Path | None) -> bool:
        found = diagnose_request(record, log)
        told = self.run.read().get("unplanned", ())
        error = ServerFailed(f"A {record['kind']} request got no answer.", found)
        if [self.stage, found.kind] not in told and not self.planned:
            print(error)
        self.record_failure(error)
        return False

    @staticmethod
    def _lost(server: Server, trouble: str) -> ServerFailed:
        state = "generates no token" if server.alive else "has exited"
        diagnosis = diagnose_file(Path(server.log))
        if diagnosis.kind in ("none", "unknown") and server.alive:
            diagnosis = Diagnosis("not_generating", {}, diagnosis.evidence, NOT_GENERATING_FIX)
        server.stop()
        return ServerFailed(f"The server {state}: {trouble.rstrip('.')}.", diagnosis, server.log)


def capture(error: ServerFailed) -> Json:
    """What is kept of a failure."""
    log = Path(error.log) if error.log else None
    return {
        "what": error.what,
        "diagnosis": asdict(error.diagnosis),
        "excerpt": logs.excerpt(log, 12) if log else [],
        "log": log.name if log else None,
    }
