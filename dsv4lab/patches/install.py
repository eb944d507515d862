"""Where a vLLM is installed, and which version it is, found without importing it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.version import InvalidVersion, Version

from dsv4lab.errors import BadInput
from dsv4lab.files import Json, expand


@dataclass(frozen=True)
class Install:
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
    named = [
        d
        for d in distributions(path=[str(folder)])
        if re.fullmatch(r"vllm([-_](cpu|rocm))?", d.name or "")
    ]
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
