"""Start, watch and stop a profile's server."""

from __future__ import annotations

import threading
import time
from pathlib import Path

import ipywidgets as w

from dsv4lab import profile as profiles
from dsv4lab.files import Json
from dsv4lab.serving import logs, registry
from dsv4lab.views import inline
from dsv4lab.views.widgets.jobs import Job, live, pre, show


def _state(name: str) -> Json:
    server = next((s for s in registry.known() if s.profile == name and s.alive), None)
    if server is None:
        return {"profile": name, "state": "stopped", "url": None, "log": None}
    return {
        "profile": name,
        "state": "up" if server.ready else "starting",
        "url": server.url,
        "log": server.log,
    }


def control_panel(profile: str = "mini") -> None:
    if not live():
        inline.table("servers", "Servers", [_state(name) for name in profiles.names()])
        return
    choice = w.Dropdown(
        options=list(dict.fromkeys([profile, *profiles.names()])), description="Profile"
    )
    start, health, stop, cancel = (
        w.Button(description=text) for text in ("Start", "Check health", "Stop", "Cancel")
    )
    state, said, log = w.HTML(), w.HTML(), w.HTML()

    def refresh() -> None:
        now = _state(Path(choice.value).stem)
        busy = " (working…)" * job.running
        state.value = pre(f"Server: {now['state']}" + f" at {now['url']}" * bool(now["url"]) + busy)
        said.value = pre("\n".join(job.lines[-10:]))
        log.value = pre(logs.tail(Path(now["log"]), 12) if now["log"] else "")
        start.disabled = choice.disabled = job.running
        stop.disabled = health.disabled = job.running or now["state"] == "stopped"
        cancel.disabled = not job.running

    def follow() -> None:
        while state.comm:
            refresh()
            time.sleep(1)

    job = Job(lambda: None)  # one thread does all the refreshing, so that no stale state can win
    start.on_click(lambda _: job.start("server", "up", choice.value, "--prepare"))
    health.on_click(lambda _: job.start("server", "status", choice.value))
    stop.on_click(lambda _: job.start("server", "down", choice.value))
    cancel.on_click(lambda _: job.cancel())
    threading.Thread(target=follow, daemon=True).start()
    buttons = w.HBox([choice, start, health, stop, cancel], layout={"flex_flow": "row wrap"})
    show(w.VBox([buttons, state, said, w.Label("The server's log"), log]))
