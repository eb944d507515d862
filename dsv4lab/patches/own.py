"""The user's own patches: edited copies of installed files, and diffs.

Copies take the place of the file that they were made from. Diffs then apply in their order.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from dsv4lab.base import files, privacy
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.patches import Install, Source, paths, read_source

if TYPE_CHECKING:
    from unidiff.patch import PatchedFile

MAX_FILES = 200
MAX_FILE_BYTES = 8 << 20
DIFF_SUFFIXES = (".patch", ".diff")
LEFT_BY_TOOLS = re.compile(r"(^|/)(\.|__pycache__/)|(~|\.(orig|rej|bak|pyc)|-cover-letter\.patch)$")
# Files of a checkout that cannot change what the engine computes. Any other must be applied.
NOT_THE_ENGINE = re.compile(
    r"(^|/)((op_)?tests?|docs?|examples?|benchmarks?|\.github|\.buildkite)/"
    r"|(^|/)(\.[^/]*|(README|LICENSE|NOTICE|NOTES|CHANGELOG)[^/]*)$|\.(md|rst|png|jpe?g|svg|log)$",
    re.IGNORECASE,
)
# The last line of a copy. It says where the copy belongs, and what it was made from.
STAMP = "# dsv4lab: a copy of {path}, from vLLM {version} ({digest})\n"
STAMPED = re.compile(
    r"^# dsv4lab: a copy of (?P<path>\S+), from vLLM (?P<version>\S+) \((?P<digest>\w+)\) *\n?",
    re.MULTILINE,
)


class Diff(NamedTuple):
    """The part of a user's diff that changes one file."""

    name: str  # of the user's file
    path: str  # in the overlay
    change: "PatchedFile"


@dataclass
class Own:
    """What patches.files names."""

    copies: dict[str, str] = field(default_factory=dict)  # text, by path in the overlay
    diffs: list[Diff] = field(default_factory=list)
    portable: dict[str, str] = field(default_factory=dict)  # all of it, as files of one folder
    warnings: list[Sentence] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """The names of the user's files, each once."""
        names = [PurePosixPath(path).name for path in self.copies]
        names += [diff.name for diff in self.diffs]
        return list(dict.fromkeys(names))


def listed(named: Iterable[str]) -> Iterator[tuple[Path, str | None]]:
    """Each file of patches.files. One that was found in a folder comes with its name in there."""
    for path in map(Path, named):
        if not path.is_dir():
            yield path, None
            continue
        inside = ((file, str(file.relative_to(path))) for file in path.rglob("*") if file.is_file())
        wanted = ((file, name) for file, name in inside if not LEFT_BY_TOOLS.search(name))
        first_ones = sorted(itertools.islice(wanted, MAX_FILES + 1))
        if not 0 < len(first_ones) <= MAX_FILES:
            raise BadInput(
                f"patches.files: {path} must hold 1 to {MAX_FILES} edited files or diffs."
            )
        yield from first_ones


def stamped(path: str, text: str, install: Install) -> str:
    """The text of an editable copy."""
    if not (path.endswith(".py") and text.endswith("\n")):
        return text
    digest = _installed_digest(path, install)
    return text + STAMP.format(path=path, version=install.version.public, digest=digest)


def _installed_digest(path: str, install: Install) -> str | None:
    file = Source(install.roots).installed(path)
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12] if file else None


def read(named: Iterable[str], install: Install) -> Own:
    """Read the files and folders of patches.files, and find what each changes in this vLLM."""
    own = Own()
    for file, name_in_folder in listed(named):
        text = files.read_text(file, MAX_FILE_BYTES)
        if file.suffix.lower() in DIFF_SUFFIXES:
            _read_diff(own, file, text, install)
        else:
            _read_copy(own, file, name_in_folder, text, install)
    for path in [*own.copies, *(diff.path for diff in own.diffs)]:
        package = path.partition("/")[0]
        if not install.unseen and not install.root(package):
            raise BadInput(f"patches.files changes {path}, and {package} is not installed.")
    return own


def _is_compiled_in(path: str, install: Install) -> bool:
    """Whether it is a source of the package's binaries, which an installation does not hold."""
    return "csrc" in PurePosixPath(path).parts and not Source(install.roots).exists(path)


def _require_harmless(origin: str, left_out: list[str]) -> None:
    """Refuse to leave out a file of the engine. Half of a fix must not run as if it were whole."""
    if needed := [name for name in left_out if not NOT_THE_ENGINE.search(name)]:
        raise BadInput(
            f"{origin} changes {', '.join(needed[:5])}, which cannot be applied: only files under "
            "the installed vllm/, aiter/ and triton_kernels/ can, and nothing is compiled. Build "
            "the engine with that change, or take it out if the rest is whole without it."
        )


