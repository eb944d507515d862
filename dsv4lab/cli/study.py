"""Commands that set the workbench up, and run a study."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dsv4lab import experiments, notebook, pipeline, profile, workspace
from dsv4lab.base.files import expand
from dsv4lab.cli.common import Outputs, ProfileName, Set, use_outputs
from dsv4lab.errors import BadInput
from dsv4lab.report import site
from dsv4lab.server import engines, fitting, patching, preflight, weights
from dsv4lab.tools import deploy

app = typer.Typer()
DEFAULT_PROFILES = ["cpu", "mini"]
FORCED = ("engine.ignore_preflight=true", "canary.required=false")
RESUME_HELP = "Go on with the named runs, the profiles' latest, or the latest batch."
STACK_FORCE_HELP = "Even if it will not start, or may answer wrongly."
Profiles = Annotated[list[str] | None, Argument(help="Names or paths. By default cpu, then mini.")]


@app.command()
def run(
    profiles: Profiles = None,
    only: Annotated[list[str] | None, Option(metavar="STAGE", help="Run only this stage.")] = None,
    settings: Set = None,
    url: Annotated[str | None, Option(help="Probe this server, and start none.")] = None,
    out: Outputs = None,
    resume: Annotated[bool, Option("--resume", help=RESUME_HELP)] = False,
    force: Annotated[bool, Option("--force", help="Ignore the preflight and the canary.")] = False,
) -> None:
    """Run the notebooks in order, and print the path of the report."""
    use_outputs(out)
    settings = [*(settings or ()), *(FORCED if force else ())]
    chosen = [experiments.runnable(name).name for names in only or () for name in names.split(",")]
    if url:
        settings += ["engine.kind=external", f"engine.url={json.dumps(url)}"]
    if resume:
        runs = pipeline.to_resume(profiles or [], settings)
        pipeline.validate([], chosen)
    else:
        names = profiles or (["endpoint"] if url else DEFAULT_PROFILES)
        runs = pipeline.create([fitting.load(name, settings) for name in names], chosen)
    states, index = [], workspace.outputs() / "site" / "index.html"
    try:
        for each in runs:
            began = time.time()
            states += pipeline.execute(each, chosen)
    except KeyboardInterrupt:
        print("\nInterrupted. Every finished request is stored. To go on: dsv4lab run --resume")
        raise typer.Exit(130) from None
    reported = runs[-1].read()["stages"].get("report", {}).get("status") == "passed"
    if not (reported and index.exists() and index.stat().st_mtime > began):
        site.build()
    print(f"\nReport: {index}")
    raise typer.Exit(pipeline.exit_status(states))


@app.command()
def setup(profiles: Profiles = None, settings: Set = None) -> None:
    """Install the profiles' engines and download their models."""
    for each in [profile.load(name, settings) for name in profiles or DEFAULT_PROFILES]:
        if not each.launches:
            raise BadInput(f"The profile {each.name} starts no server, so it needs no set-up.")
        python = engines.ensure(each.engine) or engines.require(each.engine)
        folder = weights.fetch(each.model)["folder"]
        print(f"{each.name}: the engine is {python}, and the model is in {folder}")


@app.command()
def use(name: ProfileName) -> None:
    """Choose the profile of every notebook that names none."""
    notebook.use(name)


@app.command()
def stack(
    name: ProfileName,
    out: Annotated[Path, Option(help="The folder to write.")],
    domain: Annotated[str, Option(help="The host name that clients will use.")],
    allow: Annotated[list[str], Option(metavar="CIDR", help="Who may connect.")],
    allow_everyone: Annotated[bool, Option("--allow-everyone", help="Accept any list.")] = False,
    settings: Set = None,
    force: Annotated[bool, Option("--force", help=STACK_FORCE_HELP)] = False,
) -> None:
    """Write a Docker Compose deployment of the profile, behind Caddy."""
    caddyfile = deploy.caddyfile(domain, allow, allow_everyone)
    image = patching.in_image(profile.load(name, settings))
    loaded = fitting.load(name, settings, image.version if image else None)
    made = deploy.make(loaded, domain, caddyfile)
    warnings = preflight.require_deployable(loaded, made, force)
    deploy.write(made, expand(out))
    for warning in warnings:
        print(f"Warning: {warning}")
    print(f"Written to {out}. There, run: sha256sum -c SHA256SUMS && docker compose up -d")


@app.command()
def init(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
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
    widgets: Annotated[bool, Option("--widgets", help="If JupyterLab shows no widgets.")] = False,
) -> None:
    """Offer this environment as a kernel in any JupyterLab of this user. No package is touched."""
    from ipykernel.kernelspec import install
    from jupyter_core.paths import jupyter_data_dir

    # A kernel's `!dsv4lab` needs this environment's programs. Jupyter fills in ${PATH}.
    env = workspace.NO_TELEMETRY | {"PATH": f"${{PATH}}{os.pathsep}{Path(sys.executable).parent}"}
    path = install(user=True, kernel_name="dsv4lab", display_name="dsv4lab", env=env)
    if widgets:
        extension = Path("labextensions", "@jupyter-widgets")
        source = Path(sys.prefix, "share", "jupyter") / extension
        shutil.copytree(source, jupyter_data_dir() / extension, dirs_exist_ok=True)
    print(f"Registered in {path}. Reload JupyterLab, and choose the kernel dsv4lab.")
