"""Each patch's status for one installed vLLM, and the overlay that holds the chosen ones."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from dsv4lab.base import files, overlay
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.errors import BadInput, Failed
from dsv4lab.patches import (
    Context,
    Finding,
    Install,
    Patch,
    Source,
    Unrecognised,
    catalogue,
    defects,
    judging,
    own,
)
from dsv4lab.patches.defects import Defect
from dsv4lab.patches.own import Own
from dsv4lab.patches.pack import Pack
from dsv4lab.patches.tables import BUILT, Tables
from dsv4lab.verdicts import Check

# Installed from source, AITER builds its kernels from these, which it finds beside its package.
AITER_SOURCES = ("csrc", "hsa", "3rdparty", "gradlib")
# AITER's builds overwrite their files in place, which through a link would change the installation.
AITER_BUILDS = "aiter/jit/build/"
BYTECODE = re.compile(r"__pycache__/([^/.]+)\.[^/]*pyc$")
ORDER = ("needed", "review", "use_flag", "optional", "fixed_upstream", "not_applicable")
COLUMNS = ("id", "status", "built", "reason", "evidence")
UNTRIED = say("None of these patches has run on an AMD GPU.")
UNSEEN = say(
    "The image's source was not read, so the workbench cannot patch it. "
    "Copy its packages out, and name the folder in patches.vllm_dir."
)
GPU_NOT_KNOWN = say(
    "ANSWERS MAY BE WRONG on an AMD GPU: none was found here, so no fix for one is built. "
    "Name it in patches.gpu."
)
CALL_FOR_A_CHANGE = ("needed", "optional", "review", "use_flag")
Added = dict[tuple[str, str], set[str]]  # the lines that each patch gave each file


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
    built: dict[str, str] = field(default_factory=dict)  # by id: "ours", "pack", "table" or "yours"
    skipped: list[str] = field(default_factory=list)
    undone: list[str] = field(default_factory=list)  # our patches that the user's files lack
    broken: list[str] = field(default_factory=list)  # whose defect the user's files bring in
    copied: list[str] = field(default_factory=list)  # skipped patches that their copies may hold
    kernel_warnings: list[Sentence] = field(default_factory=list)

    @property
    def variables(self) -> dict[str, str]:
        """The engine's variables that each name a file of the overlay."""
        return self.pack.variables | self.tables.variables

    def content(self) -> str:
        """A name for what the overlay changes, the same on every machine."""
        return files.digest({p: hashlib.sha256(d).hexdigest() for p, d in self.files.items()})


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
    variables: Mapping[str, str] | None = None,
) -> Survey:
    """Check every patch, and apply in memory those that are needed, or optional and enabled.

    The files of an overlay pack come first, and are judged and patched like installed ones. The
    user's own changes, `theirs`, come last, and what they leave is judged again.
    """
    result = Survey(install, gpu, pack or Pack(), theirs or Own(), tables or Tables())
    result.skipped = catalogue.skipped(skip)
    catalogue.require(enable)
    context = Context(install.version, gpu, flags, variables or {})
    added = _add_patches(result, context, set(enable))
    for path, content in result.tables.files.items():
        result.files[path], result.changed_by[path] = content, ["gemm_tuning_tables"]
        result.built["gemm_tuning_tables"] = "table"
    _add_own(result, context, added)
    return result


def _overlaid(install: Install, contents: Mapping[str, bytes]) -> Source:
    """The installed source, with these files in the place of its own."""
    source = Source(install.roots)
    for path, content in contents.items():
        if path.endswith(".py"):
            source.edited[path] = content.decode("utf-8-sig", "replace")
    return source


def _judge(survey: Survey, patch: Patch, packed: Source, context: Context) -> tuple[Finding, bool]:
    """The finding, and whether the pack's files are the cure. `packed` is the source with them."""
    install = survey.install
    if not _any_matches(survey.pack.files, patch.files or ["*.csv"]):
        return judging.of_install(patch, install, packed, context), False
    if patch.id not in survey.pack.mends:
        found = judging.of_source(patch, packed, context)
        if found.status == "needed" or (found.status == "review" and patch.affects_answers):
            return replace(found, reason=f"With the pack's files: {found.reason}"), False
        if found.status == "optional" and patch.edit:
            return found, False
    stock = judging.of_install(patch, install, Source(install.roots), context)
    return stock, stock.status in CALL_FOR_A_CHANGE


