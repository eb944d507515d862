"""A tree of links to another folder's files, with a few real files in place of some of them.

Directories are real and each file is its own link, so nothing written in the tree can reach the
original. Deleting the tree undoes everything.
"""

import itertools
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
    found, skipped = {}, None if bytecode else "__pycache__"
    for folder, subfolders, names in os.walk(source, followlinks=True):
        subfolders[:] = [name for name in subfolders if name[0] != "." and name != skipped]
        inside = prefix + folder[len(str(source)) + 1 :]
        for name in names:
            if name[0] != ".":
                found[f"{inside}/{name}".replace("//", "/").lstrip("/")] = Path(folder, name)
    return found


def overlaps(first: Path, second: Path) -> bool:
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def build(tree: Path, links: Mapping[str, Path], real: Mapping[str, bytes]) -> Built:
    """Bring `tree` to this content. A file in it that we did not make is set aside, not lost."""
    built = Built(tree, sorted(links.keys() - real.keys()))
    with FileLock(tree / ".dsv4lab-lock"):
        ours = set(files.read_json(tree / MANIFEST)["files"] if (tree / MANIFEST).exists() else ())
        wanted = {*links, *real}
        for folder in {(tree / name).parent for name in wanted}:
            _make_real_folder(tree, folder)
        for name in sorted(wanted):
            path = tree / name
            if path.is_symlink():
                if name not in real and path.readlink() == links[name]:
                    continue
            elif name in real and path.is_file() and path.read_bytes() == real[name]:
                continue
            elif path.exists() and name not in ours:
                spares = (Path(f"{path}{'.orig' * times}") for times in itertools.count(1))
                spare = next(spare for spare in spares if not spare.exists())
                built.set_aside.append(path.rename(spare).name)
            path.unlink(missing_ok=True)
            if name in real:
                files.write(path, real[name])
            else:
                path.symlink_to(links[name])
            built.changed.append(name)
        dangling = {path.name for path in tree.iterdir() if not path.exists()}
        for name in sorted((ours | dangling) - wanted):
            (tree / name).unlink(missing_ok=True)
            built.changed.append(name)
        if ours != wanted:
            files.write_json(tree / MANIFEST, {"files": sorted(wanted)})
    return built


def _make_real_folder(tree: Path, folder: Path) -> None:
    path = tree
    for part in folder.relative_to(tree).parts:
        path /= part
        if path.is_symlink():
            path.unlink()
        if path.is_file():
            raise BadInput(f"{path} is a file, and the tree needs a folder there.")
        path.mkdir(exist_ok=True)
