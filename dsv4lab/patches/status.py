"""Each patch's status for one installed vLLM, and the overlay that holds the chosen ones."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from dsv4lab import files, overlay
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.errors import BadInput, Failed
from dsv4lab.files import Json
from dsv4lab.patches import Context, Finding, Install, Patch, Source, Unrecognised, catalogue, own
from dsv4lab.patches.own import Own
from dsv4lab.patches.pack import Pack
from dsv4lab.patches.tables import BUILT, Tables

# Installed from source, AITER builds its kernels from these, which it finds beside its package.
AITER_SOURCES = ("csrc", "hsa", "3rdparty", "gradlib")
BYTECODE = re.compile(r"__pycache__/([^/.]+)\.[^/]*pyc$")
ORDER = ("needed", "review", "use_flag", "optional", "fixed_upstream", "not_applicable")
COLUMNS = ("id", "status", "built", "reason", "evidence")
UNTRIED = say("None of these patches has run on an AMD GPU.")
UNSEEN = say(
    "The image's source was not read, so none of the workbench's own patches is mounted. "
    "Copy its packages out, and name the folder in patches.vllm_dir."
)
IN_IMAGE = Finding("review", "The source is in the image, and was not read.")


@dataclass
class Survey:
    install: Install
    gpu: str | None
    pack: Pack
    own: Own = field(default_factory=Own)
    tables: Tables = field(default_factory=Tables)
    findings: dict[str, Finding] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # what the overlay holds for real
    changed_by: dict[str, list[str]] = field(default_factory=dict)  # by path
    built: dict[str, str] = field(default_factory=dict)  # by id: "ours", "pack" or "table"
    undone: list[str] = field(default_factory=list)  # our patches that the user's files lack
    copied: list[str] = field(default_factory=list)  # skipped patches that their copies may hold
    kernel_warnings: list[Sentence] = field(default_factory=list)

    @property
    def variables(self) -> dict[str, str]:
        """The engine's variables that each name a file of the overlay."""
        return self.pack.variables | self.tables.variables


def _check(patch: Patch, stock: Source, context: Context) -> Finding:
    if patch.rocm_only and not context.gpu:
        return Finding("not_applicable", "There is no AMD GPU.")
    try:
        finding = patch.check(stock, context)
    except Unrecognised as error:
        return _review(error)
    if finding.status == "needed" and patch.upgrade:
        advice = f"Upgrading to {patch.upgrade} is the better cure."
        return Finding("needed", f"{advice} {finding.reason}")
    return finding


def _review(error: Unrecognised) -> Finding:
    return Finding("review", f"The source is not recognised, and is left alone: {error}.")


@files.without_collection()
def survey(
    install: Install,
    gpu: str | None,
    flags: Json | None = None,
    *,
    enable: Iterable[str] = (),
    skip: Iterable[str] = (),
    pack: Pack | None = None,
    theirs: Own | None = None,
    tables: Tables | None = None,
) -> Survey:
    """Check every patch, and apply in memory those that are needed, or optional and enabled.

    Each file of an overlay pack takes the place of our own patches to that file. The
    user's own changes, `theirs`, come last.
    """
    result = Survey(install, gpu, pack or Pack(), theirs or Own(), tables or Tables())
    supplied, skip = result.pack.files, catalogue.skipped(skip)
    catalogue.require(enable)
    added: dict[tuple[str, str], set[str]] = {}  # the lines that each patch gave each file
    context = Context(install.version, gpu, flags)
    stock, working = Source(install.roots), Source(install.roots)
    for id, patch in catalogue.patches().items():
        finding = _check(patch, stock, context)
        if install.unseen and finding.status == "review":
            finding = IN_IMAGE
        result.findings[id] = finding
        wanted = finding.status == "needed" or (finding.status == "optional" and id in enable)
        before = dict(working.edited)
        if wanted and patch.edit and id not in skip:
            try:
                patch.edit(working)
            except Unrecognised as error:
                result.findings[id], working.edited = _review(error), before
        touched = [path for path, text in working.edited.items() if before.get(path) != text]
        patterns = touched or patch.files or ["*.csv"]
        if wanted and patch.edit and id in skip and _any_matches(result.own.copies, patterns):
            result.copied.append(id)
        if _any_matches(supplied, patterns):
            working.edited = before
            if finding.status in ("needed", "optional", "review", "use_flag"):
                result.built[id] = "pack"
        elif touched:
            result.built[id] = "ours"
            for path in touched:
                result.changed_by.setdefault(path, []).append(id)
                old = before.get(path) or (stock.text(path) if stock.exists(path) else "")
                added[id, path] = _code(working.edited[path]) - _code(old)
    result.files = {path: text.encode() for path, text in working.edited.items()} | supplied
    result.changed_by |= {path: ["pack"] for path in supplied}
    for path, content in result.tables.files.items():
        result.files[path], result.changed_by[path] = content, ["gemm_tuning_tables"]
        result.built["gemm_tuning_tables"] = "table"
    ours = dict(result.files)
    own.apply(result.own, install, result.files, result.changed_by)
    for (id, path), lines in added.items():
        if result.files[path] != ours[path]:
            kept, given = (lines & _code(found[path].decode()) for found in (result.files, ours))
            if kept != given:
                result.undone.append(id)
                result.changed_by[path].remove(id)
    return result


