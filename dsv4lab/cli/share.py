"""Commands that publish results, or set the workbench up for someone."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dsv4lab import workspace
from dsv4lab.cli.common import AsJson, answering, tell, use_outputs
from dsv4lab.errors import BadInput

if TYPE_CHECKING:
    from dsv4lab.runs import Run

app = typer.Typer()
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or name.")]


def _run(name: str) -> Run:
    from dsv4lab.runs import find_run
    from dsv4lab.views import published

    study = name.removeprefix("published-")
    return published.run(study) if study != name else find_run(name)


@app.command()
def report(
    out: Annotated[
        Path | None, typer.Option(help="The site's folder. By default outputs/site.")
    ] = None,
    outputs: Annotated[
        Path | None, typer.Option("--from", help="The folder that holds runs/.")
    ] = None,
) -> None:
    """Build the static site from every stored run."""
    from dsv4lab.views import site

    if outputs is not None and not (outputs / "runs").is_dir():
        raise BadInput(f"{outputs} holds no runs/ folder.")
    use_outputs(outputs)
    print(f"Report: {site.build(out)}")


@app.command()
def compare(first: RunName, second: RunName, as_json: AsJson = False) -> None:
    """Show what changed between two runs, and what moved. Exits 1 on a regression."""
    from dsv4lab.studies import compare as comparing

    with answering(as_json) as answer:
        runs = _run(first), _run(second)
        changes, results = comparing.changes(*runs), comparing.results(*runs)
        worse = [row["what"] for row in results if row["verdict"] == comparing.WORSE]
        answer |= {"ok": not worse, "changes": changes, "results": results, "regressions": worse}
        tell(
            as_json,
            [
                f"{runs[0].name} -> {runs[1].name}",
                "",
                "Changed:" if changes else "Nothing was changed.",
            ],
        )
        tell(as_json, ["  {area:12} {what}: {first} -> {second}".format(**row) for row in changes])
        tell(as_json, ["", "Results:" if results else "They share no result."])
        tell(
            as_json, ["  {verdict:15} {what}: {first} -> {second}".format(**row) for row in results]
        )
        tell(as_json, ["", f"Regressions: {len(worse)}."])


@app.command()
def bundle(
    run: RunName,
    out: Annotated[Path | None, typer.Option(help="By default in outputs/bundles.")] = None,
) -> None:
    """Pack a run as a reproduction folder, with checksums and no weights."""
    from dsv4lab.runs import find_run
    from dsv4lab.views import bundle as packing

    found = find_run(run)
    print(f"Bundle: {packing.write(found, out or workspace.outputs() / 'bundles' / found.name)}")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy the notebooks and profiles into a folder. Files that are there are kept."""
    for name in ("notebooks", "params"):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for source in sorted(workspace.shipped(name).glob("[!.]*.*")):
            target = folder / name / source.name
            if not target.exists():
                shutil.copyfile(source, target)
            elif target.read_bytes() != source.read_bytes():
                print(f"Kept your {target}, which differs from this release's.")
    print(f"In {folder}, open notebooks/00_start_here.ipynb, or run `dsv4lab run mini`.")


@app.command()
def kernel(
    widgets: Annotated[
        bool, typer.Option("--widgets", help="For a JupyterLab that shows no widgets.")
    ] = False,
) -> None:
    """Offer this environment as a kernel in any JupyterLab of this user. No package is touched."""
    from ipykernel.kernelspec import install
    from jupyter_core.paths import jupyter_data_dir

    path = install(
        user=True, kernel_name="dsv4lab", display_name="dsv4lab", env=workspace.NO_TELEMETRY
    )
    if widgets:
        extension = Path("labextensions", "@jupyter-widgets")
        source = Path(sys.prefix, "share", "jupyter") / extension
        shutil.copytree(source, jupyter_data_dir() / extension, dirs_exist_ok=True)
    print(f"Registered in {path}. Reload JupyterLab, and choose the kernel dsv4lab.")
