"""Commands for the compatibility patches."""

from __future__ import annotations

import gc
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dsv4lab.cli.common import AsJson, Set, answering, tell
from dsv4lab.errors import BadInput
from dsv4lab.files import Json

if TYPE_CHECKING:
    from dsv4lab.patches.survey import Survey
    from dsv4lab.profile import Profile

app = typer.Typer(help="Look at a vLLM, and build the patches that it needs.", no_args_is_help=True)
ASSUMED_GPU = "gfx942"
Name = Annotated[
    str | None, typer.Argument(metavar="[PROFILE]", help="Whose engine, flags and patch settings.")
]
Vllm = Annotated[Path | None, typer.Option(help="A folder with vllm/ and its dist-info.")]
Gpu = Annotated[
    str | None, typer.Option(help="An architecture such as gfx942. By default, detected.")
]
Units = Annotated[int | None, typer.Option("--compute-units", help="By default, detected.")]
PackDir = Annotated[Path | None, typer.Option("--pack", help="An overlay pack's folder.")]
PackVersion = Annotated[
    str | None, typer.Option(help="The vLLM version that the pack is made for.")
]


def _survey(
    name: str | None, settings: list[str] | None, vllm: Path | None, **options: object
) -> tuple[Profile, Survey]:
    """With no profile, any way of launching is considered, and an AMD GPU is assumed."""
    from dsv4lab import profile
    from dsv4lab.patches import install
    from dsv4lab.serving import engines, fitting, patching

    gc.disable()  # the command ends soon, and collecting its syntax trees would take a third of it
    given = {f"patches.{key}": value for key, value in options.items() if value is not None}
    loaded = profile.change(profile.load(name or "dsw", settings), given)
    found = install.at(vllm) if vllm else patching.installed(loaded)
    if found is None and loaded.engine.launcher == "compose":
        raise BadInput("The image's vLLM version is not known. State it with --pack-version.")
    if found is None:
        raise BadInput(f"{engines.missing(loaded.engine)} Or name a folder with --vllm.")
    python = None if vllm else engines.find(loaded.engine)
    if not name and not loaded.patches.gpu and not patching.amd_gpu(python):
        print(f"No AMD GPU was found, so {ASSUMED_GPU} is assumed.")
        loaded = profile.change(loaded, {"patches.gpu": ASSUMED_GPU})
    engine = fitting.to_release(loaded, found.version).engine if name else None
    return loaded, patching.survey_of(found, loaded.patches, python, engine)


def _answer(planned: Survey, as_json: bool) -> Json:
    from dsv4lab.patches import status

    rows = status.described(planned)
    tell(
        as_json, [f"vLLM {planned.install.version} on {planned.gpu or 'a machine with no AMD GPU'}"]
    )
    for row in rows:
        by_pack = " (from the pack)" * (row["built"] == "pack")
        detail = textwrap.fill(
            f"{row['reason']} Evidence: {row['evidence']}",
            100,
            initial_indent=" " * 4,
            subsequent_indent=" " * 4,
        )
        tell(as_json, [f"{row['status']:15} {row['id']}{by_pack}", detail])
    warnings = status.warnings(planned) if planned.install.unseen else planned.pack.warnings
    tell(as_json, [*(f"Warning: {line}" for line in warnings), status.UNTRIED])
    facts = {"vllm": str(planned.install.version), "gpu": planned.gpu}
    return facts | {"patches": rows, "warnings": status.warnings(planned)}


@app.command()
def status(
    name: Name = None,
    vllm: Vllm = None,
    gpu: Gpu = None,
    pack: PackDir = None,
    pack_version: PackVersion = None,
    compute_units: Units = None,
    settings: Set = None,
    as_json: AsJson = False,
) -> None:
    """Say of each patch whether this vLLM needs it. Only its source is read."""
    with answering(as_json) as answer:
        options = {"pack": pack, "pack_version": pack_version, "compute_units": compute_units}
        answer |= _answer(_survey(name, settings, vllm, gpu=gpu, **options)[1], as_json)


@app.command()
def build(
    name: Name = None,
    vllm: Vllm = None,
    gpu: Gpu = None,
    out: Annotated[Path | None, typer.Option(help="By default, in the cache.")] = None,
    pack: PackDir = None,
    pack_version: PackVersion = None,
    compute_units: Units = None,
    settings: Set = None,
    as_json: AsJson = False,
) -> None:
    """Build the overlay tree. The installed vLLM is not touched."""
    from dsv4lab.patches import building
    from dsv4lab.serving import engines, patching

    with answering(as_json) as answer:
        options = {"pack": pack, "pack_version": pack_version, "compute_units": compute_units}
        loaded, planned = _survey(name, settings, vllm, gpu=gpu, **options)
        built = building.build(planned, out or patching.location(planned))
        listed = [{key: row[key] for key in ("path", "patches", "sha256")} for row in built.files]
        answer |= _answer(planned, as_json) | {"overlay": str(built.path), "files": listed}
        answer |= {"changed": len(built.changed), "imported": not vllm}
        if not vllm:
            patching.check_imports(
                planned, built.path, engines.require(loaded.engine), loaded.engine.env
            )
        checked = (
            "compile; they were not imported, since --vllm names no interpreter"
            if vllm
            else "import"
        )
        tell(as_json, [f"\n{len(listed)} files differ from the installed ones, and {checked}."])
        tell(as_json, [f"Overlay: {built.path}" + " (nothing changed)" * (not built.changed)])
