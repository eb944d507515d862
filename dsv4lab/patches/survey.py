"""Each patch's status for one installed vLLM, and the files that the chosen ones change."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch

from dsv4lab.files import Json
from dsv4lab.patches import catalogue
from dsv4lab.patches.install import Install
from dsv4lab.patches.pack import Pack
from dsv4lab.patches.patch import Context, Finding, Patch
from dsv4lab.patches.source import Source, Unrecognised, without_collection

UNSEEN = Finding("review", "The source is in the image, and was not read.")


@dataclass
class Survey:
    install: Install
    gpu: str | None
    pack: Pack
    findings: dict[str, Finding] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # what the overlay holds for real
    changed_by: dict[str, list[str]] = field(default_factory=dict)  # by path
    built: dict[str, str] = field(default_factory=dict)  # by id: "ours" or "pack"


def _check(patch: Patch, context: Context) -> Finding:
    if patch.rocm_only and not context.gpu:
        return Finding("not_applicable", "There is no AMD GPU.")
    try:
        finding = patch.check(context)
    except Unrecognised as error:
        return _review(error)
    if finding.status == "needed" and patch.upgrade:
        return replace(
            finding, reason=f"Upgrading to {patch.upgrade} is the better cure. {finding.reason}"
        )
    return finding


def _review(error: Unrecognised) -> Finding:
    return Finding("review", f"The source is not recognised, and is left alone: {error}.")


@without_collection()
def survey(
    install: Install,
    gpu: str | None,
    flags: Json | None = None,
    *,
    enable: Iterable[str] = (),
    skip: Iterable[str] = (),
    pack: Pack | None = None,
) -> Survey:
    """Needed patches are made, and optional ones that are enabled. Nothing is written.

    Each file of an overlay pack takes the place of our own patches to that file.
    """
    result = Survey(install, gpu, pack or Pack())
    patches, supplied = catalogue.patches(), result.pack.files
    catalogue.require([*enable, *skip])
    stock = Context(Source(install.roots), install.version, gpu, flags)
    working = replace(stock, source=Source(install.roots))
    for id, patch in patches.items():
        finding = _check(patch, stock)
        if install.unseen and finding.status == "review":
            finding = UNSEEN
        result.findings[id] = finding
        wanted = finding.status == "needed" or (finding.status == "optional" and id in enable)
        before = dict(working.source.edited)
        if wanted and patch.edit and id not in skip:
            try:
                patch.edit(working)
            except Unrecognised as error:
                result.findings[id], working.source.edited = _review(error), before
        touched = [path for path, text in working.source.edited.items() if before.get(path) != text]
        if any(
            fnmatch(path, ours) for path in supplied for ours in touched or patch.files or ["*.csv"]
        ):
            working.source.edited = before
            if finding.status in ("needed", "optional", "review", "use_flag"):
                result.built[id] = "pack"
        elif touched:
            result.built[id] = "ours"
            for path in touched:
                result.changed_by.setdefault(path, []).append(id)
    result.files = {path: text.encode() for path, text in working.source.edited.items()} | supplied
    result.changed_by |= {path: ["pack"] for path in supplied}
    return result
