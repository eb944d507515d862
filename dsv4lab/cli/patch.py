"""Commands for the compatibility patches."""

import gc
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dsv4lab.base.files import Json
from dsv4lab.cli.common import AnyProfile, AsJson, Set, answering, judged, tell
from dsv4lab.errors import BadInput

if TYPE_CHECKING:
    from dsv4lab.patches.status import Survey
    from dsv4lab.profile import Profile

app = typer.Typer(help="Look at a vLLM, and build the patches that it needs.", no_args_is_help=True)
ASSUMED_GPU = "gfx942"
SOURCES = {"pack": " (from the pack)", "table": " (from your table)", "yours": " (from your files)"}
Vllm = Annotated[Path | None, Option(help="A folder with vllm/ and its dist-info.")]
Gpu = Annotated[str | None, Option(help="An architecture such as gfx942. By default, detected.")]
Units = Annotated[int | None, Option("--compute-units", help="By default, detected.")]
PackDir = Annotated[Path | None, Option("--pack", help="An overlay pack's folder.")]
PackVersion = Annotated[str | None, Option(help="The vLLM version that the pack is made for.")]


def _survey(
    name: str | None,
    settings: list[str] | None,
    vllm: Path | None,
    kernels: bool = True,
    **options: object,
) -> tuple["Profile", "Survey"]:
    """The profile and its survey. With no profile, any launch on an AMD GPU is considered."""
    from dsv4lab import patches, profile
    from dsv4lab.server import engines, fitting, patching

    gc.disable()  # the command ends soon, and collecting its syntax trees would take a third of it
    given = {f"patches.{key}": value for key, value in options.items() if value is not None}
    loaded = profile.change(profile.load(name or "dsw", settings), given)
    found = patches.install_at(vllm) if vllm else patching.installed(loaded)
    if found is None and engines.in_container(loaded.engine):
        raise BadInput("The image's vLLM version is not known. State it with --pack-version.")
    if found is None:
        raise BadInput(f"{engines.missing(loaded.engine)} Or name a folder with --vllm.")
    python = None if vllm else engines.find(loaded.engine)
    if not name and not loaded.patches.gpu and not patching.amd_gpu(python):
        print(f"No AMD GPU was found, so {ASSUMED_GPU} is assumed.")
        loaded = profile.change(loaded, {"patches.gpu": ASSUMED_GPU})
    engine = fitting.to_release(loaded, found.version).engine if name else None
    if not kernels:
        loaded = profile.change(loaded, {"patches.kernels": None})
    elif name and not vllm:
        loaded = patching.with_kernels(loaded)
    return loaded, patching.survey_of(found, loaded.patches, python, engine)


@app.command()
def status(
    name: AnyProfile = None,
    vllm: Vllm = None,
    gpu: Gpu = None,
    pack: PackDir = None,
    pack_version: PackVersion = None,
    compute_units: Units = None,
    settings: Set = None,
    as_json: AsJson = False,
) -> None:
    """Say of each patch whether this vLLM needs it. Only its source is read.

    Exits 1 if a fix that affects answers is left out, and 3 if one cannot be judged.
    """
    with answering(as_json) as answer:
        options: Json = {"pack": pack, "pack_version": pack_version, "compute_units": compute_units}
        answer |= _answer(_survey(name, settings, vllm, gpu=gpu, **options)[1], as_json)


