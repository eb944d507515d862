"""Writing a survey's files as an overlay tree, with a diff and a checksum for each."""

from __future__ import annotations

import difflib
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from dsv4lab import files
from dsv4lab.errors import BadInput, Failed
from dsv4lab.files import Json, expand
from dsv4lab.patches.survey import Survey
from dsv4lab.prepare import overlay

# Installed from source, AITER builds its kernels from these, which it finds beside its package.
AITER_SOURCES = ("csrc", "hsa", "3rdparty", "gradlib")


@dataclass(frozen=True)
class Overlay:
    path: Path
    files: list[Json]  # path, patches, sha256 and diff
    changed: list[str]  # by this build


def _installed(survey: Survey, path: str) -> Path | None:
    package, _, inside = path.partition("/")
    root = survey.install.root(package)
    return root / inside if root and (root / inside).is_file() else None


def diff(survey: Survey, path: str) -> str:
    stock = _installed(survey, path)
    old, new = (
        [f"{line}\n" for line in data.decode(errors="replace").splitlines()]
        for data in (stock.read_bytes() if stock else b"", survey.files[path])
    )
    return "".join(
        difflib.unified_diff(old, new, f"a/{path}" if stock else "/dev/null", f"b/{path}")
    )


def _links(survey: Survey) -> dict[str, Path]:
    """Every file of each package that is changed, and of what must lie beside it."""
    links: dict[str, Path] = {}
    for package in {"vllm"} | {path.partition("/")[0] for path in survey.files}:
        if root := survey.install.root(package):
            beside = [
                p
                for end in ("-info", ".libs", "_meta")
                for p in root.parent.glob(f"{package}*{end}")
            ]
            if package == "aiter":
                beside += [root.parent / name for name in AITER_SOURCES]
            for folder in (root, *filter(Path.is_dir, beside)):
                links |= overlay.listing(folder, f"{folder.name}/", bytecode=True)
    # Linked bytecode spares compiling everything again. Python replaces a stale link, and never
    # writes through it.
    return {name: path for name, path in links.items() if _source_of(name) not in survey.files}


def _source_of(name: str) -> str:
    return re.sub(r"__pycache__/([^/.]+)\.[^/]*pyc$", r"\1.py", name)


def build(survey: Survey, out: Path) -> Overlay:
    out = expand(out).absolute()
    if survey.install.unseen:
        raise BadInput("The engine is in an image. Its launch mounts the patches, with no overlay.")
    if any(overlay.overlaps(out, root) for root in survey.install.roots.values()):
        raise BadInput(f"{out} overlaps the installed packages. Choose another folder.")
    if not (out / overlay.MANIFEST).exists() and (out.is_file() or any(out.glob("[!.]*"))):
        raise BadInput(f"{out} holds something other than an overlay. Choose an empty folder.")
    for path in (path for path in survey.files if path.endswith(".py")):
        try:
            compile(survey.files[path], path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise Failed(f"The patched {path} does not compile: {error}.") from None
    rows = [
        {
            "path": path,
            "patches": survey.changed_by[path],
            "sha256": hashlib.sha256(content).hexdigest(),
            "diff": diff(survey, path),
        }
        for path, content in sorted(survey.files.items())
    ]
    real = survey.files | {f"diffs/{row['path']}.diff": str(row["diff"]).encode() for row in rows}
    real["SHA256SUMS"] = files.checksums(sorted(survey.files.items()))
    if not (out / overlay.MANIFEST).exists():  # so that a build that was cut short is still ours
        files.write_json(out / overlay.MANIFEST, {"files": []})
    built = overlay.build(out, _links(survey), real)
    for name in (
        set(built.changed) & survey.files.keys()
    ):  # bytecode is checked by time and size alone
        for stale in (out / name).parent.glob(f"__pycache__/{Path(name).stem}.*.pyc"):
            stale.unlink()
    return Overlay(out, rows, built.changed)
