"""The user's own patches: edited copies of installed files, and diffs.

Copies take the place of the file that they were made from. Diffs then apply in their order.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from dsv4lab.base import files, overlay, privacy
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput, suggest
from dsv4lab.patches import Install, Source

if TYPE_CHECKING:
    from unidiff.patch import PatchedFile

MAX_FILES, MAX_FILE_BYTES = 200, 8 << 20
PACKAGES = ("vllm", "aiter", "triton_kernels")
DIFFS = (".patch", ".diff")
LEFT_BY_TOOLS = re.compile(r"(^|/)(\.|__pycache__/)|(~|\.(orig|rej|bak|pyc)|-cover-letter\.patch)$")
# Files of a checkout that cannot change what the engine computes. Any other must be applied.
NOT_THE_ENGINE = re.compile(
    r"(^|/)((op_)?tests?|docs?|examples?|benchmarks?|\.github|\.buildkite)/"
    r"|(^|/)(\.[^/]*|(README|LICENSE|NOTICE|NOTES|CHANGELOG)[^/]*)$|\.(md|rst|png|jpe?g|svg|log)$",
    re.IGNORECASE,
)
# The last line of a copy. It says where the copy belongs, and what it was made from.
STAMP = "# dsv4lab: a copy of {path}, from vLLM {version} ({digest})\n"
STAMPED = re.compile(r"^# dsv4lab: a copy of (\S+), from vLLM (\S+) \((\w+)\) *\n?", re.MULTILINE)


@dataclass
class Own:
    copies: dict[str, str] = field(default_factory=dict)  # text, by path in the overlay
    diffs: list[tuple[str, str, "PatchedFile"]] = field(default_factory=list)  # name, path, diff
    portable: dict[str, str] = field(default_factory=dict)  # all of it, as files of one folder
    warnings: list[Sentence] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        copied = [PurePosixPath(path).name for path in self.copies]
        return list(dict.fromkeys([*copied, *(name for name, _, _ in self.diffs)]))


def listed(paths: Iterable[str]) -> Iterator[tuple[Path, str]]:
    """Each file that these paths name, with its name inside its folder, or else its whole path."""
    for path in map(Path, paths):
        if not path.is_dir():
            yield path, str(path)
            continue
        inside = ((file, str(file.relative_to(path))) for file in path.rglob("*") if file.is_file())
        wanted = (pair for pair in inside if not LEFT_BY_TOOLS.search(pair[1]))
        found = sorted(itertools.islice(wanted, MAX_FILES + 1))
        if not 0 < len(found) <= MAX_FILES:
            raise BadInput(
                f"patches.files: {path} must hold 1 to {MAX_FILES} edited files or diffs."
            )
        yield from found


def installed_path(name: str, install: Install) -> str:
    """The one installed file whose path ends like this."""
    whole = (_in_a_package(name, install), _in_a_package(f"vllm/{name}", install))
    if path := next(filter(Source(install.roots).exists, filter(None, whole)), None):
        return path
    every = [
        p for package, root in install.roots.items() for p in overlay.listing(root, f"{package}/")
    ]
    ends = (f"/{name.lstrip('/')}", f"/{name.replace('.', '/')}.py")  # a path, or a module
    found = sorted(path for path in every if f"/{path}".endswith(ends))
    if len(found) > 1:
        raise BadInput(f"{name} could be {len(found)} files, such as {', '.join(found[:5])}.")
    if not found:
        hint = suggest(PurePosixPath(name).name, {path.rpartition("/")[2] for path in every}, 0.8)
        raise BadInput(f"{' and '.join(install.roots) or 'The image'} has no file {name}.{hint}")
    return found[0]


def _in_a_package(name: str, install: Install) -> str | None:
    """The end of a path that starts at a package. A checkout's folder has the same name."""
    parts, stock = PurePosixPath(name).parts, Source(install.roots)
    starts = [n for n, part in enumerate(parts[:-1]) if part in PACKAGES and ".." not in parts[n:]]
    ends = ["/".join(parts[n:]) for n in starts]
    nearest = [end for end in reversed(ends) if not end.startswith("triton_kernels/")]
    return next(iter([*filter(stock.exists, ends), *nearest, *ends]), None)


def _digest(path: str, install: Install) -> str | None:
    file = Source(install.roots).installed(path)
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12] if file else None


def stamped(path: str, text: str, install: Install) -> str:
    """The text of an editable copy."""
    stamp = STAMP.format(path=path, version=install.version.public, digest=_digest(path, install))
    return text + stamp if path.endswith(".py") and text.endswith("\n") else text


def read(paths: Iterable[str], install: Install) -> Own:
    own = Own()
    for file, name in listed(paths):
        text = files.read_text(file, MAX_FILE_BYTES)
        if file.suffix.lower() in DIFFS:
            _read_diff(own, file, text, install)
        else:
            _read_copy(own, file, name, text, install)
    for path in [*own.copies, *(path for _, path, _ in own.diffs)]:
        if not install.unseen and not install.root(package := path.partition("/")[0]):
            raise BadInput(f"patches.files changes {path}, and {package} is not installed.")
    return own


def _is_compiled_in(path: str, install: Install) -> bool:
    """Whether it is a source of the package's binaries, which an installation does not hold."""
    return "csrc" in PurePosixPath(path).parts and not Source(install.roots).exists(path)


def _refuse_unless_idle(origin: str, left_out: list[str]) -> None:
    """Half of a fix must not run under the name of the whole."""
    if needed := [name for name in left_out if not NOT_THE_ENGINE.search(name)]:
        raise BadInput(
            f"{origin} changes {', '.join(needed[:5])}, which cannot be applied: only files under "
            "the installed vllm/, aiter/ and triton_kernels/ can, and nothing is compiled. Build "
            "the engine with that change, or take it out if the rest is whole without it."
        )


