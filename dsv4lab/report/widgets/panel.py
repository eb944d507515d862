"""The control panel: buttons that start, check and stop a server."""

from pathlib import Path
from typing import Literal, NamedTuple

import ipywidgets as w

from dsv4lab import profile as profiles
from dsv4lab.report.widgets.common import WRAPPING, Job, pre, show_refreshing
from dsv4lab.server import registry
from dsv4lab.tools.diagnosis import logs


class ServerState(NamedTuple):
    profile: str
    state: Literal["stopped", "starting", "up"]
    url: str | None = None
    log: str | None = None


def show(profile: str) -> None:
    """Show the panel, with this profile chosen."""
    job = Job()
    names = list(dict.fromkeys([profile, *profiles.names()]))
    choice = w.Dropdown(options=names, description="Profile")
    start = w.Button(description="Start")
    health = w.Button(description="Check health")
    stop = w.Button(description="Stop")
    cancel = w.Button(description="Cancel")
    state = w.HTML()
    output = w.HTML()
    log = w.HTML()

    def refresh() -> None:
        server = state_of(Path(choice.value).stem)
        where = f" at {server.url}" if server.url else ""
        busy = " (working…)" if job.running else ""
        state.value = pre(f"Server: {server.state}{where}{busy}")
        output.value = pre(job.last_lines(10))
        log.value = pre(logs.tail(Path(server.log), 12) if server.log else "")
        start.disabled = choice.disabled = job.running
        stop.disabled = health.disabled = job.running or server.state == "stopped"
        cancel.disabled = not job.running

    start.on_click(lambda _: job.start("server", "up", choice.value, "--prepare"))
    health.on_click(lambda _: job.start("server", "status", choice.value))
    stop.on_click(lambda _: job.start("server", "down", choice.value))
    cancel.on_click(lambda _: job.cancel())
    controls = w.HBox([choice, start, health, stop, cancel], layout=WRAPPING)
    show_refreshing(w.VBox([controls, state, output, w.Label("The server's log"), log]), refresh)


def state_of(profile: str) -> ServerState:
    for server in registry.known():
        if server.profile == profile and server.alive:
            return ServerState(
                profile, "up" if server.ready else "starting", server.url, server.log
            )
    return ServerState(profile, "stopped")
