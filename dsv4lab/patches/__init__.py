"""What a patch is, and the installed source that it reads and edits.

Edits are held in memory and built into an overlay. The installed packages never change. The rest
of the workbench comes here through server/patching. In the order of the work:

    catalogue/     one module a patch, with a check and an edit
    sources.py     puts a pack, the catalogue, tables, the user's files and the kernels in a survey
    assessment.py  says whether the surveyed vLLM answers rightly, and status.py shows that
    building.py    writes the overlay, and naming.py names it for the ids of records
    runtime/       is copied into the overlay, and runs inside the engine. So is observer/
"""

import ast
import functools
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packaging.version import InvalidVersion, Version

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput

RUNTIME = Path(__file__).parent / "runtime"
RUNTIME_IN_OVERLAY = "vllm/_dsv4lab/"
PACKAGES = ("vllm", "aiter", "triton_kernels")  # those that can be patched
Definition = ast.FunctionDef | ast.ClassDef
_parse: Callable[[str], ast.Module] = functools.lru_cache(maxsize=128)(ast.parse)


class Unrecognised(Exception):
    """The source is not what a patch was written for. It is then left for review."""


def read_source(file: Path) -> str:
    """The text of a module, with plain line ends."""
    return files.as_text(file.read_bytes()).replace("\r\n", "\n")


class Source:
    """The files of installed packages. A path starts with the package: vllm/config/kernel.py."""

    def __init__(self, roots: Mapping[str, Path], overlay: Mapping[str, bytes] = {}) -> None:
        """`roots` has each package's folder. The modules of `overlay` replace installed ones."""
        self.roots = roots
        self.edited = {
            path: files.as_text(data) for path, data in overlay.items() if path.endswith(".py")
        }

    def installed(self, path: str) -> Path | None:
        package, _, inside = path.partition("/")
        file = self.roots[package] / inside if package in self.roots else None
        return file if file and file.is_file() else None

    def exists(self, path: str) -> bool:
        return path in self.edited or self.installed(path) is not None

    def first(self, *paths: str) -> str:
        """The first of these files that exists, or else the first. Files move between versions."""
        return next(filter(self.exists, paths), paths[0])

    def text(self, path: str) -> str:
        if path in self.edited:
            return self.edited[path]
        if not (file := self.installed(path)):
            raise Unrecognised(f"there is no {path}")
        try:
            return read_source(file)
        except OSError as error:
            raise Unrecognised(f"{path} cannot be read: {error}") from None

    def tree(self, path: str) -> ast.Module:
        """A file's syntax tree. It is cached and shared, so never change it in place."""
        try:
            return _parse(self.text(path))
        except (SyntaxError, ValueError) as error:
            raise Unrecognised(f"{path} does not parse: {error}") from None

    def lookup(self, path: str, name: str) -> Definition | None:
        """A function or class by dotted name, at any depth under its parent."""
        parent, _, last = name.rpartition(".")
        scope = self.lookup(path, parent) if parent else self.tree(path)
        if not scope:
            return None
        return next((each for each in _definitions(scope) if each.name == last), None)

    def find(self, path: str, name: str) -> Definition:
        if found := self.lookup(path, name):
            return found
        raise Unrecognised(f"{path} has no {name}")

    def write(self, path: str, text: str) -> None:
        self.edited[path] = text
        self.tree(path)  # raises if the new text does not parse

    def splice(self, path: str, start: int, stop: int | None, *new: str) -> None:
        """Put `new` in place of the lines [start:stop], which are counted from 0."""
        lines = self.text(path).split("\n")
        lines[start:stop] = new
        self.write(path, "\n".join(lines))

    def replace(self, path: str, node: ast.stmt | ast.expr, new: str) -> None:
        """Put `new` in a node's place, decorators included. Earlier nodes of `path` go stale."""
        lines = self.text(path).encode().split(b"\n")  # a node's columns count bytes
        last = (node.end_lineno or node.lineno) - 1
        first = _first_line(node)
        indent = len(lines[first]) - len(lines[first].lstrip())
        margin = " " * (node.col_offset if isinstance(node, ast.stmt) else indent)
        body = textwrap.indent(textwrap.dedent(new).strip("\n"), margin).lstrip()
        before = lines[first][: node.col_offset].decode()
        after = lines[last][node.end_col_offset :].decode()
        self.splice(path, first, last + 1, before + body + after)

    def insert(self, path: str, node: ast.stmt, new: str, *, after: bool = False) -> None:
        """Add statements before or after a statement, at its indentation."""
        at = (node.end_lineno or node.lineno) if after else _first_line(node)
        body = textwrap.indent(textwrap.dedent(new).strip("\n"), " " * node.col_offset)
        self.splice(path, at, at, body)

    def add_runtime(self, *modules: str) -> None:
        """Copy modules of patches/runtime/ into the overlay, as vllm._dsv4lab.<module>."""
        for module in ("__init__", *modules):
            self.edited[f"{RUNTIME_IN_OVERLAY}{module}.py"] = read_source(RUNTIME / f"{module}.py")


def _definitions(scope: ast.AST) -> Iterator[Definition]:
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, Definition):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _definitions(child)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1


Status = Literal["needed", "fixed_upstream", "use_flag", "not_applicable", "optional", "review"]


@dataclass(frozen=True)
class Finding:
    """What a patch's check says of one vLLM. docs/patches.md explains each status."""

    status: Status
    reason: str
    edit: Callable[[Source], None] | None = None  # a cure that takes the place of the usual edit


# What a check says of source that this patch has already been applied to.
PATCHED = Finding("fixed_upstream", "This source already carries the workbench's fix.")


@dataclass(frozen=True)
class Context:
    """The version of vLLM that a patch is checked against, and how it will be started."""

    version: Version
    gpu: str | None  # an AMD architecture such as gfx942
    flags: Json | None = None  # as a profile holds them; None stands for any flags
    variables: Mapping[str, str] = field(default_factory=dict)  # those of AITER that are set

    def launched_with(self, test: Callable[[Json], object]) -> bool:
        """Whether vLLM may be started with flags that pass the test."""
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
    affects_answers: bool = True  # False where the defect can only slow the engine, or stop it
    known_in: str | None = None  # the versions whose images have the defect, such as ">=0.21,<0.24"


@dataclass(frozen=True)
class Patch(About):
    """A patch with its code. `check` only reads. Both raise Unrecognised rather than guess."""

    id: str
    check: Callable[[Source, Context], Finding]
    edit: Callable[[Source], None] | None  # None: only an overlay pack can supply it

    @property
    def in_aiter(self) -> bool:
        return any(path.startswith("aiter/") for path in self.files)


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


def install_at(folder: Path) -> Install:
    """The vLLM in a folder that holds vllm/ and its dist-info."""
    from importlib.metadata import distributions

    folder = files.expand(folder).absolute()
    if folder.name == "vllm" and (folder / "__init__.py").is_file():
        folder = folder.parent
    if not (folder / "vllm" / "__init__.py").is_file():
        raise BadInput(f"{folder} holds no vllm/ package.")
    roots = {name: folder / name for name in PACKAGES if (folder / name).is_dir()}
    for distribution in distributions(path=[str(folder)]):
        if re.fullmatch(r"vllm([-_](cpu|rocm))?", distribution.name or ""):
            return Install(parse_version(distribution.version), roots)
    raise BadInput(f"{folder} holds no dist-info for vllm, so its version is unknown.")
