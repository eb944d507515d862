"""The run browser: any stored stage, with its conclusion and exhibits, inside the notebook."""

from html import escape

import ipywidgets as w

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.report import exhibits, presentation, published, statuses
from dsv4lab.report.views import Exhibit
from dsv4lab.report.widgets.common import WRAPPING, pre
from dsv4lab.runs import Run, every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import provenance
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED

BADGES: dict[str, str] = {  # as in the report
    PASSED: "color: #0b5c94; background: #cfe3f3",
    FAILED: "color: #fff; background: #9c4500",
    NOT_JUDGED: "color: #5f5200; background: #fff3b0",
}


def show() -> None:
    """Show the browser, on the newest run."""
    run = w.Dropdown(description="Run", layout={"width": "26em"})
    stage = w.Dropdown(description="Stage")
    reload = w.Button(description="Reload")
    body = w.VBox()

    def list_runs(_: object = None) -> None:
        runs = [*reversed(every_run()), *map(published.run, published.names())]
        run.options = [(each.name, each) for each in runs]
        run.index = 0

    def list_stages(_: object) -> None:
        names = list(run.value.read()["stages"]) if run.value else []
        stage.options = names
        stage.value = min(names, key=lambda name: presentation.of(name).place, default=None)
        draw()

    def draw(_: object = None) -> None:
        is_stored = run.value and stage.value in run.value.read()["stages"]
        body.children = stage_widgets(run.value, stage.value) if is_stored else []

    run.observe(list_stages, "value")
    stage.observe(draw, "value")
    reload.on_click(list_runs)
    list_runs()
    display.show(w.VBox([w.HBox([run, stage, reload], layout=WRAPPING), body]))


def stage_widgets(run: Run, name: str) -> list[w.Widget]:
    """A stage's status and conclusion, and then each of its exhibits."""
    results = Results(run, name)
    stored = results.read()
    is_study = published.is_study(run)
    status = statuses.PUBLISHED if is_study else statuses.of_stage(run, name, stored)
    text = "\n".join([provenance.source(run), *_lines(run, name, stored)])
    head = w.HTML(_badge(name, status) + pre(text))

    shown = exhibits.intact(results, stored["exhibits"])
    is_whole = not (run.read()["stages"][name].get("stale") or stored.get("damaged"))
    if stored["conclusion"] and is_whole and not is_study:
        shown += exhibits.checks(stored["conclusion"])
    return [head, *(_exhibit_widget(run, name, exhibit) for exhibit in shown)]


def _lines(run: Run, name: str, stored: Json) -> list[str]:
    """The stage's conclusion, with a word on anything that makes it doubtful."""
    state = run.read()["stages"][name]
    reason = state.get("reason") or ""
    lines = display.conclusion_lines(stored["conclusion"]) if stored["conclusion"] else []
    if state.get("stale"):
        lines = [reason, "What follows is from an earlier attempt.", *lines]
    elif not lines:
        lines = [reason]
    if damaged := stored.get("damaged"):
        lines.append(f"A stored file is damaged: {damaged}")
        lines.append(f"To make it again: dsv4lab run --resume {run.name}")
    return lines


def _badge(name: str, status: str) -> str:
    style = f"padding: .1em .6em; border-radius: 1em; {BADGES.get(status, 'border: 1px solid')}"
    mark = statuses.MARKS.get(status, "")
    return f'<b>{escape(name)}</b> <span style="{style}">{mark} {escape(status)}</span>'


def _exhibit_widget(run: Run, stage: str, exhibit: Exhibit) -> w.Widget:
    if exhibit["kind"] == "figure":
        png = exhibits.images(run, stage, exhibit, "en")["png"]
        return w.Image(value=png, layout={"max_width": "100%", "align_self": "flex-start"})
    body = pre(exhibit["text"]) if "text" in exhibit else display.table_html(exhibit["rows"])
    html = display.details(exhibit["title"]["text"], body, folded=exhibit["kind"] != "trials")
    return w.HTML(html, layout={"max_height": "24em", "overflow": "auto"})
