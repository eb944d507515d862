"""The server on which a fault showed, as a maintainer needs to know it."""

import contextlib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dsv4lab import workspace
from dsv4lab.base import files, processes
from dsv4lab.base.files import Json
from dsv4lab.errors import LabError
from dsv4lab.profile import Profile, launch_paths
from dsv4lab.profile.flags import decoded, speculation
from dsv4lab.report import reproduction
from dsv4lab.runs import Run
from dsv4lab.server import (
    engines,
    launcher,
    own_patches,
    patching,
    pinning,
    snapshot,
    surroundings,
    weights,
)
from dsv4lab.server.command import Command
from dsv4lab.server.machine import packages
from dsv4lab.tools.diagnosis import logs

COLLECT_ENV_S = 120
LOG_LINES = 2000  # that are attached
MOST_TRACEBACK_LINES = 60
TRACEBACK = "Traceback (most recent call last)"


@dataclass
class Setting:
    run: Run
    profile: Profile  # of that server, which may not be the run's own
    record: Any

    @property
    def is_ours(self) -> bool:
        return launcher.of(self.profile).starts_server

    @cached_property
    def machine(self) -> Json:
        """Its hardware and versions. A point of a sweep or a bisection may have another engine."""
        of_the_run = self.run.read().get("machine", {})
        return of_the_run | pinning.other_engine(self.run, self.profile)

    @property
    def model(self) -> str:
        if self.is_ours:
            return weights.title(self.profile.model)
        return str(self.run.read().get("served_by", {}).get("model") or self.served_name)

    @property
    def served_name(self) -> str:
        if self.is_ours:
            return engines.served_name(self.profile)
        known = self.record.get("served_model") or self.run.read().get("served_model")
        return str(known or self.profile.model.served_name or "")

    @property
    def is_stand_in(self) -> bool:
        return self.profile.model.stand_in or self.run.read().get("served_by", {}).get(
            "stand_in", False
        )

    @property
    def shows_speculation(self) -> bool:
        """Whether a server that is launched like this one speculates, and says so in /metrics."""
        flags = self.profile.engine.flags
        has_metrics = engines.is_vllm(self.profile) and not flags.get("disable-log-stats")
        return self.is_ours and has_metrics and bool(speculation(flags))

    def versions(self) -> dict[str, str]:
        """What is known of the hardware and the software, by label."""
        report = self.run.path / "env_report.json"
        reported = files.read_json(report) if report.exists() else {}
        known = files.section(reported, "engine") | self.machine
        rows = {label: known.get(name) for name, label in packages.LABELS.items()}
        rows["Hardware"] = known.get("hardware")
        rows["System"] = reported.get("system")
        if not launcher.of(self.profile).is_on_this_machine:
            rows["Image"] = self.profile.stack.image if self.is_ours else None
        revision = self.profile.model.revision
        if self.profile.model.id == self.run.profile.model.id:
            revision = reproduction.revision(self.run) or revision
        rows["Model"] = f"{self.model} at {revision}" if revision and self.is_ours else self.model
        rows["Found with"] = f"dsv4lab {self.run.read().get('workbench', workspace.version())}"
        return {label: str(value) for label, value in rows.items() if value}

    def launch(self) -> str | None:
        """The launch as a maintainer would type it. None for someone else's server."""
        if not self.is_ours:
            return None
        model = self.profile.model
        flags = dict(self.profile.engine.flags)
        is_on_a_hub = model.source in ("huggingface", "modelscope")
        if is_on_a_hub and model.revision:
            flags["revision"] = model.revision
        if model.overrides and engines.is_vllm(self.profile):
            given = flags.get("hf-overrides")
            of_the_flag = decoded(given) if isinstance(given, str) else given
            flags["hf-overrides"] = model.overrides | files.section(of_the_flag)
        program = "vllm" if engines.is_vllm(self.profile) else self.profile.engine.kind
        words = [program, "serve", self.model if is_on_a_hub else f"/path/to/{self.model}"]
        if engines.is_vllm(self.profile) and self.served_name != words[-1]:
            words += ["--served-model-name", self.served_name]
        variables = snapshot.variables(self.run) | self.profile.engine.env
        return str(Command(words + engines.flag_words(flags), variables))

    @property
    def names_a_local_file(self) -> bool:
        """Whether a flag or a variable names a file of this machine, such as a chat template."""
        launch = {"engine": {"flags": self.profile.engine.flags, "env": self.profile.engine.env}}
        return any(os.path.isfile(path) for _, path in launch_paths.needed(launch))  # noqa: PTH113

    @cached_property
    def patched(self) -> list[Json] | None:
        """The files that differ from the installed vLLM's. None if that is not known."""
        if not self.is_ours:
            return None
        own = self.run.profile
        if (self.profile.patches, self.profile.engine.python) == (own.patches, own.engine.python):
            return reproduction.overlay(self.run)
        with contextlib.suppress(LabError):
            if self._is_still_here:
                return patching.stored_files(patching.plan(self.profile))
        return None

    @cached_property
    def _is_still_here(self) -> bool:
        """Whether this machine, the engine's source and the user's diffs are the run's."""
        if not pinning.machine(self.profile) or pinning.moved(self.run, self.run.profile):
            return False
        then = self.run.read().get("surroundings", {})
        now = surroundings.of_the_source(self.profile, self.run.profile)
        was_edited = any(then.get(name, now[name]) != now[name] for name in now)
        return not (was_edited or own_patches.were_edited(self.run, self.run.profile))

    def patch_names(self) -> list[str]:
        names = [name for file in self.patched or () for name in file["patches"].split(", ")]
        return sorted(set(names))

    def collect_env(self) -> str | None:
        """The output of vLLM's own collect_env, which its issue form asks for."""
        python = engines.find(self.profile.engine)
        if not (python and engines.is_vllm(self.profile) and self._is_still_here):
            return None
        argv = [python, "-m", "vllm.collect_env"]
        output = processes.run(argv, COLLECT_ENV_S, self.profile.engine.env)
        return None if output.problem else output.text

    @cached_property
    def failure(self) -> Any:
        """The record of the server's failure that goes with the fault, if there is one."""
        if self.record.get("kind") == "failure":
            return self.record
        id = self.record.get("id")
        for failure in reversed(self.run.records.of("failure")):
            if id and (failure.get("of_request") == id or id in failure.get("id", "").split()):
                return failure
        return None

    def log(self) -> str:
        """The end of that server's log."""
        launches = self.run.records.of("launch")
        names = [each["log"] for each in launches if each["start"] == self.record.get("start")]
        if self.failure and self.failure["log"]:
            names.append(self.failure["log"])
        path = self.run.path / "logs" / Path(names[-1]).name if names else None
        return (
            logs.tail(path, LOG_LINES) if path and path.is_file() and not path.is_symlink() else ""
        )

    def traceback(self) -> str:
        """The traceback of the failure's own exception, or else the end of the log."""
        if not self.failure:
            return ""
        exception = self.failure["diagnosis"]["exception"][:60]
        lines = self.log().split("\n")
        ends = [n for n, line in enumerate(lines) if exception and exception in line]
        starts = [n for n, line in enumerate(lines) if TRACEBACK in line]
        for end in ends:
            if earlier := [start for start in starts if start < end]:
                return _shortened(_without_prefix(lines[earlier[-1] : end + 1]))
        return "\n".join(self.failure["excerpt"])


def _without_prefix(lines: list[str]) -> list[str]:
    """vLLM starts each line of a traceback with the same process, time and place."""
    prefix = lines[0].partition(TRACEBACK)[0]
    return [line.removeprefix(prefix) for line in lines]


def _shortened(lines: list[str]) -> str:
    lines = [line for line in lines if not re.fullmatch(r"[ ~^]+", line)]
    if len(lines) > MOST_TRACEBACK_LINES:
        lines = [lines[0], "  [earlier frames are in server.log]", *lines[-MOST_TRACEBACK_LINES:]]
    return "\n".join(lines)
