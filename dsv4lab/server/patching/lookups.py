"""Questions about the catalogue of patches, a pack, an image and vLLM's source.

None needs a survey. Each loads only the part of patches/ that has the answer.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.version import Version

    from dsv4lab.base.files import Json
    from dsv4lab.patches import Install
    from dsv4lab.profile import Profile

__all__ = [
    "has_dspark",
    "has_edit",
    "has_file",
    "image_packages",
    "image_version",
    "in_image",
    "install_at",
    "known_flags",
    "known_variables",
    "pack_contents",
    "parse_version",
    "require_patch_ids",
    "skipped",
    "slowed_kernel",
]

# Which vLLM it is


def parse_version(text: str) -> Version:
    """A version of vLLM. Raises BadInput if the text is none."""
    from dsv4lab import patches

    return patches.parse_version(text)


def install_at(folder: Path) -> Install:
    """The vLLM in a folder that holds vllm/ and its dist-info."""
    from dsv4lab import patches

    return patches.install_at(folder)


def install_of(packages: Json) -> Install | None:
    """The vLLM among an interpreter's packages, as `engines.describe` gives them."""
    roots = {name: Path(path) for name, path in packages.get("folders", {}).items() if path}
    if "vllm" not in roots or not packages.get("vllm"):
        return None

    from dsv4lab.patches import Install

    return Install(parse_version(packages["vllm"]), roots)


def in_image(profile: Profile) -> Install | None:
    """The vLLM of `stack.image`, where its version is known."""
    version = image_version(profile.stack.image) or profile.patches.pack_version
    if not version:
        return None

    from dsv4lab.patches import Install

    return Install(parse_version(version), {}, unseen=True)


def image_packages(image: str | None) -> dict[str, str]:
    """The versions of packages that an image's digest or tag tells."""
    if not image:
        return {}

    from dsv4lab.patches import images

    return images.packages(image)


def image_version(image: str | None) -> str | None:
    """The version of vLLM that an image's digest or tag tells."""
    return image_packages(image).get("vllm")


# What its source says


def has_file(install: Install, path: str) -> bool:
    """Whether the installation has a file such as vllm/envs.py."""
    from dsv4lab.patches import Source

    return Source(install.roots).exists(path)


def known_flags(install: Install) -> set[str]:
    """The flags of `vllm serve`. Empty where its parser cannot be read."""
    from dsv4lab.patches import options

    return options.flags(install)


def known_variables(install: Install) -> set[str] | None:
    """The VLLM_ variables that this vLLM reads. None where its list of them cannot be read."""
    from dsv4lab.patches import options

    return options.variables(install)


def has_dspark(install: Install) -> bool:
    """Whether this vLLM can run DSpark on ROCm."""
    from dsv4lab.patches import Source, catalogue

    return catalogue.has_dspark(Source(install.roots))


# The catalogue, and packs


def require_patch_ids(ids: Iterable[str]) -> None:
    """Raise BadInput if one of these names no patch."""
    if ids := list(ids):
        from dsv4lab.patches import catalogue

        catalogue.require(ids)


def skipped(profile: Profile) -> list[str]:
    """The ids that patches.skip names, with `all` spelt out. Raises BadInput for an unknown one."""
    if not profile.patches.skip:
        return []

    from dsv4lab.patches import catalogue

    return catalogue.skipped(profile.patches.skip)


def has_edit(id: str) -> bool:
    """Whether patches.enable can build this patch. Otherwise a pack or a tryout supplies it."""
    from dsv4lab.patches import catalogue

    return catalogue.patches()[id].edit is not None


def slowed_kernel(id: str) -> str | None:
    """The GPU kernel that a patch replaces with slower code. None too for an id that is unknown."""
    from dsv4lab.patches import catalogue

    patch = catalogue.patches().get(id)
    return patch.slows if patch else None


def pack_contents(folder: Path) -> dict[Path, bytes]:
    """The files that make up an overlay pack, by their paths within it."""
    from dsv4lab.patches import pack_folder

    return pack_folder.contents(folder)
