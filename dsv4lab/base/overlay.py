"""A tree of links to another folder's files, with a few real files in place of some of them.

Directories are real and each file is its own link, so nothing written in the tree can reach the
original. Deleting the tree undoes everything.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput

MANIFEST = ".dsv4lab-tree.json"


@dataclass
class Built:
    path: Path
    linked: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    files: list[Json] = field(default_factory=list)  # of an overlay: patches, sha256 and diff


def listing(source: Path, prefix: str = "", bytecode: bool = False) -> dict[str, Path]:
    """The files under `source`, by relative name. Hidden ones are left out."""
    paths = {}
    skipped = None if bytecode else "__pycache__"
    for folder, subfolders, names in os.walk(source, followlinks=True):
        subfolders[:] = [name for name in subfolders if name[0] != "." and name != skipped]
        inside = prefix + folder[len(str(source)) + 1 :]
        for name in names:
            if name[0] != ".":
                relative = f"{inside}/{name}".replace("//", "/").lstrip("/")
                paths[relative] = Path(folder, name)
    return paths


def overlaps(first: Path, second: Path) -> bool:
    """Whether one of the two folders lies in the other."""
    first = first.resolve()
    second = second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def build(tree: Path, links: Mapping[str, Path], real: Mapping[str, bytes]) -> Built:
    """Bring `tree` to this content. A file in it that we did not make is set aside, not lost."""
    built = Built(tree, sorted(links.keys() - real.keys()))
    wanted = {*links, *real}
    with FileLock(tree / ".dsv4lab-lock"):
        manifest = tree / MANIFEST
        ours = set(files.read_json(manifest)["files"]) if manifest.exists() else set()
        for folder in {(tree / name).parent for name in wanted}:
            _make_real_folder(tree, folder)
        for name in sorted(wanted):
            path = tree / name
            content = real[name] if name in real else links[name]
            if _already_is(path, content):
                continue
            if not path.is_symlink() and path.exists() and name not in ours:
                built.set_aside.append(_set_aside(path))
            path.unlink(missing_ok=True)
            if isinstance(content, bytes):
                files.write(path, content)
            else:
                path.symlink_to(content)
            built.changed.append(name)
        dangling = {path.name for path in tree.iterdir() if not path.exists()}
        for name in sorted((ours | dangling) - wanted):
            (tree / name).unlink(missing_ok=True)
            built.changed.append(name)
        if ours != wanted:
            files.write_json(manifest, {"files": sorted(wanted)})
    return built


def _already_is(path: Path, content: bytes | Path) -> bool:
    """Whether the path is a real file with these bytes, or a link to this path."""
    if path.is_symlink():
        return path.readlink() == content
    return isinstance(content, bytes) and path.is_file() and path.read_bytes() == content


def _set_aside(path: Path) -> str:
    """Rename a file to NAME.orig, or to NAME.orig.orig if that is taken. Return its new name."""
    spare = Path(f"{path}.orig")
    while spare.exists():
        spare = Path(f"{spare}.orig")
    return path.rename(spare).name


def _make_real_folder(tree: Path, folder: Path) -> None:
    path = tree
    for part in folder.relative_to(tree).parts:
        path /= part
        if path.is_symlink():
            path.unlink()
        if path.is_file():
            raise BadInput(f"{path} is a file, and the tree needs a folder there.")
        path.mkdir(exist_ok=True)
