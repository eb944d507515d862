"""Try needles by hand against a running server."""

from __future__ import annotations

import re

import ipywidgets as w

from dsv4lab import profile as profiles
from dsv4lab.conclusion import tokens_label
from dsv4lab.probes import tasks
from dsv4lab.runs import every_run
from dsv4lab.serving import registry
from dsv4lab.studies import recall
from dsv4lab.views import inline
from dsv4lab.views.widgets.jobs import Job, live, pre, show


def needle_playground(profile: str = "mini") -> None:
    loaded = profiles.load(profile)
    if not live():
        trials = [
            trial for run in every_run(loaded.name)[-1:] for trial in run.records.of("needle")
        ]
        inline.table(
            "playground",
            "The latest needles",
            recall.listing(trials[-5:]) or [{"needles": "none yet"}],
        )
        return
    lengths = [(tokens_label(2**power), 2**power) for power in range(8, 19)]
    length = w.SelectionSlider(options=lengths, value=1024, description="Tokens")
    depth = w.FloatSlider(0.0, min=0, max=1, step=0.05, description="Depth", readout_format=".0%")
    repeats = w.IntSlider(2, min=1, max=20, description="Repeats")
    task = w.Dropdown(options=list(tasks.KEYS_PER_TASK), description="Task")
    url = w.Text(placeholder="the running server", description="URL")
    ask, cancel = w.Button(description="Ask"), w.Button(description="Cancel", disabled=True)
    bar, said = w.IntProgress(description="Done"), w.HTML()

    def refresh() -> None:
        bar.value = sum(bool(re.match(r"\s*\S+ at +\d+%", line)) for line in job.lines)
        said.value = pre("\n".join(job.lines[-25:]))
        ask.disabled, cancel.disabled = job.running, not job.running

    def begin(_: object) -> None:
        up = sorted(
            (s for s in registry.known() if s.alive and s.ready),
            key=lambda s: s.profile != loaded.name,
        )
        if not (url.value or up):
            said.value = pre("No server is up. Start one in the control panel, or give a URL.")
            return
        where = ["--url", url.value] if url.value else ["--url", up[0].url, "--model", up[0].model]
        served = (
            loaded
            if url.value or up[0].profile not in profiles.names()
            else profiles.load(up[0].profile)
        )
        bar.max = repeats.value
        grid = [
            "--lengths",
            length.value,
            "--depths",
            round(depth.value, 2),
            "--repeats",
            repeats.value,
        ]
        job.start("needle", *where, *grid, "--task", task.value, "--style", served.needle.style)

    job = Job(refresh)
    ask.on_click(begin)
    cancel.on_click(lambda _: job.cancel())
    show(w.VBox([length, depth, repeats, task, url, w.HBox([ask, cancel, bar]), said]))
