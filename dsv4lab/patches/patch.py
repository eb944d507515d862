"""What a patch is, and the installed vLLM that it is checked against."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

from packaging.version import InvalidVersion, Version

from dsv4lab.errors import BadInput
from dsv4lab.files import Json, expand
from dsv4lab.patches.source import Source

Status = Literal["needed", "fixed_upstream", "use_flag", "not_applicable", "optional", "review"]


@dataclass(frozen=True)
class Finding:
    status: Status
    reason: str


# What a check says of source that this patch has already been applied to.
PATCHED = Finding("fixed_upstream", "This source already carries the workbench's fix.")


@dataclass(frozen=True)
class Context:
    """The source that a patch reads and edits, and how the engine will be started."""

    source: Source
    version: Version
    gpu: str | None  # an AMD architecture such as gfx942
    flags: Json | None = None  # as a profile holds them; None stands for any flags

    def launched_with(self, test: Callable[[Json], object]) -> bool:
        return self.flags is None or bool(test(self.flags))


@dataclass(frozen=True, kw_only=True)
class About:
    """What a module of the catalogue tells the user about its patch."""

    symptom: str
    applies: str  # versions, architectures and flags, in words
    risk: str
    evidence: str
    files: tuple[str, ...]  # where the defect lives, in any version; a pack may replace these
    upgrade: str | None = None  # the release to move to, where that is the better cure
    slows: str | None = None  # the kernel that it replaces with slower code
    rocm_only: bool = True


@dataclass(frozen=True)
class Patch(About):
    """A patch with its code. `check` only reads. Both raise Unrecognised rather than guess."""

    id: str
    check: Callable[[Context], Finding]
    edit: Callable[[Source], None] | None  # None: only an overlay pack can supply it


@dataclass(frozen=True)
class Install:
    """Where a vLLM is installed, and its version. Both are found without importing it."""

    version: Version
    roots: dict[str, Path]  # each package's own folder
    unseen: bool = False  # it is in an image, and only its version is known

    @property
    def site(self) -> Path:
        return self.roots["vllm"].parent

    def root(self, package: str) -> Path | None:
        folder = self.roots.get(package, self.site / package)
        return folder if folder.is_dir() else None


def parse_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise BadInput(f"{text!r} is not a version such as 0.26.0.") from None


def at(folder: Path) -> Install:
    """The vLLM in a folder that holds vllm/ and its dist-info."""
    folder = expand(folder).absolute()
    if folder.name == "vllm" and (folder / "__init__.py").is_file():
        folder = folder.parent
    if not (folder / "vllm" / "__init__.py").is_file():
        raise BadInput(f"{folder} holds no vllm/ package.")
    installed = distributions(path=[str(folder)])
    named = [d for d in installed if re.fullmatch(r"vllm([-_](cpu|rocm))?", d.name or "")]
    if not named:
        raise BadInput(f"{folder} holds no dist-info for vllm, so its version is unknown.")
    roots = {name: folder / name for name in ("vllm", "aiter", "triton_kernels")}
    return Install(parse_version(named[0].version), {n: p for n, p in roots.items() if p.is_dir()})


def of(packages: Json) -> Install | None:
    """The vLLM of an interpreter, from what `environment.packages` found there."""
    roots = {name: Path(path) for name, path in packages.get("folders", {}).items() if path}
    if "vllm" not in roots or not packages.get("vllm"):
        return None
    return Install(parse_version(packages["vllm"]), roots)