def _edit(patch: Patch, finding: Finding, working: Source) -> Finding:
    """Apply a patch whole, or not at all. A wrong answer that it cannot cure stays `needed`."""
    before, edit = dict(working.edited), finding.edit or patch.edit
    try:
        if edit:
            edit(working)
    except Unrecognised as error:
        working.edited = before
        if finding.status == "needed" and patch.affects_answers:
            return Finding("needed", f"{finding.reason} The edit does not apply: {error}.")
        return judging.not_recognised(error)
    return finding


def _add_patches(survey: Survey, context: Context, enabled: set[str]) -> Added:
    """Fill the survey with the pack's files, and our patches on top of them."""
    packed = _overlaid(survey.install, survey.pack.files)
    working = _overlaid(survey.install, survey.pack.files)
    survey.files = dict(survey.pack.files)
    survey.changed_by = {path: ["pack"] for path in survey.pack.files}
    added: Added = {}
    for id, patch in catalogue.patches().items():
        finding, by_pack = _judge(survey, patch, packed, context)
        survey.findings[id] = finding
        wanted = finding.status == "needed" or (finding.status == "optional" and id in enabled)
        if by_pack:
            survey.built[id] = "pack"
        if by_pack or not wanted or finding == judging.KNOWN_IN_IMAGE:
            continue
        if id in survey.skipped:
            if patch.edit and _any_matches(survey.own.copies, patch.files):
                survey.copied.append(id)
            continue
        before = dict(working.edited)
        survey.findings[id] = _edit(patch, finding, working)
        for path, text in working.edited.items():
            if before.get(path) != text:
                survey.built[id] = "ours"
                survey.files[path] = text.encode()
                survey.changed_by.setdefault(path, []).append(id)
                old = before.get(path) or (packed.text(path) if packed.exists(path) else "")
                added[id, path] = _code(text) - _code(old)
    return added


def _add_own(survey: Survey, context: Context, added: Added) -> None:
    """Apply the user's changes, and find the fixes that they undo or supply."""
    ours = dict(survey.files)
    own.apply(survey.own, survey.install, survey.files, survey.changed_by)
    changed = [path for path, content in survey.files.items() if content != ours.get(path)]
    if not changed:
        return
    for (id, path), lines in added.items():
        kept = lines & _code(survey.files[path].decode())
        if kept != lines & _code(ours[path].decode()):
            survey.undone.append(id)
            survey.changed_by[path].remove(id)
    before, after = _overlaid(survey.install, ours), _overlaid(survey.install, survey.files)
    for id, patch in catalogue.patches().items():
        if not patch.affects_answers:
            continue
        was, now = (judging.of_source(patch, source, context) for source in (before, after))
        lacking = survey.findings[id].status in ("needed", "review") and id not in survey.built
        if now.status == was.status:
            continue
        if now.status == "needed":
            survey.broken.append(id)
        elif now.status == "review":
            survey.findings[id] = replace(now, reason=f"With your patches.files: {now.reason}")
            if survey.built.get(id) == "ours":
                survey.undone.append(id)
            else:
                survey.built.pop(id, None)
        elif lacking:
            survey.built[id] = "yours"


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
    links = {name: path for name, path in links.items() if not name.startswith(AITER_BUILDS)}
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


def _unbuilt(survey: Survey, status: str) -> list[str]:
    """The patches of this status that affect answers, and that the overlay does not hold."""
    ids = [id for id, finding in survey.findings.items() if finding.status == status]
    return [id for id in ids if id not in survey.built and catalogue.patches()[id].affects_answers]


def known_defects(survey: Survey) -> list[Defect]:
    """What is known to change this engine's answers, with the overlay as it is planned."""
    needed = [id for id in _unbuilt(survey, "needed") if id not in survey.broken]
    unread = [id for id in needed if survey.findings[id] == judging.KNOWN_IN_IMAGE]
    skipped = [id for id in needed if id in survey.skipped and id not in unread]
    found = [defects.in_image(unread)] if unread else []
    if skipped:
        found.append(defects.skipped(skipped))
    if survey.broken:
        found.append(defects.undone(survey.broken))
    for id in needed:
        if id not in (*unread, *skipped):
            found.append(defects.not_built(id, survey.findings[id]))
    for path, defect in survey.pack.defects.items():
        if not set(survey.changed_by[path]) & set(survey.own.names):  # or it may be mended
            found.append(defect)
    return found


