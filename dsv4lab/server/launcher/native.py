"""An engine that runs in an interpreter of this machine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab import workspace
from dsv4lab.base import processes
from dsv4lab.base.files import Json
from dsv4lab.errors import Failed
from dsv4lab.server import build_locks, engines, offload, patching, weights
from dsv4lab.server.command import ANY_PORT, Command
from dsv4lab.server.launcher.ours import LockWatch, OurLauncher, machine_of

if TYPE_CHECKING:
    from dsv4lab.server.preflight.problems import Checklist
    from dsv4lab.server.registry import RunningServer

# For the engines that we install, which run on a CPU
ON_A_CPU = {
    # A waiting thread spins for milliseconds, which on a busy machine keeps the other off its core.
    "GOMP_SPINCOUNT": "3000",
    # Freed tensors are kept for reuse, in place of new pages from the system for each.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "1000000000",
}
NO_COMPILING = {"TORCH_COMPILE_DISABLE": "1"}  # even in eager mode, vLLM compiles its sampler
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # the miniature is so small that a second thread slows it
TRACES = "traces"  # within the folder that the engine runs in


class NativeLauncher(OurLauncher):
    def checklist(self) -> Checklist:
        from dsv4lab.server.preflight import native

        return native.CHECKLIST

    def machine(self) -> Json | None:
        python = engines.find(self.profile.engine)
        return machine_of(python, engines.describe(python)) if python else None

    def require_interpreter(self) -> str:
        return engines.require(self.profile.engine)

    def command(self, python: str) -> Command:
        engine = self.profile.engine
        env = self.variables()
        env |= patching.variables(patching.plan(self.profile), env)
        tree = str(weights.tree_location(self.profile.model))
        argv = engines.argv(self.profile, python, tree, engine.host, engine.port or ANY_PORT)
        return Command(argv, env)

    def variables(self) -> dict[str, str]:
        """What the engine gets beside the user's own environment, and the overlay's variables."""
        env = {**workspace.NO_TELEMETRY, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        if self.profile.engine.install:
            env |= self._variables_for_a_cpu()
        return env | self.profile.engine.env

    def _variables_for_a_cpu(self) -> dict[str, str]:
        """A variable that the user has exported keeps the user's value."""
        variables = dict(ON_A_CPU)
        if self.profile.engine.flags.get("enforce-eager"):
            variables |= NO_COMPILING
        if self.profile.model.source == "miniature":
            variables |= ONE_THREAD
        return {name: value for name, value in variables.items() if name not in os.environ}

    def software(self, python: str) -> Json:
        return engines.describe(python)

    def clear_stale_locks(self) -> None:
        """Clear the locks of AITER's builds in the overlay. Those elsewhere are the user's."""
        survey = patching.plan(self.profile)
        if survey and survey.files:
            build_locks.clear(patching.location(survey) / "aiter" / "jit")

    def unbuilt_patches(self) -> patching.Survey | None:
        survey = patching.plan(self.profile)
        return survey if survey and not patching.is_built(survey) else None

    def write_files(self) -> None:
        weights.build_tree(self.profile.model)
        if self.profile.engine.flags.get("kv-offloading-size"):
            offload.clear()

    def with_secrets(self, argv: list[str], flags: Json) -> list[str]:
        if flags == self.profile.engine.flags:
            return argv
        words = engines.flag_words(flags)
        return [*argv[: -len(words)], *words]  # the flags end the command

    def lock_watch(self) -> LockWatch:
        return build_locks.Watch().stuck_on

    def require_own_port(self, server: RunningServer) -> None:
        our_pids = {member.pid for member in processes.members(server.mark, server.leader)}
        if processes.listeners(server.port) - our_pids:
            raise Failed(
                f"Another program answers on port {server.port}. Choose another engine.port."
            )

    def traces_flag(self) -> str:
        return TRACES

    def traces_folder(self, server: RunningServer) -> Path:
        return server.folder / TRACES
