"""Controls for a notebook. Each shows a widget, or in a batch a static picture or table."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import ipywidgets as w
from packaging.version import Version

from dsv4lab import display
from dsv4lab import profile as profiles
from dsv4lab.base import pictures, privacy, processes
from dsv4lab.base.files import Json
from dsv4lab.client.prompts import KEYS_PER_TASK
from dsv4lab.conclusion import tokens_label
from dsv4lab.experiments import launch, needle
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.report import exhibits, presentation, published, site, summary
from dsv4lab.runs import Run, every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import provenance, registry
from dsv4lab.tools import kv_plan as kv
from dsv4lab.tools.diagnosis import logs

WRAPPING = {"flex_flow": "row wrap"}
BADGES = {  # as in the report
    "passed": "color: #0b5c94; background: #cfe3f3",
    "failed": "color: #fff; background: #9c4500",
    "not judged": "color: #5f5200; background: #fff3b0",
}


def _live() -> bool:
    """Whether a person is at the other end. papermill and nbconvert allow no input."""
    return bool(getattr(getattr(display.shell(), "kernel", None), "_allow_stdin", False))


def _pre(text: str) -> str:
    style = "white-space: pre-wrap; line-height: 1.3; max-height: 20em; overflow: auto; margin: 0"
    return display.WRAPPER.format(f'<pre style="{style}">{escape(privacy.mask(text))}</pre>')


def _show_refreshing(box: w.VBox, refresh: Callable[[], None]) -> None:
    """Show a widget, and refresh it from one thread alone, so that no stale state can win."""

    def follow() -> None:
        while box.comm:
            refresh()
            time.sleep(0.5)

    threading.Thread(target=follow, daemon=True).start()
    display.show(box)


@dataclass
class Job:
    """One dsv4lab command at a time, in a process of its own so that cancelling is a Ctrl-C."""

    lines: list[str] = field(default_factory=list)
    process: Popen[str] | None = None
    cancelled: bool = False

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, *arguments: object) -> None:
        if self.running:
            return
        self.lines, self.cancelled = [], False
        argv = [sys.executable, "-m", "dsv4lab", *map(str, arguments)]
        # Its own session spares it when the kernel is interrupted, which is meant for a cell.
        self.process = processes.start(argv, stdout=PIPE, stderr=STDOUT, errors="replace")
        threading.Thread(target=self._follow, args=(self.process,), daemon=True).start()

    def cancel(self) -> None:
        if self.process and self.running:
            self.cancelled = True
            self.process.send_signal(signal.SIGTERM)

    def _follow(self, process: Popen[str]) -> None:
        with process:
            for line in process.stdout or ():
                self.lines.append(line.rstrip())
        if self.cancelled:
            self.lines.append("Cancelled.")


def kv_planner(
    version: str = "0.20.1", length: int = 32768, batched: int = 32768, gib: float = 1.39
) -> None:
    """DeepSeek-V4-Flash's KV budget. It opens on the launch that failed in the DSW study."""

    def plan(version: str, length: int, batched: int, gib: float) -> tuple[str, bytes]:
        flags = {"max-model-len": length, "max-num-batched-tokens": batched}
        made = kv.make(kv.FLASH, Version(version), flags, int(gib * kv.GIB))
        return "\n".join(made.sentences()), pictures.save(launch.kv_figure(made))["png"]

    if not _live():
        text, png = plan(version, length, batched, gib)
        display.text("The plan", text)
        display.figure("kv", "KV cache against the token budget", png)
        return
    look = {"style": {"description_width": "14em"}, "layout": {"width": "32em"}}
    versions = list(dict.fromkeys([version, *kv.CHECKED]))
    controls = [w.Dropdown(options=versions, description="vLLM", **look)]
    rows = controls.copy()
    for label, value, (low, high, step), box in (
        ("max-model-len", length, (8, 20, 1), w.BoundedIntText),
        ("max-num-batched-tokens", batched, (8, 20, 1), w.BoundedIntText),
        ("KV memory in GiB", gib, (-3, 8, 0.125), w.BoundedFloatText),
    ):
        # The plan reads the box, where any number can be typed. The slider only fills it in.
        typed = box(value, min=min(value, 2**low), max=max(value, 2**high), layout={"width": "7em"})
        slider = w.FloatLogSlider(base=2, min=low, max=high, step=step, description=label, **look)
        slider.readout, slider.continuous_update, slider.value = False, False, value
        slider.observe(lambda _, s=slider, t=typed: setattr(t, "value", round(s.value, 2)), "value")
        w.dlink((typed, "value"), (slider, "value"))
        controls.append(typed)
        rows.append(w.HBox([slider, typed], layout=WRAPPING))
    said, picture = w.HTML(), w.Image(layout={"max_width": "40em"})

    def refresh(_: object = None) -> None:
        text, picture.value = plan(*(control.value for control in controls))
        said.value = _pre(text)

    for control in controls:
        control.observe(refresh, "value")
    refresh()
    display.show(w.VBox([*rows, said, picture]))


