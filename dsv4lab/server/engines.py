"""The kinds of engine: how each is found or installed, its command line, and its GPUs."""

import functools
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from dsv4lab import workspace
from dsv4lab.base import files, privacy, processes
from dsv4lab.base.files import Json, expand
from dsv4lab.errors import Failed
from dsv4lab.patches import pack
from dsv4lab.profile.schema import Engine, Profile
from dsv4lab.server import environment, indexes, weights
from dsv4lab.server.environment import Gpu

LOCKS = Path(__file__).parent / "locks"
TORCH, TORCH_LOCK = "torch==2.13.0+cpu", LOCKS / "torch.txt"
TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
USUAL_PLACES = ("/opt/venv/bin", "/opt/conda/bin", "/usr/local/bin", "/usr/bin")
OWN_BIN = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None  # the workbench's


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


def label(profile: Profile) -> str:
    return ENGINES[profile.engine.kind].label


def in_container(engine: Engine) -> bool:
    return engine.launcher == "compose"


def served_name(profile: Profile) -> str:
    """The name that a request gives as its model."""
    if ENGINES[profile.engine.kind].named_by_folder:
        return str(weights.tree_location(profile.model))
    return profile.model.served_name or weights.title(profile.model)


def flag_words(flags: Json) -> list[str]:
    words = []
    for name, value in flags.items():
        items = value if isinstance(value, list) else [value]
        texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
        if isinstance(value, bool) and "." not in name:  # a stored run may have dotted flags
            words.append(f"--{name}" if value else f"--no-{name}")
        elif name == "middleware" or (len(texts) == 1 and re.match(r"-[^\d.]", texts[0])):
            # vLLM takes one middleware a flag, and would take -x alone for another flag.
            words += [f"--{name}={text}" for text in texts]
        else:
            words += [f"--{name}", *texts]
    return words


def argv(profile: Profile, python: str | None, model: str, host: str, port: int | str) -> list[str]:
    """The command that serves the folder `model` with the profile's flags.

    With no `python`, it is the words after `vllm serve`, which an image's entrypoint takes.
    """
    engine, kind = profile.engine, ENGINES[profile.engine.kind]
    words = [python, "-m", *kind.entries[engine.entry], model] if python else [model]
    if not (python and kind.named_by_folder):
        words += ["--served-model-name", served_name(profile)]
    return [*words, "--host", host, "--port", str(port), *flag_words(engine.flags)]


def home(name: str) -> Path:
    """The folder of an engine that we install. A changed lock gets a new folder."""
    pins = files.digest(TORCH, (LOCKS / f"{name}.txt").read_text())[:8]
    return workspace.cache() / "engines" / f"{name}-{pins}"


def find(engine: Engine) -> str | None:
    """The engine's interpreter: named by the profile, installed by us, or found on PATH."""
    if not ENGINES[engine.kind].entries or in_container(engine):
        return None
    if engine.python:
        found = shutil.which(expand(engine.python))
        return str(Path(found).absolute()) if found else None
    if engine.install:
        return _installed_python(home(engine.install))
    return next((python for python in _candidates() if describe(python).get(engine.kind)), None)


def require(engine: Engine) -> str:
    if python := find(engine):
        return python
    raise Failed(missing(engine))


def status(engine: Engine) -> str:
    """One sentence that names the engine's interpreter, or says why there is none."""
    if not ENGINES[engine.kind].entries:
        return "The server is someone else's, so there is no engine here to look at."
    if in_container(engine):
        return "The engine runs in a container, whose packages are not looked at."
    python = find(engine)
    return f"Engine interpreter: {python}" if python else missing(engine)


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


describe = functools.cache(environment.packages)  # an interpreter is asked only once


@functools.cache
def gpus(python: str | None) -> list[Gpu]:
    """The GPUs that this interpreter could use. Importing torch is the slow, last resort."""
    if python and str(describe(python).get("torch")).endswith("+cpu"):
        return []
    cards = environment.find_gpus()[0]
    if python and not any(card.architecture for card in cards) and Path("/dev/kfd").exists():
        seen = processes.run([python, "-c", environment.ASK_TORCH], 120).json() or {}
        return [Gpu(**card) for card in seen.get("gpus", ())] or cards
    return cards


def gpus_wanted(engine: Engine) -> int:
    ways = ("tensor", "pipeline", "data")
    return int(math.prod(engine.flags.get(f"{way}-parallel-size", 1) for way in ways))


def variables(engine: Engine) -> dict[str, str]:
    """The environment that the engine gets. A container inherits none of ours."""
    return {**({} if in_container(engine) else os.environ), **engine.env}


