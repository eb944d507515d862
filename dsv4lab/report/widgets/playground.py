"""The needle playground: a form that runs `dsv4lab needle` against a running server."""

import ipywidgets as w

from dsv4lab import profile as profiles
from dsv4lab.client.prompts import PASSKEYS_PER_TASK
from dsv4lab.conclusion import tokens_label
from dsv4lab.profile import Profile
from dsv4lab.report.widgets.common import Job, pre, show_refreshing
from dsv4lab.runs import Run, every_run
from dsv4lab.server import registry


class Playground:
    """The form's controls, and the command that it runs."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.job = Job()
        self.earlier_runs: set[Run] = set()

        lengths = [(tokens_label(2**power), 2**power) for power in range(8, 19)]
        self.length = w.Dropdown(options=lengths, value=1024, description="Tokens")
        self.depth = w.FloatSlider(
            0.0, min=0, max=1, step=0.05, description="Depth", readout_format=".0%"
        )
        self.repeats = w.IntSlider(2, min=1, max=20, description="Repeats")
        self.task = w.Dropdown(options=list(PASSKEYS_PER_TASK), description="Task")
        self.url = w.Text(placeholder="the running server", description="URL")
        self.target = w.HTML()
        self.ask = w.Button(description="Ask")
        self.cancel = w.Button(description="Cancel", disabled=True)
        self.bar = w.IntProgress(description="Done")
        self.output = w.HTML()

    def show(self) -> None:
        self.ask.on_click(lambda _: self._begin())
        self.cancel.on_click(lambda _: self.job.cancel())
        form = [self.length, self.depth, self.repeats, self.task, self.url]
        buttons = w.HBox([self.ask, self.cancel, self.bar])
        show_refreshing(w.VBox([*form, self.target, buttons, self.output]), self._refresh)

    def _server(self) -> registry.RunningServer | None:
        """The running server to ask, unless a URL is given. The profile's own comes first."""
        if self.url.value:
            return None
        ready = [server for server in registry.known() if server.alive and server.ready]
        return min(ready, key=lambda server: server.profile != self.profile.name, default=None)

    def _refresh(self) -> None:
        server = self._server()
        target = f"{server.title} at {server.url}" if server else self.url.value
        if target:
            self.target.value = pre(f"It asks {target}.")
        else:
            self.target.value = pre(
                "No server is up. Start one in the control panel, or give a URL."
            )
        self.output.value = pre(self.job.last_lines(25))
        was_running = not self.cancel.disabled  # so the bar is set once more after the end
        if self.job.running or was_running:
            new_runs = set(every_run("needle")) - self.earlier_runs
            self.bar.value = sum(len(run.records.of("needle")) for run in new_runs)
        self.ask.disabled = self.job.running or not target
        self.cancel.disabled = not self.job.running

    def _begin(self) -> None:
        server = self._server()
        served = self.profile
        if server and server.profile in profiles.names():
            served = profiles.load(server.profile)
        options = {"url": server.url, "model": server.model} if server else {"url": self.url.value}
        options |= {
            "lengths": self.length.value,
            "depths": round(self.depth.value, 2),
            "task": self.task.value,
            "repeats": self.repeats.value,
            "style": profiles.value(served, "needle.style"),
        }
        self.bar.max = self.repeats.value
        self.earlier_runs.update(every_run("needle"))
        self.job.start("needle", *(f"--{name}={value}" for name, value in options.items()))
        self.job.lines.insert(0, f"Asked {server.title if server else self.url.value}:")