def _state(name: str) -> Json:
    for server in (s for s in registry.known() if s.profile == name and s.alive):
        state = "up" if server.ready else "starting"
        return {"profile": name, "state": state, "url": server.url, "log": server.log}
    return {"profile": name, "state": "stopped", "url": None, "log": None}


def control_panel(profile: str = "mini") -> None:
    """Start, watch and stop a profile's server."""
    if not _live():
        display.table("servers", "Servers", [_state(name) for name in profiles.names()])
        return
    names, job = list(dict.fromkeys([profile, *profiles.names()])), Job()
    choice = w.Dropdown(options=names, description="Profile")
    buttons = [w.Button(description=text) for text in ("Start", "Check health", "Stop", "Cancel")]
    (start, health, stop, cancel), state, said, log = buttons, w.HTML(), w.HTML(), w.HTML()

    def refresh() -> None:
        now = _state(Path(choice.value).stem)
        where = f" at {now['url']}" if now["url"] else ""
        busy = " (working…)" if job.running else ""
        state.value = _pre(f"Server: {now['state']}{where}{busy}")
        said.value = _pre("\n".join(job.lines[-10:]))
        log.value = _pre(logs.tail(Path(now["log"]), 12) if now["log"] else "")
        start.disabled = choice.disabled = job.running
        stop.disabled = health.disabled = job.running or now["state"] == "stopped"
        cancel.disabled = not job.running

    start.on_click(lambda _: job.start("server", "up", choice.value, "--prepare"))
    health.on_click(lambda _: job.start("server", "status", choice.value))
    stop.on_click(lambda _: job.start("server", "down", choice.value))
    cancel.on_click(lambda _: job.cancel())
    row = w.HBox([choice, *buttons], layout=WRAPPING)
    _show_refreshing(w.VBox([row, state, said, w.Label("The server's log"), log]), refresh)


def needle_playground(profile: str = "mini") -> None:
    """Try needles by hand against a running server."""
    loaded = profiles.load(profile)
    if not _live():
        trials = [t for run in every_run(loaded.name)[-1:] for t in run.records.of("needle")]
        rows = needle.listing(trials[-5:]) if trials else [{"needles": "none yet"}]
        display.table("playground", "The latest needles", rows)
        return
    lengths = [(tokens_label(2**power), 2**power) for power in range(8, 19)]
    length = w.Dropdown(options=lengths, value=1024, description="Tokens")
    depth = w.FloatSlider(0.0, min=0, max=1, step=0.05, description="Depth", readout_format=".0%")
    repeats = w.IntSlider(2, min=1, max=20, description="Repeats")
    task = w.Dropdown(options=list(KEYS_PER_TASK), description="Task")
    url = w.Text(placeholder="the running server", description="URL")
    ask, cancel = w.Button(description="Ask"), w.Button(description="Cancel")
    bar, model, said, job = w.IntProgress(description="Done"), w.HTML(), w.HTML(), Job()
    earlier: set[Run] = set()

    def server() -> registry.RunningServer | None:
        up = [s for s in registry.known() if s.alive and s.ready and not url.value]
        return min(up, key=lambda s: s.profile != loaded.name, default=None)

    def refresh() -> None:
        asked = f"{up.title} at {up.url}" if (up := server()) else url.value
        none = "No server is up. Start one in the control panel, or give a URL."
        model.value = _pre(f"It asks {asked}." if asked else none)
        said.value = _pre("\n".join(job.lines[-25:]))
        if job.running or not cancel.disabled:  # and once more after its end
            bar.value = sum(len(r.records.of("needle")) for r in set(every_run("needle")) - earlier)
        ask.disabled, cancel.disabled = job.running or not asked, not job.running

    def begin(_: object) -> None:
        up, bar.max = server(), repeats.value
        served = profiles.load(up.profile) if up and up.profile in profiles.names() else loaded
        options = {"url": up.url, "model": up.model} if up else {"url": url.value}
        options |= {"lengths": length.value, "depths": round(depth.value, 2), "task": task.value}
        options |= {"repeats": repeats.value, "style": NeedleSettings.of(served).style}
        earlier.update(every_run("needle"))
        job.start("needle", *(f"--{name}={value}" for name, value in options.items()))
        job.lines.insert(0, f"Asked {up.title if up else url.value}:")

    cancel.disabled = True
    ask.on_click(begin)
    cancel.on_click(lambda _: job.cancel())
    row = w.HBox([ask, cancel, bar])
    _show_refreshing(w.VBox([length, depth, repeats, task, url, model, row, said]), refresh)