def _read_copy(own: Own, file: Path, name: str, text: str, install: Install) -> None:
    stamp = STAMPED.search(text)
    path = _in_a_package(stamp[1] if stamp else str(file), install)
    if name != str(file) and (not path or _is_compiled_in(path, install)):
        _refuse_unless_idle("patches.files", [name])
        own.warnings.append(
            say(
                "{file} is left out: it is not a diff, and is not under vllm/ or aiter/.", file=name
            )
        )
        return
    path = path or installed_path(file.name, install)
    if stamp and (
        stamp[2] != install.version.public if install.unseen else stamp[3] != _digest(path, install)
    ):
        raise BadInput(
            f"{file} was copied from another {path} (vLLM {stamp[2]}) than the one here "
            f"(vLLM {install.version.public}). Make a new copy with `dsv4lab patch edit`, or "
            "delete its line `# dsv4lab: a copy of` to use it all the same."
        )
    if path in own.copies:
        raise BadInput(f"patches.files has two copies of {path}. One is {file}.")
    if not install.unseen and not _digest(path, install):
        own.warnings.append(say("{file} replaces no installed file, so it is added.", file=path))
    own.copies[path], own.portable[path] = STAMPED.sub("", text), text


def _read_diff(own: Own, file: Path, text: str, install: Install) -> None:
    from dsv4lab.patches import diffs

    if install.unseen:
        raise BadInput(f"{file.name} needs the image's source. Name a copy in patches.vllm_dir.")
    kept, outside = [], []
    every = diffs.parse(text, file.name)
    for changed, path in zip(every, _diffed_paths(every, install), strict=True):
        if not path or _is_compiled_in(path, install):
            outside.append(changed.path)
        elif changed.is_binary_file or changed.target_file == diffs.NO_FILE or diffs.moves(changed):
            raise BadInput(f"{file.name} may only edit or add text, and does more to {path}.")
        elif changed or changed.is_added_file:  # a change of mode alone does not matter
            own.diffs.append((file.name, path, changed))
            kept.append(diffs.written(path, changed))
    if not kept:
        raise BadInput(f"{file.name} changes no installed file, only: {', '.join(outside[:5])}.")
    _refuse_unless_idle(file.name, outside)
    if outside:
        own.warnings.append(
            say(
                "{file} also changes files that are not installed, and those are left out: "
                "{names}.",
                file=file.name,
                names=", ".join(outside[:10]),
            )
        )
    own.portable[f"{len(own.portable):03}/{file.name}"] = "".join(kept)  # the folder keeps its turn


def _diffed_paths(every: Sequence["PatchedFile"], install: Install) -> Iterator[str | None]:
    """The file that each part of a diff is for. None for a checkout's tests, docs and the like."""
    from dsv4lab.patches import diffs

    stock, in_tree = Source(install.roots), [diffs.place_in_tree(changed) for changed in every]
    names = list(filter(None, in_tree))
    rooted = [name for name in names if name.startswith(PACKAGES) or "-packages/" in name]
    homes = [] if rooted else [p for p in PACKAGES for n in names if stock.exists(f"{p}/{n}")]
    for changed, name in zip(every, in_tree, strict=True):
        sides = diffs.sides(changed)
        if name and homes:  # the repository is the package's own folder
            yield _in_a_package(f"{homes[0]}/{name}", install)
        elif name:
            yield _in_a_package(name, install) if name in rooted else None
        elif named := [path for side in sides if (path := _in_a_package(side, install))]:
            yield next(filter(stock.exists, named), named[0])
        elif len(every) > 1:
            yield None
        else:  # two loose files, of which one has the installed file's name
            try:
                yield installed_path(PurePosixPath(sides[0]).name, install)
            except BadInput:
                yield installed_path(PurePosixPath(sides[-1]).name, install)


def text_of(path: str, install: Install, patched: dict[str, bytes]) -> str | None:
    """A file as it is `patched`, or else as it is installed. None if there is no such file."""
    if path in patched:
        return patched[path].decode(errors="replace")
    file = Source(install.roots).installed(path)
    return files.read_text(file, MAX_FILE_BYTES) if file else None


def apply(own: Own, install: Install, patched: dict[str, bytes], by: dict[str, list[str]]) -> None:
    """Put the user's changes on the `patched` files, and add their names to `by`."""

    def change(name: str, path: str, text: str) -> None:
        before = text_of(path, install, patched)
        added = "\n".join(set(text.splitlines()) - set((before or "").splitlines()))
        holds_one = privacy.places(added, privacy.secrets(), by_name=False)
        if (before is not None or not install.unseen) and holds_one:
            raise BadInput(f"{name} holds a secret, which would be stored. Export it instead.")
        if text != before:
            patched[path] = text.encode()
            by.setdefault(path, []).append(name)

    for path, text in own.copies.items():
        change(PurePosixPath(path).name, path, text)
    for name, path, changed in own.diffs:
        change(
            name, path, _applied(name, path, changed, text_of(path, install, patched), by.get(path))
        )


def _applied(
    name: str, path: str, changed: "PatchedFile", text: str | None, by: list[str] | None
) -> str:
    from dsv4lab.patches import diffs

    if not changed.is_added_file if text is None else changed.source_file == diffs.NO_FILE:
        state = "has no such file" if text is None else "already has that file"
        raise BadInput(f"{name} does not apply to {path}: this installation {state}.")
    try:
        return diffs.apply(changed, text or "")
    except diffs.Mismatch as error:
        earlier = f" The file was first changed by {', '.join(by)}." if by else ""
        cure = " To leave out a patch of the workbench, name it in patches.skip." if by else ""
        raise BadInput(f"{name}, in {path}: {error}.{earlier}{cure}") from None