def _any_matches(paths: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch(path, pattern) for path in paths for pattern in patterns)


def _code(text: str) -> set[str]:
    """A file's lines, less comments and indentation."""
    return {line.partition("#")[0].strip() for line in text.splitlines()}


def patched_files(survey: Survey) -> list[Json]:
    """Each file of the overlay, with the patches that changed it, its diff and its checksum."""
    found = []
    for path, content in sorted(survey.files.items()):
        package, _, inside = path.partition("/")
        root = survey.install.root(package)
        stock = root / inside if root and (root / inside).is_file() else None
        old, new = (
            [f"{line}\n" for line in data.decode(errors="replace").splitlines()]
            for data in (stock.read_bytes() if stock else b"", content)
        )
        diff = difflib.unified_diff(old, new, f"a/{path}" if stock else "/dev/null", f"b/{path}")
        row = {"path": path, "patches": survey.changed_by[path], "diff": "".join(diff)}
        found.append(row | {"sha256": hashlib.sha256(content).hexdigest()})
    return found


def _links(survey: Survey) -> dict[str, Path]:
    """Every file of each package that is changed, and of what must lie beside it."""
    links: dict[str, Path] = {}
    packages = {"vllm", "aiter"} if survey.tables.files else {"vllm"}
    for package in packages | {path.partition("/")[0] for path in survey.files}:
        if root := survey.install.root(package):
            patterns = (f"{package}*{end}" for end in ("-info", ".libs", "_meta"))
            beside = [path for pattern in patterns for path in root.parent.glob(pattern)]
            if package == "aiter":
                beside += [root.parent / name for name in AITER_SOURCES]
            for folder in (root, *filter(Path.is_dir, beside)):
                links |= overlay.listing(folder, f"{folder.name}/", bytecode=True)
    if survey.tables.files:
        links = {name: path for name, path in links.items() if not re.match(BUILT, name)}
    # Linked bytecode spares compiling everything again. Python replaces a stale link, and never
    # writes through it.
    return {n: p for n, p in links.items() if BYTECODE.sub(r"\1.py", n) not in survey.files}


