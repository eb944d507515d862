"""DeepSeek-V4-Flash's KV budget, with sliders."""

from __future__ import annotations

import ipywidgets as w
from packaging.version import Version

from dsv4lab.conclusion import tokens_label
from dsv4lab.serving.kv import layout, plan
from dsv4lab.views import inline, kv_figure, style
from dsv4lab.views.widgets.jobs import live, pre, show

TITLE = "KV cache against the token budget"


def _plan(version: str, length: int, batched: int, gib: float) -> plan.Plan:
    flags = {"max-model-len": length, "max-num-batched-tokens": batched}
    return plan.make(layout.FLASH, Version(version), flags, int(gib * plan.GIB))


def kv_planner(
    version: str = "0.20.1", length: int = 32768, batched: int = 32768, gib: float = 1.39
) -> None:
    """It opens on the launch that failed in the DSW study."""
    if not live():
        made = _plan(version, length, batched, gib)
        inline.text("The plan", "\n".join(made.sentences()))
        inline.figure("kv", TITLE, style.saved(kv_figure.need_by_batch(made)))
        return
    look = {
        "style": {"description_width": "14em"},
        "layout": {"width": "36em", "max_width": "100%"},
    }

    def powers(label: str, value: int, low: int, high: int) -> w.SelectionSlider:
        options = [
            (tokens_label(n), n) for n in sorted({value, *(2**p for p in range(low, high + 1))})
        ]
        return w.SelectionSlider(
            options=options, value=value, description=label, continuous_update=False, **look
        )

    controls = [
        w.Dropdown(
            options=list(dict.fromkeys([version, *plan.CHECKED])), description="vLLM", **look
        ),
        powers("max-model-len", length, 11, 20),
        powers("max-num-batched-tokens", batched, 9, 16),
        w.FloatSlider(
            gib,
            min=0.1,
            max=max(gib, 64),
            step=0.01,
            description="KV memory in GiB",
            continuous_update=False,
            **look,
        ),
    ]
    said, picture = w.HTML(), w.Image(layout={"max_width": "40em"})

    def refresh(_: object = None) -> None:
        made = _plan(*(control.value for control in controls))
        said.value, picture.value = (
            pre("\n".join(made.sentences())),
            style.saved(kv_figure.need_by_batch(made)),
        )

    for control in controls:
        control.observe(refresh, "value")
    refresh()
    show(w.VBox([*controls, said, picture]))
