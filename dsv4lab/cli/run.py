"""The command `run`."""

import json
import time
from typing import Annotated

import typer
from typer import Option

from dsv4lab import experiments, workspace
from dsv4lab.cli.common import DEFAULT_PROFILES, Outputs, Profiles, Set, use_outputs

app = typer.Typer()
RESUME_HELP = "Go on with the named runs, the profiles' latest, or the latest batch."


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
    from dsv4lab import pipeline
    from dsv4lab.report import site
    from dsv4lab.server import fitting

    use_outputs(out)
    settings = list(settings or ())
    if force:
        settings.append("engine.ignore_preflight=true")
        for experiment in experiments.every().values():
            settings += experiment.when_forced
    chosen = [experiments.runnable(name).name for names in only or () for name in names.split(",")]
    if url:
        settings += ["engine.kind=external", f"engine.url={json.dumps(url)}"]
    if resume:
        runs = pipeline.to_resume(profiles or [], settings)
        pipeline.validate([], chosen)
    else:
        names = profiles or (["endpoint"] if url else DEFAULT_PROFILES)
        runs = pipeline.create([fitting.load(name, settings) for name in names], chosen)
    states = []
    index = workspace.outputs() / "site" / "index.html"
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
