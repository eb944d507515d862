"""The command line and environment that a profile's engine is started with."""

from __future__ import annotations

import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsv4lab import privacy, workspace
from dsv4lab.prepare import download, tree
from dsv4lab.profile import Profile
from dsv4lab.serving import engines, patching

ANY_PORT = "<a free port>"


@dataclass(frozen=True)
class Command:
    """`env` holds only what is added to the user's own environment."""

    argv: list[str]
    env: dict[str, str]

    def __str__(self) -> str:
        words = [f"{k}={shlex.quote(v)}" for k, v in privacy.mask_variables(self.env).items()]
        return " ".join([*words, shlex.join(self.argv)]).replace(" --", " \\\n  --")

    def on_port(self, port: int) -> list[str]:
        return [str(port) if word == ANY_PORT else word for word in self.argv]

    def full_env(self) -> dict[str, str]:
        """The user's environment, less what belongs to the workbench's own interpreter."""
        env = {k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "MPLBACKEND")}
        ours = str(Path(sys.prefix, "bin")) if sys.prefix != sys.base_prefix else None
        path = [str(Path(self.argv[0]).parent), *(p for p in os.get_exec_path() if p != ours)]
        env["PATH"] = os.pathsep.join(path)
        for name in ("NO_PROXY", "no_proxy"):
            env[name] = ",".join(filter(None, [env.get(name), "127.0.0.1,localhost,::1"]))
        return env | self.env


def flag_words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            items = value if isinstance(value, list) else [value]
            words += [f"--{name}", *(i if isinstance(i, str) else json.dumps(i) for i in items)]
    return words


def served_name(profile: Profile) -> str:
    if profile.engine.kind == "transformers":  # it knows a model only by its folder
        return str(tree.location(profile.model))
    return profile.model.served_name or download.title(profile.model)


def build(profile: Profile, python: str) -> Command:
    engine, model = profile.engine, str(tree.location(profile.model))
    if engine.kind == "transformers":
        entry = ["transformers.cli.transformers", "serve", model]
    else:
        entry = ["vllm.entrypoints.openai.api_server", "--model", model]
        entry += ["--served-model-name", served_name(profile)]
    address = ["--host", engine.host, "--port", str(engine.port or ANY_PORT)]
    env = {**workspace.NO_TELEMETRY, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **engine.env}
    env |= patching.variables(patching.plan(profile), env)
    return Command([python, "-m", *entry, *address, *flag_words(engine.flags)], env)


def describe(profile: Profile) -> str:
    if not profile.launches:
        return f"# Nothing is launched: the server at {profile.engine.url} is someone else's."
    return str(build(profile, engines.find(profile.engine) or "python3"))
