"""Look through stored runs without leaving the notebook."""

from __future__ import annotations

import ipywidgets as w

from dsv4lab import provenance
from dsv4lab.runs import Run, every_run
from dsv4lab.studies import published as studies
from dsv4lab.views import inline, published, site
from dsv4lab.views.exhibits import Exhibits
from dsv4lab.views.widgets.jobs import live, pre, show


def _stage(run: Run, name: str) -> list[w.Widget]:
    exhibits, state = Exhibits(run, name), run.read()["stages"][name]
    stored = exhibits.read()
    lines = (
        inline.conclusion_lines(stored["conclusion"])
        if stored["conclusion"]
        else [state["reason"] or ""]
    )
    figures = [
        exhibits.path(entry, "png") for entry in stored["exhibits"] if entry["kind"] == "figure"
    ]
    pictures = [
        w.Image(value=path.read_bytes(), layout={"max_width": "100%", "align_self": "flex-start"})
        for path in figures
    ]
    return [
        w.HTML(pre("\n".join([provenance.source(run), f"{name}: {state['status']}", *lines]))),
        *pictures,
    ]


def run_browser() -> None:
    if not live():
        inline.table("runs", "Runs", site.listing() or [{"runs": "none yet"}])
        return
    chosen = w.Dropdown(description="Run", layout={"width": "26em"})
    stage, reload, body = w.Dropdown(description="Stage"), w.Button(description="Reload"), w.VBox()

    def list_runs(_: object = None) -> None:
        runs = [*reversed(every_run()), *map(published.run, studies.names())]
        chosen.options = [(run.name, run) for run in runs]
        chosen.index = 0

    def list_stages(_: object) -> None:
        stage.options = names = list(chosen.value.read()["stages"]) if chosen.value else []
        stage.value = next(
            (name for name in ("topk_sweep", "needle", "load", *names) if name in names), None
        )
        draw(None)

    def draw(_: object) -> None:
        known = chosen.value and stage.value in chosen.value.read()["stages"]
        body.children = _stage(chosen.value, stage.value) if known else []

    chosen.observe(list_stages, "value")
    stage.observe(draw, "value")
    reload.on_click(list_runs)
    list_runs()
    show(w.VBox([w.HBox([chosen, stage, reload], layout={"flex_flow": "row wrap"}), body]))
