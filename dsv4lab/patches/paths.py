"""Finds the installed file that a user means, from the end of its path or from a diff's header.

A result is a path in the overlay, which starts with the package: vllm/envs.py.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from dsv4lab.base import overlay
from dsv4lab.errors import BadInput, suggest
from dsv4lab.patches import PACKAGES, Install, Source

if TYPE_CHECKING:
    from unidiff.patch import PatchedFile


def installed_path(name: str, install: Install) -> str:
    """The one installed file whose path ends like this, or that is this module."""
    for path in (in_a_package(name, install), in_a_package(f"vllm/{name}", install)):
        if path and Source(install.roots).exists(path):
            return path
    every_path: list[str] = []
    for package, root in install.roots.items():
        every_path += overlay.listing(root, f"{package}/")
    as_path = f"/{name.lstrip('/')}"
    as_module = f"/{name.replace('.', '/')}.py"
    matches = sorted(path for path in every_path if f"/{path}".endswith((as_path, as_module)))
    if len(matches) > 1:
        raise BadInput(f"{name} could be {len(matches)} files, such as {', '.join(matches[:5])}.")
    if not matches:
        file_names = {path.rpartition("/")[2] for path in every_path}
        hint = suggest(PurePosixPath(name).name, file_names, 0.8)
        raise BadInput(f"{' and '.join(install.roots) or 'The image'} has no file {name}.{hint}")
    return matches[0]


def in_a_package(name: str, install: Install) -> str | None:
    """The end of a path, from its package on. /src/vllm/vllm/envs.py gives vllm/envs.py."""
    parts = PurePosixPath(name).parts
    starts = [n for n, part in enumerate(parts[:-1]) if part in PACKAGES and ".." not in parts[n:]]
    ends = ["/".join(parts[start:]) for start in starts]
    installed = [end for end in ends if Source(install.roots).exists(end)]
    # A new file belongs to the last package in its path. vLLM holds a copy of triton_kernels.
    innermost = [end for end in reversed(ends) if not end.startswith("triton_kernels/")]
    candidates = [*installed, *innermost, *ends]
    return candidates[0] if candidates else None


def of_diff(parts: Sequence["PatchedFile"], install: Install) -> list[str | None]:
    """The file that each part of a diff is for. None for a checkout's tests, docs and the like."""
    from dsv4lab.patches import diffs

    places = [diffs.place_in_tree(part) for part in parts]
    package = _package_at_the_root([place for place in places if place], install)
    paths = []
    for part, place in zip(parts, places, strict=True):
        if place and package:
            paths.append(in_a_package(f"{package}/{place}", install))
        elif place:
            paths.append(in_a_package(place, install) if _names_its_package(place) else None)
        else:
            paths.append(_of_two_files(diffs.sides(part), install, is_alone=len(parts) == 1))
    return paths


def _names_its_package(place: str) -> bool:
    return place.startswith(PACKAGES) or "-packages/" in place


def _package_at_the_root(places: list[str], install: Install) -> str | None:
    """The package whose own folder the diff was made in, as `git diff --relative` does."""
    if any(map(_names_its_package, places)):
        return None
    for package in PACKAGES:
        if any(Source(install.roots).exists(f"{package}/{place}") for place in places):
            return package
    return None


def _of_two_files(sides: list[str], install: Install, is_alone: bool) -> str | None:
    """The file that `diff -u OLD NEW` is for."""
    candidates = list(filter(None, [in_a_package(side, install) for side in sides]))
    if candidates:
        return next(filter(Source(install.roots).exists, candidates), candidates[0])
    if not is_alone:
        return None
    try:  # they are two loose files, of which one has the installed file's name
        return installed_path(PurePosixPath(sides[0]).name, install)
    except BadInput:
        return installed_path(PurePosixPath(sides[-1]).name, install)
