"""The kinds of engine: each one's command line, its interpreter, and the GPUs that it runs on.

Opening a profile that has `releases` looks for the interpreter, and must load little. So the
modules for weights and GPUs are imported where they are used.
"""

from __future__ import annotations

import functools
import json
import math
import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab.base import files
from dsv4lab.base.files import Json, expand
from dsv4lab.errors import Failed
from dsv4lab.profile.schema import Engine, Profile
from dsv4lab.server import installing, launcher
from dsv4lab.server.machine import packages

if TYPE_CHECKING:
    from dsv4lab.server.machine.gpus import Gpu

USUAL_PLACES = ("/opt/venv/bin", "/opt/conda/bin", "/usr/local/bin", "/usr/bin")
OWN_BIN = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None  # the workbench's
LOOKS_LIKE_A_FLAG = re.compile(r"-[^\d.]")


@dataclass(frozen=True)
class EngineKind:
    """One entry of engines.yaml, which explains the fields."""

    label: str
    entries: dict[str, list[str]] = field(default_factory=dict)
    is_vllm: bool = False
    named_by_folder: bool = False


ENGINES = {name: EngineKind(**e) for name, e in files.data_beside(__file__, "engines.yaml").items()}


def is_vllm(profile: Profile) -> bool:
    return ENGINES[profile.engine.kind].is_vllm


def is_vllm_for_a_gpu(profile: Profile) -> bool:
    """Whether it is a vLLM of the user's own. The one that we install runs on a CPU."""
    return is_vllm(profile) and bool(profile.engine.python or not profile.engine.install)


def label(profile: Profile) -> str:
    return ENGINES[profile.engine.kind].label


# The command line


def served_name(profile: Profile) -> str:
    """The name that a request gives as its model."""
    from dsv4lab.server import weights

    if ENGINES[profile.engine.kind].named_by_folder:
        return str(weights.tree_location(profile.model))
    return profile.model.served_name or weights.title(profile.model)


def flag_words(flags: Json) -> list[str]:
    """A profile's flags as words: {"max-num-seqs": 8} gives ["--max-num-seqs", "8"]."""
    words = []
    for name, value in flags.items():
        items = value if isinstance(value, list) else [value]
        texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
        if isinstance(value, bool) and "." not in name:  # a stored run may have dotted flags
            words.append(f"--{name}" if value else f"--no-{name}")
        elif name == "middleware" or (len(texts) == 1 and LOOKS_LIKE_A_FLAG.match(texts[0])):
            # vLLM takes one middleware a flag, and would take -x alone for another flag.
            words += [f"--{name}={text}" for text in texts]
        else:
            words += [f"--{name}", *texts]
    return words


def argv(profile: Profile, python: str | None, model: str, host: str, port: int | str) -> list[str]:
    """The command that serves the folder `model` with the profile's flags.

    With no `python`, it is the words after `vllm serve`, which an image's entrypoint takes.
    """
    kind = ENGINES[profile.engine.kind]
    words = [python, "-m", *kind.entries[profile.engine.entry]] if python else []
    words.append(model)
    if not (python and kind.named_by_folder):
        words += ["--served-model-name", served_name(profile)]
    return [*words, "--host", host, "--port", str(port), *flag_words(profile.engine.flags)]


def variables(engine: Engine) -> dict[str, str]:
    """The environment that the engine gets. Only one on this machine inherits the user's."""
    if launcher.of_engine(engine).is_on_this_machine:
        return {**os.environ, **engine.env}
    return dict(engine.env)


# The interpreter

describe = functools.cache(packages.of)  # an interpreter is asked only once


def find(engine: Engine) -> str | None:
    """The engine's interpreter: named by the profile, installed by us, or found on PATH."""
    if not launcher.of_engine(engine).is_on_this_machine:
        return None
    if engine.python:
        program = shutil.which(expand(engine.python))
        return str(Path(program).absolute()) if program else None
    if engine.install:
        return installing.python_in(installing.home(engine.install))
    for python in other_interpreters():
        if describe(python).get(engine.kind):
            return python
    return None


