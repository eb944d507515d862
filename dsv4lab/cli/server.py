"""Commands for a server that stays up between notebooks."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dsv4lab import experiments
from dsv4lab.cli.common import AnyProfile, AsJson, ProfileName, Set, answering, judged, tell
from dsv4lab.errors import Failed
from dsv4lab.verdicts import Check

app = typer.Typer(help="Start, inspect or stop a profile's server.", no_args_is_help=True)


def _name(profile_name: str | None) -> str | None:
    from dsv4lab import profile
    from dsv4lab.server import registry

    if profile_name is None or any(s.profile == profile_name for s in registry.known()):
        return profile_name
    return profile.load(profile_name).name


@app.command()
def up(
    name: ProfileName = "cpu",
    settings: Set = None,
    prepare: Annotated[bool, Option("--prepare", help="Download and patch first.")] = False,
    force: Annotated[bool, Option("--force", help="Ignore the preflight.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start the server, or reuse the one that matches, and leave it running."""
    from dsv4lab import pipeline
    from dsv4lab.lab import Lab
    from dsv4lab.runs import Run
    from dsv4lab.server import continuing, engines, fitting, launcher, patching, weights

    with answering(as_json) as answer:
        forced = ["engine.ignore_preflight=true"] if force else []
        loaded = fitting.load(name, [*(settings or ()), *forced])
        pipeline.validate([loaded])
        engines.ensure(loaded.engine)
        if prepare and launcher.of(loaded).starts_server:
            weights.fetch(loaded.model)
            if not experiments.find("patches").skip_reason(loaded):
                patching.build(loaded)
        run = continuing.continuable(loaded) or Run.create(loaded)
        endpoint = Lab(run, loaded, "launch", keep_server=True).endpoint
        answer |= {"ok": True, "url": endpoint.url, "model": endpoint.model}
        tell(as_json, f"{endpoint.url} is healthy. To stop it: dsv4lab server down {loaded.name}")


@app.command()
def status(
    name: AnyProfile = None,
    timeout: Annotated[float, Option(min=0.1, help="Seconds to wait for a token.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Show the running servers, by default all. Healthy means that a token is generated in time."""
    from dsv4lab.client.endpoint import Endpoint
    from dsv4lab.server import registry

    with answering(as_json) as answer:
        rows = []
        asking = Endpoint("", timeout_s=timeout)  # which refuses a timeout out of range
        running = registry.running(_name(name))
        checks = [Check.fact("a server is running", bool(running))]
        for server in running:
            endpoint = replace(asking, url=server.url, model=server.model)
            trouble = server.ready and endpoint.unhealthy(timeout)
            state = "healthy" if server.ready else "starting"
            if trouble:
                state = f"unhealthy ({trouble})"
            checks.append(Check(server.profile, 1, int(server.ready), fault=bool(trouble)))
            pid = server.leader.pid if server.leader else None
            facts = {key: getattr(server, key) for key in ("profile", "url", "model", "log")}
            rows.append(facts | {"state": state, "pid": pid})
        answer |= judged(checks) | {"servers": rows}
        lines = ["{profile}: {state} at {url}, process {pid}".format(**row) for row in rows]
        tell(as_json, *lines or ["No server is running."])


@app.command()
def logs(
    name: AnyProfile = None, lines: Annotated[int, Option("--lines", "-n", min=1)] = 50
) -> None:
    """Show the end of the running server's log, or else of the latest one."""
    from dsv4lab.runs import every_run
    from dsv4lab.server import registry
    from dsv4lab.tools.diagnosis import logs as reading

    paths = [Path(server.log) for server in registry.running(_name(name))]
    stored = [log for run in every_run(_name(name)) for log in sorted(run.path.glob("logs/*.log"))]
    if not paths + stored:
        raise Failed("No server has been started yet, so there is no log.")
    for path in paths or stored[-1:]:
        print(f"{path}\n{reading.tail(path, lines)}")


@app.command()
def down(
    name: AnyProfile = None,
    force: Annotated[bool, Option("--force", help="Even if a batch is using it.")] = False,
) -> None:
    """Stop the profile's server, or every server, with all its processes."""
    from dsv4lab.server import registry

    wanted = _name(name)
    with registry.locked() as servers:
        chosen = [server for server in servers if wanted in (None, server.profile)]
        for server in chosen:
            if not force and (batches := [user for user in server.users if user.batch]):
                raise Failed(
                    f"The run {batches[0].run} (process {batches[0].holder.pid}) is using the "
                    f"server of {server.profile}. Pass --force to stop it all the same."
                )
            server.stop()
            print(f"Stopped the server of {server.profile}.")
    if not chosen:
        print("No server is running.")
