"""The command line and environment that a profile's engine is started with."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab import privacy, workspace
from dsv4lab.prepare import tree
from dsv4lab.profile import Profile
from dsv4lab.serving import engines, patching, stack
from dsv4lab.serving.arguments import flag_words, served_name

ANY_PORT = "<a free port>"
ENTRIES = {
    "api_server": ("vllm.entrypoints.openai.api_server", "--model"),
    "serve": ("vllm.entrypoints.cli.main", "serve"),
}


@dataclass(frozen=True)
class Command:
    """`env` holds only what is added to the user's own environment."""

    argv: list[str]
    env: dict[str, str]
    cleanup: list[str] = field(default_factory=list)  # run once its processes have ended

    def __str__(self) -> str:
        words = [f"{k}={shlex.quote(v)}" for k, v in privacy.mask_variables(self.env).items()]
        return " ".join([*words, shlex.join(self.argv)]).replace(" --", " \\\n  --")

    def on_port(self, port: int) -> list[str]:
        return [str(port) if word == ANY_PORT else word for word in self.argv]

    def full_env(self) -> dict[str, str]:
        """The user's environment, less what belongs to the workbench's own interpreter."""
        env = {k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "MPLBACKEND")}
        ours = str(Path(sys.prefix, "bin")) if sys.prefix != sys.base_prefix else None
        path = [self.argv[0].rpartition("/")[0], *(p for p in os.get_exec_path() if p != ours)]
        env["PATH"] = os.pathsep.join(filter(None, path))
        for name in ("NO_PROXY", "no_proxy"):
            env[name] = ",".join(filter(None, [env.get(name), "127.0.0.1,localhost,::1"]))
        return env | self.env


def build(profile: Profile, python: str) -> Command:
    if profile.engine.launcher == "compose":
        compose = stack.compose_command(stack.launch_folder(profile))
        up = ["up", "--abort-on-container-exit", "--no-log-prefix", "--force-recreate"]
        return Command([*compose, *up], {}, [*compose, "down"])
    engine, model = profile.engine, str(tree.location(profile.model))
    if engine.kind == "transformers":
        entry = ["transformers.cli.transformers", "serve", model]
    else:
        entry = [*ENTRIES[engine.entry], model]
        entry += ["--served-model-name", served_name(profile)]
    address = ["--host", engine.host, "--port", str(engine.port or ANY_PORT)]
    env = {**workspace.NO_TELEMETRY, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **engine.env}
    env |= patching.variables(patching.plan(profile), env)
    return Command([python, "-m", *entry, *address, *flag_words(engine.flags)], env)


def describe(profile: Profile) -> str:
    if not profile.launches:
        return f"# Nothing is launched: the server at {profile.engine.url} is someone else's."
    return str(build(profile, engines.find(profile.engine) or "python3"))