def require(engine: Engine) -> str:
    if python := find(engine):
        return python
    raise Failed(missing(engine))


def ensure(engine: Engine) -> str | None:
    """Install the engine if `engine.install` asks for it, and return its interpreter."""
    if engine.install and not engine.python and launcher.of_engine(engine).is_on_this_machine:
        installing.install_engine(engine.install)
    return find(engine)


def status(engine: Engine) -> str:
    """One sentence that names the engine's interpreter, or says why there is none."""
    if python := find(engine):
        return f"Engine interpreter: {python}"
    return launcher.of_engine(engine).why_no_interpreter or missing(engine)


def missing(engine: Engine) -> str:
    """The message that says why no interpreter was found, and what to do."""
    if engine.python:
        return f"engine.python is {engine.python}, and there is no such program."
    if engine.install:
        return (
            f"The engine {engine.install} is not installed yet. "
            "Run notebooks/01_environment.ipynb first, or `dsv4lab setup PROFILE`."
        )
    return (
        f"No interpreter on this machine has {engine.kind} (looked on PATH and in "
        f"{', '.join(USUAL_PLACES)}). Name one with --set engine.python=/path/to/python."
    )


def in_image(profile: Profile) -> Json | None:
    """The versions that are known of the engine's image. None where it runs in no container."""
    return launcher.load(profile).image_packages()


def other_interpreters() -> list[str]:
    """Interpreters outside the workbench's own environment, in PATH's order."""
    folders = [*os.get_exec_path(), str(Path(sys.base_prefix, "bin")), *USUAL_PLACES]
    by_target: dict[tuple[Path, Path], str] = {}
    for folder in map(Path, filter(None, folders)):
        for python in (folder / "python3", folder / "python"):
            if folder != OWN_BIN and os.access(python, os.X_OK):
                by_target.setdefault((folder.resolve(), python.resolve()), str(python.absolute()))
    return list(by_target.values())


# The GPUs


@functools.cache
def gpus(python: str | None) -> list[Gpu]:
    """The GPUs that this interpreter could use. Importing torch is the slow, last resort."""
    if python and str(describe(python).get("torch")).endswith("+cpu"):
        return []
    from dsv4lab.server.machine import gpus as machine_gpus

    cards, _ = machine_gpus.find()
    has_an_architecture = any(card.architecture for card in cards)
    if python and not has_an_architecture and Path("/dev/kfd").exists():
        by_torch = packages.ask_torch(python, timeout_s=120).json() or {}
        return [machine_gpus.Gpu(**card) for card in by_torch.get("gpus", ())] or cards
    return cards


def gpus_wanted(engine: Engine) -> int:
    ways = ("tensor", "pipeline", "data")
    return int(math.prod(engine.flags.get(f"{way}-parallel-size", 1) for way in ways))


def visible(engine: Engine, count: int) -> list[int] | None:
    """Which of the machine's `count` GPUs the engine sees, in its order. None when not known."""
    env = variables(engine)
    indices = list(range(count))
    # ROCR's list is applied first, and HIP's then counts within what is left.
    hip = env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES")
    for listed in filter(None, (env.get("ROCR_VISIBLE_DEVICES"), hip)):
        words = [word.strip() for word in listed.split(",") if word.strip()]
        if not all(word.isdecimal() and int(word) < len(indices) for word in words):
            return None  # named by UUID, or by numbers from outside this container
        indices = [indices[int(word)] for word in words]
    return indices


def its_gpus(engine: Engine, cards: list[Gpu]) -> list[Gpu]:
    """The cards that the engine runs on. Empty when that is not known."""
    if len(cards) > 1:
        cards = [cards[index] for index in visible(engine, len(cards)) or ()]
    return cards[: gpus_wanted(engine)]


def gpu_memory(engine: Engine) -> list[tuple[int, int]]:
    """The used and total bytes of each card that the engine runs on."""
    if not gpus(find(engine)):
        return []
    from dsv4lab.server.machine import gpus as machine_gpus

    cards = its_gpus(engine, machine_gpus.in_use())
    return [(c.used_bytes, c.total_bytes) for c in cards if c.used_bytes and c.total_bytes]
