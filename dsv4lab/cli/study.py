"""Commands that run a study and publish it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from dsv4lab.cli.common import Outputs, ProfileName, Set, use_outputs
from dsv4lab.errors import BadInput, Failed
from dsv4lab.files import expand

app = typer.Typer()
DEFAULT_PROFILES = ["cpu", "mini"]
FORCED = ("engine.ignore_preflight=true", "canary.required=false")
Profiles = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PROFILE]...", help="Names or paths. By default cpu, then mini."),
]


@app.command()
def run(
    profiles: Profiles = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="STAGE", help="Run only this stage.")
    ] = None,
    settings: Set = None,
    url: Annotated[str | None, typer.Option(help="Probe this server, and start none.")] = None,
    out: Outputs = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Go on with the named runs, the profiles' latest, or the latest batch."
        ),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Go on despite the preflight or the canary.")
    ] = False,
) -> None:
    """Run the notebooks in order, and print the path of the report."""
    from dsv4lab import pipeline, stages
    from dsv4lab.runs import batches
    from dsv4lab.serving import fitting
    from dsv4lab.views import site

    use_outputs(out)
    settings = [*(settings or ()), *(FORCED if force else ())]
    chosen = [stages.find(name) for names in only or () for name in names.split(",")]
    if url:
        settings += ["engine.kind=external", f"engine.url={json.dumps(url)}"]
    if resume:
        runs = batches.to_resume(profiles or [], settings, fitting.load)
    else:
        names = profiles or (["endpoint"] if url else DEFAULT_PROFILES)
        loaded = [fitting.load(name, settings) for name in names]
        pipeline.validate(loaded)
        runs = batches.create(loaded, [stage.name for stage in chosen])
    try:
        status = max([pipeline.execute(each, chosen) for each in runs])
    except KeyboardInterrupt:
        print("\nInterrupted. Every finished request is stored. To go on: dsv4lab run --resume")
        raise typer.Exit(130) from None
    print(f"\nReport: {site.build()}")
    raise typer.Exit(status)


@app.command()
def setup(profiles: Profiles = None, settings: Set = None) -> None:
    """Install the profiles' engines and download their models."""
    from dsv4lab import profile
    from dsv4lab.prepare import download
    from dsv4lab.serving import engines

    for each in [profile.load(name, settings) for name in profiles or DEFAULT_PROFILES]:
        if not each.launches:
            raise BadInput(f"The profile {each.name} starts no server, so it needs no set-up.")
        python = engines.ensure(each.engine)
        if python is None:
            raise Failed(engines.missing(each.engine))
        print(
            f"{each.name}: the engine is {python}, and the model is in "
            f"{download.fetch(each.model)['folder']}"
        )


@app.command()
def stack(
    name: ProfileName,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    domain: Annotated[str, typer.Option(help="The host name that clients will use.")],
    allow: Annotated[list[str], typer.Option(metavar="CIDR", help="Who may connect.")],
    allow_everyone: Annotated[
        bool, typer.Option("--allow-everyone", help="Accept an open list.")
    ] = False,
    settings: Set = None,
) -> None:
    """Write a Docker Compose deployment of the profile, behind Caddy."""
    from dsv4lab import profile
    from dsv4lab.serving import fitting, patching, proxy
    from dsv4lab.serving import stack as deployment

    caddyfile = proxy.caddyfile(domain, allow, allow_everyone)
    image = patching.in_image(profile.load(name, settings))
    loaded = fitting.load(name, settings, image.version if image else None)
    made = deployment.make(loaded, domain, caddyfile)
    deployment.write(made, expand(out))
    for warning in made.warnings:
        print(f"Warning: {warning}")
    print(f"Written to {out}. There, run: sha256sum -c SHA256SUMS && docker compose up -d")