def visible(engine: Engine, count: int) -> list[int] | None:
    """Which of the machine's `count` GPUs the engine sees, in its order. None when not known."""
    env, indices = variables(engine), list(range(count))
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
    indices = visible(engine, len(cards)) if len(cards) > 1 else range(len(cards))
    return [cards[index] for index in indices or ()][: gpus_wanted(engine)]


def gpu_memory(engine: Engine) -> list[tuple[int, int]]:
    """The used and total bytes of each card that the engine runs on."""
    cards = its_gpus(engine, environment.gpus_in_use()) if gpus(find(engine)) else []
    return [(c.used_bytes, c.total_bytes) for c in cards if c.used_bytes and c.total_bytes]


def in_image(profile: Profile) -> Json | None:
    """The versions that are known of the engine's image. None where it runs in no container."""
    return pack.image_packages(str(profile.stack.image)) if in_container(profile.engine) else None


def _candidates() -> list[str]:
    """Interpreters outside the workbench's own environment, in PATH's order."""
    folders = [*os.get_exec_path(), str(Path(sys.base_prefix, "bin")), *USUAL_PLACES]
    found: dict[tuple[Path, Path], str] = {}
    for folder in map(Path, filter(None, folders)):
        for python in (folder / "python3", folder / "python"):
            if folder != OWN_BIN and os.access(python, os.X_OK):
                found.setdefault((folder.resolve(), python.resolve()), str(python.absolute()))
    return list(found.values())


def ensure(engine: Engine) -> str | None:
    """Install the engine if `engine.install` asks for it, and return its interpreter."""
    if ENGINES[engine.kind].entries and engine.install and not engine.python:
        if not find(engine):
            install(LOCKS / f"{engine.install}.txt", home(engine.install), cpu_torch=True)
        at_start = (LOCKS / f"{engine.install}.pth").read_bytes()  # it shortens a launch
        for packages in home(engine.install).glob("lib/*/site-packages"):
            if not (path := packages / "dsv4lab.pth").exists() or path.read_bytes() != at_start:
                files.write(path, at_start)
    return find(engine)


def install(lock: Path, folder: Path, *, cpu_torch: bool = False) -> str:
    """Make an environment of a lock's packages, each checked by hash, and return its Python."""
    with FileLock(f"{folder}.lock"):
        if not _installed_python(folder):
            print(f"Installing the engine {lock.stem} into {folder}. This happens once.")
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--python", sys.executable, str(folder))
            if cpu_torch:
                _install_torch(folder)
            _install(folder, lock, "--require-hashes")
            (folder / ".ready").touch()
    return str(folder / "bin" / "python")


def _installed_python(folder: Path) -> str | None:
    python = folder / "bin" / "python"
    return str(python) if (folder / ".ready").exists() and python.exists() else None


def _install(folder: Path, lock: Path, *options: str) -> None:
    # Without bytecode, vLLM takes minutes to import.
    exactly = ("--no-deps", "--compile-bytecode", "--python", str(folder))
    uv("pip", "install", *exactly, *options, "--requirements", str(lock))


def _install_torch(folder: Path) -> None:
    """Install torch for the CPU. PyPI has no such build, so PyTorch's index is tried last."""
    for source in (["--no-index"], [], ["--default-index", TORCH_INDEX]):
        try:
            return _install(folder, TORCH_LOCK, *source)
        except Failed as error:
            problem = error
    raise Failed(
        f"{problem}\nNeither your package index nor PyTorch's gave {TORCH}. Download that wheel "
        "from a mirror of PyTorch's index, and name its folder, or the mirror's page of CPU "
        "wheels, in PIP_FIND_LINKS. The GPU profiles do not need it."
    )


def uv(*arguments: str) -> None:
    from uv import find_uv_bin

    if problem := indexes.run(find_uv_bin(), arguments):
        raise Failed(f"Installing failed: {privacy.redact(problem)}")


def unpacked(
    requirement: str, *options: str, sha256: Sequence[str] = (), cache: Path | None = None
) -> Path:
    """A folder in the cache that holds this one wheel's files, without its dependencies."""
    folder = (cache or workspace.cache()) / "wheels" / requirement.replace("==", "-")
    with FileLock(f"{folder}.lock"):
        if not (folder / ".ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            wanted = folder / ".wanted"
            files.write(wanted, requirement + "".join(f" --hash=sha256:{h}" for h in sha256))
            alone = ("--no-deps", "--no-cache", "--only-binary=:all:", "--python", sys.executable)
            uv("pip", "install", *alone, *options, "--target", str(folder), "-r", str(wanted))
            (folder / ".ready").touch()
    return folder