@app.command()
def build(
    name: AnyProfile = None,
    vllm: Vllm = None,
    gpu: Gpu = None,
    out: Annotated[Path | None, Option(help="By default, in the cache.")] = None,
    pack: PackDir = None,
    pack_version: PackVersion = None,
    compute_units: Units = None,
    settings: Set = None,
    as_json: AsJson = False,
) -> None:
    """Build the overlay tree. The installed vLLM is not touched."""
    from dsv4lab.patches import status
    from dsv4lab.server import engines, patching

    with answering(as_json) as answer:
        options: Json = {"pack": pack, "pack_version": pack_version, "compute_units": compute_units}
        loaded, planned = _survey(name, settings, vllm, gpu=gpu, **options)
        built = status.build(planned, out or patching.location(planned))
        listed = [{key: row[key] for key in ("path", "patches", "sha256")} for row in built.files]
        answer |= _answer(planned, as_json) | {"overlay": str(built.path), "files": listed}
        imported = bool(planned.files) and not vllm
        answer |= {"changed": len(built.changed), "imported": imported}
        unimported = "compile; they were not imported, since --vllm names no interpreter"
        checked = unimported if vllm else "import"
        if imported:
            python = engines.require(loaded.engine)
            patching.check_imports(planned, built.path, python, loaded.engine.env)
        differing = f"{len(listed)} files differ from the installed ones, and {checked}."
        tell(as_json, "", differing if listed else "There is nothing to patch.")
        tell(as_json, f"Overlay: {built.path}{'' if built.changed else ' (nothing changed)'}")


@app.command()
def edit(
    file: Annotated[str, typer.Argument(help="A file of vLLM or AITER: its path, name or module.")],
    name: AnyProfile = None,
    out: Annotated[Path, Option(help="The folder for your copies.")] = Path("my-patches"),
    vllm: Vllm = None,
    gpu: Gpu = None,
    settings: Set = None,
    as_json: AsJson = False,
) -> None:
    """Make a copy of an installed file to edit. It has the patches that the profile builds."""
    from dsv4lab.base import files, overlay
    from dsv4lab.patches import own

    with answering(as_json) as answer:
        plain = [*(settings or ()), "patches.files=[]"]
        planned = _survey(name, plain, vllm, kernels=False, gpu=gpu)[1]
        install, out = planned.install, files.expand(out).absolute()
        if install.unseen:
            raise BadInput("The source is in the image. Name a copy of its packages with --vllm.")
        if any(overlay.overlaps(out / root.name, root) for root in install.roots.values()):
            raise BadInput(f"{out} holds the installed packages. Choose another folder with --out.")
        path = own.installed_path(file, install)
        if (out / path).exists():
            raise BadInput(
                f"{out / path} exists, and may hold your edits. Delete it to start again."
            )
        text = own.text_of(path, install, planned.files) or ""
        files.write(out / path, own.stamped(path, text, install))
        included = planned.changed_by.get(path, [])
        answer |= {"file": str(out / path), "path": path, "patches": included}
        tell(as_json, f"Edit {out / path}")
        tell(as_json, *([f"It already has: {', '.join(included)}."] if included else []))
        tell(
            as_json, f"To use it, name its folder in the profile, or pass --set patches.files={out}"
        )


def _answer(planned: "Survey", as_json: bool) -> Json:
    from dsv4lab.patches import status

    rows, version = status.described(planned), str(planned.install.version)
    tell(as_json, f"vLLM {version} on {planned.gpu or 'a machine with no AMD GPU'}")
    for row in rows:
        source = SOURCES.get(row["built"], "")
        if row["id"] in planned.broken or (row["status"] == "needed" and not row["built"]):
            source = " (NOT BUILT)"
        detail = textwrap.fill(f"{row['reason']} Evidence: {row['evidence']}", 96)
        tell(as_json, f"{row['status']:15} {row['id']}{source}", textwrap.indent(detail, "    "))
    for path, names in planned.changed_by.items():
        if theirs := [name for name in names if name in planned.own.names]:
            tell(as_json, f"{'yours':15} {path}: {', '.join(theirs)}")
    lesser = status.lesser_warnings if planned.install.unseen else status.remarks
    warnings = [*lesser(planned), *status.alarms(planned)]  # the last line is the one that is seen
    tell(as_json, status.UNTRIED, *(f"Warning: {line}" for line in warnings))
    defects = [defect.sentence for defect in status.known_defects(planned)]
    facts = judged(status.checks(planned)) | {"vllm": version, "gpu": planned.gpu}
    return facts | {"patches": rows, "warnings": status.warnings(planned), "defects": defects}