def _read_copy(
    own: Own, file: Path, name_in_folder: str | None, text: str, install: Install
) -> None:
    stamp = STAMPED.search(text)
    path = paths.in_a_package(stamp["path"] if stamp else str(file), install)
    if name_in_folder and (not path or _is_compiled_in(path, install)):
        _require_harmless("patches.files", [name_in_folder])
        own.warnings.append(
            say(
                "{file} is left out: it is not a diff, and is not under vllm/ or aiter/.",
                file=name_in_folder,
            )
        )
        return
    path = path or paths.installed_path(file.name, install)
    if stamp and not _is_copied_from_here(stamp, path, install):
        raise BadInput(
            f"{file} was copied from another {path} (vLLM {stamp['version']}) than the one here "
            f"(vLLM {install.version.public}). Make a new copy with `dsv4lab patch edit`, or "
            "delete its line `# dsv4lab: a copy of` to use it all the same."
        )
    if path in own.copies:
        raise BadInput(f"patches.files has two copies of {path}. One is {file}.")
    if not install.unseen and not Source(install.roots).exists(path):
        own.warnings.append(say("{file} replaces no installed file, so it is added.", file=path))
    own.copies[path] = STAMPED.sub("", text)
    own.portable[path] = text


def _is_copied_from_here(stamp: re.Match[str], path: str, install: Install) -> bool:
    if install.unseen:  # of an image, only the version is known
        return stamp["version"] == install.version.public
    return stamp["digest"] == _installed_digest(path, install)


def _read_diff(own: Own, file: Path, text: str, install: Install) -> None:
    from dsv4lab.patches import diffs

    if install.unseen:
        raise BadInput(f"{file.name} needs the image's source. Name a copy in patches.vllm_dir.")
    kept = []
    left_out = []
    changes = diffs.parse(text, file.name)
    for change, path in zip(changes, paths.of_diff(changes, install), strict=True):
        if not path or _is_compiled_in(path, install):
            left_out.append(change.path)
        elif change.is_binary_file or change.target_file == diffs.NO_FILE or diffs.moves(change):
            raise BadInput(f"{file.name} may only edit or add text, and does more to {path}.")
        elif len(change) > 0 or change.is_added_file:  # a change of mode alone has no hunk
            own.diffs.append(Diff(file.name, path, change))
            kept.append(diffs.written(path, change))
    if not kept:
        raise BadInput(f"{file.name} changes no installed file, only: {', '.join(left_out[:5])}.")
    _require_harmless(file.name, left_out)
    if left_out:
        own.warnings.append(
            say(
                "{file} also changes files that are not installed, and those are left out: "
                "{names}.",
                file=file.name,
                names=", ".join(left_out[:10]),
            )
        )
    turn = f"{len(own.portable):03}"  # a numbered folder keeps the diffs in their order
    own.portable[f"{turn}/{file.name}"] = "".join(kept)


def text_of(path: str, install: Install, patched: dict[str, bytes]) -> str | None:
    """A file as it is `patched`, or else as it is installed. None if there is no such file."""
    if path in patched:
        return files.as_text(patched[path])
    file = Source(install.roots).installed(path)
    return read_source(file) if file else None


def apply(
    own: Own, install: Install, patched: dict[str, bytes], changed_by: dict[str, list[str]]
) -> None:
    """Put the user's changes on the `patched` files, and add their names to `changed_by`."""

    def put(name: str, path: str, text: str) -> None:
        before = text_of(path, install, patched)
        is_known = before is not None or not install.unseen  # so are the lines that were added
        if is_known and _adds_a_secret(before or "", text):
            raise BadInput(f"{name} holds a secret, which would be stored. Export it instead.")
        if text != before:
            patched[path] = text.encode()
            changed_by.setdefault(path, []).append(name)

    for path, text in own.copies.items():
        put(PurePosixPath(path).name, path, text)
    for diff in own.diffs:
        before = text_of(diff.path, install, patched)
        put(diff.name, diff.path, _applied(diff, before, changed_by.get(diff.path, [])))


def _adds_a_secret(before: str, after: str) -> bool:
    added = "\n".join(set(after.splitlines()) - set(before.splitlines()))
    return bool(privacy.places(added, privacy.secrets(), by_name=False))


def _applied(diff: Diff, text: str | None, earlier: list[str]) -> str:
    """The text after a diff. `text` is None for no file, and `earlier` names who changed it."""
    from dsv4lab.patches import diffs

    refusal = f"{diff.name} does not apply to {diff.path}: this installation"
    if text is None and not diff.change.is_added_file:
        raise BadInput(f"{refusal} has no such file.")
    if text is not None and diff.change.source_file == diffs.NO_FILE:
        raise BadInput(f"{refusal} already has that file.")
    try:
        return diffs.apply(diff.change, text or "")
    except diffs.Mismatch as error:
        message = f"{diff.name}, in {diff.path}: {error}."
        if earlier:
            message += f" The file was first changed by {', '.join(earlier)}."
            message += " To leave out a patch of the workbench, name it in patches.skip."
        raise BadInput(message) from None