def _badge(name: str, status: str) -> str:
    style = f"padding: .1em .6em; border-radius: 1em; {BADGES.get(status, 'border: 1px solid')}"
    mark = summary.MARKS.get(status, "")
    return f'<b>{escape(name)}</b> <span style="{style}">{mark} {escape(status)}</span>'


def _stage(run: Run, name: str) -> list[w.Widget]:
    results, state = Results(run, name), run.read()["stages"][name]
    stored = results.read()
    is_published = "published" in run.read()
    status = "published" if is_published else summary.stage_status(run, name, stored)
    lines = display.conclusion_lines(stored["conclusion"]) if stored["conclusion"] else []
    if state.get("stale"):
        lines.insert(0, "What follows is from an earlier attempt.")
    if state.get("stale") or not lines:
        lines.insert(0, state.get("reason") or "")
    if damaged := stored.get("damaged"):
        lines.append(f"A stored file is damaged: {damaged}")
        lines.append(f"To make it again: dsv4lab run --resume {run.name}")
    shown = [w.HTML(_badge(name, status) + _pre("\n".join([provenance.source(run), *lines])))]
    entries = results.intact(stored["exhibits"])
    if stored["conclusion"] and not (state.get("stale") or damaged or is_published):
        entries += exhibits.checks(stored["conclusion"])
    for entry in entries:
        if entry["kind"] == "figure":
            layout = {"max_width": "100%", "align_self": "flex-start"}
            shown.append(w.Image(value=results.path(entry, "png").read_bytes(), layout=layout))
            continue
        body = _pre(entry["text"]) if "text" in entry else display.table_html(entry["rows"])
        html = display.details(entry["title"]["text"], body, folded=entry["kind"] != "trials")
        shown.append(w.HTML(html, layout={"max_height": "24em", "overflow": "auto"}))
    return shown


def run_browser() -> None:
    """Look through stored runs without leaving the notebook."""
    if not _live():
        display.table("runs", "Runs", site.listing() if every_run() else [{"runs": "none yet"}])
        return
    chosen = w.Dropdown(description="Run", layout={"width": "26em"})
    stage, reload, body = w.Dropdown(description="Stage"), w.Button(description="Reload"), w.VBox()

    def list_runs(_: object = None) -> None:
        runs = [*reversed(every_run()), *map(published.run, published.names())]
        chosen.options, chosen.index = [(run.name, run) for run in runs], 0

    def list_stages(_: object) -> None:
        names = list(chosen.value.read()["stages"]) if chosen.value else []
        stage.options = names
        stage.value = min(names, key=lambda name: presentation.of(name).place, default=None)
        draw(None)

    def draw(_: object) -> None:
        known = chosen.value and stage.value in chosen.value.read()["stages"]
        body.children = _stage(chosen.value, stage.value) if known else []

    chosen.observe(list_stages, "value")
    stage.observe(draw, "value")
    reload.on_click(list_runs)
    list_runs()
    display.show(w.VBox([w.HBox([chosen, stage, reload], layout=WRAPPING), body]))
