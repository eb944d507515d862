"""The commands that set up an engine, a workspace, Jupyter or a deployment."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dsv4lab import experiments, workspace
from dsv4lab.base.files import expand
from dsv4lab.cli.common import DEFAULT_PROFILES, ProfileName, Profiles, Set
from dsv4lab.errors import BadInput

app = typer.Typer()
STACK_FORCE_HELP = "Even if it will not start, or may answer wrongly."


@app.command()
def setup(profiles: Profiles = None, settings: Set = None) -> None:
    """Install the profiles' engines and download their models."""
    from dsv4lab import profile
    from dsv4lab.server import engines, launcher, weights

    for each in [profile.load(name, settings) for name in profiles or DEFAULT_PROFILES]:
        if not launcher.of(each).starts_server:
            raise BadInput(f"The profile {each.name} starts no server, so it needs no set-up.")
        python = engines.ensure(each.engine) or engines.require(each.engine)
        folder = weights.fetch(each.model)["folder"]
        print(f"{each.name}: the engine is {python}, and the model is in {folder}")


@app.command()
def use(name: ProfileName) -> None:
    """Choose the profile of every notebook that names none."""
    from dsv4lab import notebook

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
    from dsv4lab import profile
    from dsv4lab.server import fitting, patching, preflight
    from dsv4lab.server import stack as stacks
    from dsv4lab.tools import deploy

    caddyfile = deploy.caddyfile(domain, allow, allow_everyone)
    image = patching.in_image(profile.load(name, settings))
    loaded = fitting.load(name, settings, image.version if image else None)
    made = stacks.make(loaded, domain, caddyfile)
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
            content = _for_this_installation(source)
            target = folder / name / source.name
            if content is None:
                continue
            if not target.exists():
                target.write_bytes(content)
            elif target.read_bytes() != content:
                print(f"Kept your {target}, which differs from this release's.")
    print(f"In {folder}, open notebooks/00_start_here.ipynb, or run `dsv4lab run mini`.")


def _for_this_installation(source: Path) -> bytes | None:
    """A shipped file without the experiments that have been removed. None for their notebooks."""
    content = source.read_bytes()
    for stage in experiments.removed():
        if source.name.endswith(f"_{stage}.ipynb"):
            return None
        if source.suffix == ".yaml":  # a section is its own line, and the indented ones after it
            content = re.sub(rb"(?m)^%b:.*\n(?:(?: .*)?\n)*" % stage.encode(), b"", content)
    return content


@app.command("kernel")
def register_with_jupyter(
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