def in_doubt(survey: Survey) -> list[Sentence]:
    """The warnings that it is not known whether this vLLM answers rightly."""
    undone = [id for id in survey.undone if catalogue.patches()[id].affects_answers]
    doubted = [id for id in [*_unbuilt(survey, "review"), *undone] if id not in survey.broken]
    found = (
        [
            say(
                "ANSWERS MAY BE WRONG: it is not known whether this vLLM has the fixes {ids}. "
                "Run `dsv4lab canary PROFILE` before you trust it, and then the audit.",
                ids=", ".join(dict.fromkeys(doubted)),
            )
        ]
        if doubted
        else []
    )
    if not survey.gpu and "rocm" in (survey.install.version.local or ""):
        found.append(GPU_NOT_KNOWN)
    for path, doubt in survey.pack.doubts.items():
        if survey.pack.defects.get(path) not in known_defects(survey):
            found.append(doubt)
    return found


def alarms(survey: Survey) -> list[Sentence]:
    """What comes before every other warning: answers are known to be wrong, or may be."""
    return [*(defect.sentence for defect in known_defects(survey)), *in_doubt(survey)]


def remarks(survey: Survey) -> list[Sentence]:
    """The warnings that no patch's own row shows."""
    undone = [
        say(
            "Your patches.files change or lack lines of the patch {id}. `dsv4lab patch edit` "
            "makes a copy that has them.",
            id=id,
        )
        for id in dict.fromkeys(survey.undone)
    ]
    copied = [
        say(
            "patches.skip does not change your copy in patches.files, which may still hold {id}.",
            id=id,
        )
        for id in survey.copied
    ]
    unseen = [UNSEEN] if survey.install.unseen else []
    supplied = dict.fromkeys([*survey.pack.warnings, *survey.tables.warnings])
    return [*unseen, *undone, *copied, *supplied, *survey.own.warnings, *survey.kernel_warnings]


def lesser_warnings(survey: Survey) -> list[Sentence]:
    """Every warning but the alarms."""
    found = []
    for row in rows(survey):
        if row["built"] or (survey.install.unseen and row["status"] == "review"):
            continue
        if row["status"] == "needed" and not catalogue.patches()[row["id"]].affects_answers:
            found.append(
                say(
                    "The patch {id} is needed, and is not built: {reason}",
                    id=row["id"],
                    reason=row["reason"],
                )
            )
        elif row["status"] in ("review", "use_flag"):
            found.append(
                say(
                    "{id} ({status}): {reason}",
                    id=row["id"],
                    status=row["status"],
                    reason=row["reason"],
                )
            )
    return found + remarks(survey)


def warnings(survey: Survey) -> list[Sentence]:
    return [*alarms(survey), *lesser_warnings(survey)]


def checks(survey: Survey) -> list[Check]:
    """Whether the engine has every fix that its answers depend on."""
    name = say("the fixes that affect answers")
    if known_defects(survey):
        found = [Check.fact(name, False)]
    elif in_doubt(survey):
        found = [
            Check.not_made(name, say("Only a source that the patches recognise can be judged."))
        ]
    else:
        found = [Check.fact(name, True)]
    lacking = [
        row["id"]
        for row in rows(survey)
        if row["status"] in ("needed", "review") and not row["built"]
        if not catalogue.patches()[row["id"]].affects_answers
    ]
    if lacking and survey.gpu:
        why = say("Without these the engine can only stop or be slow, which a launch shows.")
        found.append(Check.not_offered(", ".join(lacking), why))
    return found


def conclude(survey: Survey) -> Conclusion:
    version, gpu = str(survey.install.version), survey.gpu or say("a machine with no AMD GPU")
    needed = [id for id, finding in survey.findings.items() if finding.status == "needed"]
    text = "vLLM {version} on {gpu} needs {count} of the patches."
    lines = [say(text, count=len(needed), version=version, gpu=gpu)]
    if upgrades := {patch.upgrade for id in needed if (patch := catalogue.patches()[id]).upgrade}:
        lines.insert(
            0,
            say(
                "For some defects here, upgrading to {release} is the better cure.",
                release=max(map(str, upgrades)),
            ),
        )
    if held := [*survey.built, *survey.own.names]:
        lines.append(
            say("The overlay holds: {ids}. The installed vLLM is unchanged.", ids=", ".join(held))
        )
    if survey.gpu:
        lines.append(UNTRIED)
    facts: Json = {"built": [id for id, by in survey.built.items() if by == "ours"]}
    facts["files"] = stored_files(survey)
    first = alarms(survey)
    on_the_card = [("Patches", line) for line in first]
    return Conclusion(
        [*first, *lines],
        lesser_warnings(survey),
        checks=checks(survey),
        headlines=on_the_card,
        facts=facts,
    )


def stored_files(survey: Survey) -> list[Json]:
    """The overlay's files as a run keeps them, for `compare` and `bundle`."""
    patched = patched_files(survey)
    listed = zip(checksums(survey, patched), patched, strict=True)
    return [row | {"diff": file["diff"]} for row, file in listed]
