"""Writes a survey's files as an overlay: a tree of links, with real files where it is patched."""

import difflib
import hashlib
import io
import re
from dataclasses import replace
from pathlib import Path

from dsv4lab.base import files, folders, overlay
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, Failed
from dsv4lab.patches import tables
from dsv4lab.patches.survey import Survey

# Installed from source, AITER builds its kernels from these, which it finds beside its package.
AITER_SOURCES = ("csrc", "hsa", "3rdparty", "gradlib")
# AITER's builds overwrite their files in place, which through a link would change the installation.
AITER_BUILDS = "aiter/jit/build/"
BYTECODE = re.compile(r"__pycache__/([^/.]+)\.[^/]*pyc$")
PLAIN_PATH = re.compile(r"[\w./,=+\[\]-]+", re.ASCII)  # git and patch need no quotes for these
NO_LINE_END = b"\n\\ No newline at end of file\n"
EMPTY_FILE = "index 0000000..e69de29\n"  # git's name for no content. Such a file has no hunk


def build(survey: Survey, out: Path) -> overlay.Built:
    """Write the overlay into the folder `out`, with a diff and a checksum for each real file."""
    out = files.expand(out).absolute()
    if survey.install.unseen:
        raise BadInput("The engine is in an image. Its launch mounts the patches, with no overlay.")
    if any(overlay.overlaps(out, root) for root in survey.install.roots.values()):
        raise BadInput(f"{out} overlaps the installed packages. Choose another folder.")
    folders.require_ours(out, overlay.MANIFEST, "an overlay")
    _require_compiling(survey)

    rows = patched_files(survey)
    diffs = {f"diffs/{row['path']}.diff": row["diff"].encode() for row in rows}
    real = survey.files | diffs | {"SHA256SUMS": folders.checksums(sorted(survey.files.items()))}
    if not (out / overlay.MANIFEST).exists():  # so that a build that was cut short is still ours
        files.write_json(out / overlay.MANIFEST, {"files": []})
    built = overlay.build(out, _links(survey), real)
    for name in survey.files.keys() & built.changed:  # bytecode is checked by time and size alone
        for stale in (out / name).parent.glob(f"__pycache__/{Path(name).stem}.*.pyc"):
            stale.unlink()
    return replace(built, files=rows)


def _require_compiling(survey: Survey) -> None:
    for path, content in survey.files.items():
        if path.endswith(".py"):
            try:
                compile(content, path, "exec", dont_inherit=True)
            except (SyntaxError, ValueError) as error:
                raise Failed(f"The patched {path} does not compile: {error}.") from None


def patched_files(survey: Survey) -> list[Json]:
    """Each real file of the overlay: its `path`, `patches`, `diff` and `sha256`."""
    return [
        {
            "path": path,
            "patches": survey.changed_by[path],
            "diff": _diff(survey, path),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        for path, content in sorted(survey.files.items())
    ]


def _diff(survey: Survey, path: str) -> str:
    """The unified diff from the installed file to the overlay's."""
    old = _installed(survey, path)
    old_name = "/dev/null" if old is None else f"a/{path}"
    new_lines = _lines(survey.files[path])
    return "".join(difflib.unified_diff(_lines(old or b""), new_lines, old_name, f"b/{path}"))


def _lines(content: bytes) -> list[str]:
    return [f"{line}\n" for line in files.as_text(content).splitlines()]


def _installed(survey: Survey, path: str) -> bytes | None:
    """The file that this one of the overlay replaces. None if it is added."""
    package, _, inside = path.partition("/")
    if survey.install.unseen or not (root := survey.install.root(package)):
        return None
    return (root / inside).read_bytes() if (root / inside).is_file() else None


def as_one_patch(survey: Survey) -> bytes:
    """The whole overlay as a patch in git's form. It gives the overlay's very bytes."""
    _require_compiling(survey)
    parts = []
    for path, content in sorted(survey.files.items()):
        if not PLAIN_PATH.fullmatch(path):
            raise BadInput(f"A patch cannot name {path!r}. Use letters, digits and _ . , = + -")
        parts.append(exact_diff(path, _installed(survey, path), content))
    return b"".join(parts)


def exact_diff(path: str, old: bytes | None, new: bytes) -> bytes:
    """One file's diff, which keeps line ends and encodings. `old` is None for a new file."""
    if old == new:
        return b""
    header = f"diff --git a/{path} b/{path}\n"
    old_name = f"a/{path}"
    if old is None:
        header += "new file mode 100644\n"
        old_name = "/dev/null"
    if old is None and not new:
        header += EMPTY_FILE
    sides = [io.BytesIO(side).readlines() for side in (old or b"", new)]
    names = [old_name.encode(), f"b/{path}".encode()]
    lines = difflib.diff_bytes(difflib.unified_diff, sides[0], sides[1], names[0], names[1])
    ended = (line if line.endswith(b"\n") else line + NO_LINE_END for line in lines)
    return header.encode() + b"".join(ended)


def source_checksums(survey: Survey) -> dict[str, str]:
    """For each package that was read, the SHA-256 of a list of its modules' own checksums."""
    checksums = {}
    for package, root in survey.install.roots.items():
        modules = [
            (f"./{name}", path.read_bytes())
            for name, path in overlay.listing(root).items()
            if name.endswith(".py")
            and path.is_file()
            and not f"{package}/{name}".startswith(AITER_BUILDS)
        ]
        checksums[package] = hashlib.sha256(folders.checksums(sorted(modules))).hexdigest()
    return checksums


def _links(survey: Survey) -> dict[str, Path]:
    """Every installed file that the overlay links to, by its path in the overlay."""
    packages = {"vllm"} | {path.partition("/")[0] for path in survey.files}
    if survey.tables.files:
        packages.add("aiter")
    links: dict[str, Path] = {}
    for package in packages:
        if root := survey.install.root(package):
            for folder in (root, *_folders_beside(package, root)):
                links |= overlay.listing(folder, f"{folder.name}/", bytecode=True)
    return {name: path for name, path in links.items() if _may_be_linked(survey, name)}


def _folders_beside(package: str, root: Path) -> list[Path]:
    """The folders that a package expects next to its own, such as its dist-info."""
    site = root.parent
    paths = [path for end in ("-info", ".libs", "_meta") for path in site.glob(f"{package}*{end}")]
    if package == "aiter":
        paths += [site / name for name in AITER_SOURCES]
    return [path for path in paths if path.is_dir()]


def _may_be_linked(survey: Survey, name: str) -> bool:
    if name.startswith(AITER_BUILDS):
        return False
    if survey.tables.files and re.match(tables.BUILT, name):
        return False
    # Linked bytecode spares compiling everything again. Python replaces a stale link, and never
    # writes through it. Only a patched file and its bytecode are left out.
    return BYTECODE.sub(r"\1.py", name) not in survey.files