def build(survey: Survey, out: Path) -> overlay.Built:
    """Write a survey's files as an overlay tree, with a diff and a checksum for each."""
    out = files.expand(out).absolute()
    if survey.install.unseen:
        raise BadInput("The engine is in an image. Its launch mounts the patches, with no overlay.")
    if any(overlay.overlaps(out, root) for root in survey.install.roots.values()):
        raise BadInput(f"{out} overlaps the installed packages. Choose another folder.")
    files.require_ours(out, overlay.MANIFEST, "an overlay")
    for path in (path for path in survey.files if path.endswith(".py")):
        try:
            compile(survey.files[path], path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise Failed(f"The patched {path} does not compile: {error}.") from None
    rows = patched_files(survey)
    real = survey.files | {f"diffs/{row['path']}.diff": str(row["diff"]).encode() for row in rows}
    real["SHA256SUMS"] = files.checksums(sorted(survey.files.items()))
    if not (out / overlay.MANIFEST).exists():  # so that a build that was cut short is still ours
        files.write_json(out / overlay.MANIFEST, {"files": []})
    built = overlay.build(out, _links(survey), real)
    for name in survey.files.keys() & built.changed:  # bytecode is checked by time and size alone
        for stale in (out / name).parent.glob(f"__pycache__/{Path(name).stem}.*.pyc"):
            stale.unlink()
    return replace(built, files=rows)


def rows(survey: Survey) -> list[Json]:
    """One row a patch. Those that call for action come first."""
    return [{key: row[key] for key in COLUMNS} for row in described(survey)]


def described(survey: Survey) -> list[Json]:
    """The rows, with each patch's symptom, conditions and risk."""
    found = []
    for id, finding in sorted(survey.findings.items(), key=lambda f: ORDER.index(f[1].status)):
        facts = vars(catalogue.patches()[id]) | vars(finding) | {"built": survey.built.get(id)}
        found.append({key: facts[key] for key in (*COLUMNS, "symptom", "applies", "risk")})
    return found


def checksums(survey: Survey, changed: list[Json]) -> list[Json]:
    named = {path: {"variable": name} for name, path in survey.variables.items()}
    return [
        {"path": file["path"], "patches": ", ".join(file["patches"]), "sha256": file["sha256"]}
        | named.get(file["path"], {})
        for file in changed
    ]


def in_doubt(survey: Survey) -> list[Sentence]:
    """The warning that comes first, if it is not known whether this vLLM answers rightly."""
    unread = [
        id for id, f in survey.findings.items() if f.status == "review" and id not in survey.built
    ]
    doubted = [id for id in [*unread, *survey.undone] if catalogue.patches()[id].affects_answers]
    text = (
        "ANSWERS MAY BE WRONG: it is not known whether this vLLM has the fixes {ids}. "
        "Run `dsv4lab canary PROFILE` before you trust it, and then the audit."
    )
    return [say(text, ids=", ".join(dict.fromkeys(doubted)))] if doubted else []


def remarks(survey: Survey) -> list[Sentence]:
    """The warnings that no patch's own row shows."""
    text = (
        "Your patches.files change or lack lines of the patch {id}. "
        "`dsv4lab patch edit` makes a copy that has them."
    )
    undone = [say(text, id=id) for id in dict.fromkeys(survey.undone)]
    text = "patches.skip does not change your copy in patches.files, which may still hold {id}."
    copied = [say(text, id=id) for id in survey.copied]
    unseen = [UNSEEN] if survey.install.unseen else []
    supplied = dict.fromkeys([*survey.pack.warnings, *survey.tables.warnings])
    return [*unseen, *undone, *copied, *supplied, *survey.own.warnings, *survey.kernel_warnings]


def warnings(survey: Survey) -> list[Sentence]:
    found = in_doubt(survey)
    for row in rows(survey):
        if row["built"] or (survey.install.unseen and row["status"] == "review"):
            continue
        if row["status"] == "needed":
            text = "The patch {id} is needed, and is skipped or comes only from a pack: {reason}"
            found.append(say(text, id=row["id"], reason=row["reason"]))
        elif row["status"] in ("review", "use_flag"):
            text = "{id} ({status}): {reason}"
            found.append(say(text, id=row["id"], status=row["status"], reason=row["reason"]))
    return found + remarks(survey)


def conclude(survey: Survey) -> Conclusion:
    version, gpu = str(survey.install.version), survey.gpu or say("a machine with no AMD GPU")
    needed = [id for id, finding in survey.findings.items() if finding.status == "needed"]
    text = "vLLM {version} on {gpu} needs {count} of the patches."
    lines = [say(text, count=len(needed), version=version, gpu=gpu)]
    if upgrades := {patch.upgrade for id in needed if (patch := catalogue.patches()[id]).upgrade}:
        text = "For some defects here, upgrading to {release} is the better cure."
        lines.insert(0, say(text, release=max(map(str, upgrades))))
    if held := [*survey.built, *survey.own.names]:
        text = "The overlay holds: {ids}. The installed vLLM is unchanged."
        lines.append(say(text, ids=", ".join(held)))
    if survey.gpu:
        lines.append(UNTRIED)
    facts: Json = {"built": [id for id, by in survey.built.items() if by == "ours"]}
    doubt = in_doubt(survey)
    rest, on_the_card = warnings(survey)[len(doubt) :], [("Patches", line) for line in doubt]
    facts["files"] = stored_files(survey)
    return Conclusion([*doubt, *lines], rest, headlines=on_the_card, facts=facts)


def stored_files(survey: Survey) -> list[Json]:
    """The overlay's files as a run keeps them, for `compare` and `bundle`."""
    patched = patched_files(survey)
    listed = zip(checksums(survey, patched), patched, strict=True)
    return [row | {"diff": file["diff"]} for row, file in listed]
