"""An engine that runs in a container, under Docker Compose."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab.base.files import Json
from dsv4lab.server import patching
from dsv4lab.server.command import Command
from dsv4lab.server.launcher.ours import LockWatch, OurLauncher, machine_of

if TYPE_CHECKING:
    from dsv4lab.server.preflight.problems import Checklist
    from dsv4lab.server.registry import RunningServer
    from dsv4lab.server.stack import Project

UP = ("up", "--abort-on-container-exit", "--no-log-prefix", "--force-recreate")


class ComposeLauncher(OurLauncher):
    @cached_property
    def _project(self) -> Project:
        from dsv4lab.server.stack import Project

        return Project(self.profile)

    def checklist(self) -> Checklist:
        from dsv4lab.server.preflight import compose

        return compose.CHECKLIST

    def machine(self) -> Json:
        return machine_of(None, {"vllm": patching.image_version(self.profile.stack.image)})

    def image_packages(self) -> Json:
        return patching.image_packages(self.profile.stack.image)

    def require_interpreter(self) -> str:
        return ""  # the image has its own

    def command(self, python: str) -> Command:
        compose = self._project.command()
        return Command([*compose, *UP], {}, cleanup=[*compose, "down"])

    def software(self, python: str) -> bytes:
        return self._project.checksums()

    def clear_stale_locks(self) -> None:
        """A container has files of its own."""

    def unbuilt_patches(self) -> None:
        """Patched files are mounted one by one, so there is no overlay."""

    def write_files(self) -> None:
        self._project.write()

    def with_secrets(self, argv: list[str], flags: Json) -> list[str]:
        return argv  # Compose fills them in itself

    def lock_watch(self) -> LockWatch:
        return lambda read_log: None  # a path in its log is not one of this machine

    def require_own_port(self, server: RunningServer) -> None:
        """Docker listens for the container, so nothing shows whose the port is."""

    def traces_flag(self) -> str:
        return self._project.traces_inside

    def traces_folder(self, server: RunningServer) -> Path:
        return self._project.traces_outside
