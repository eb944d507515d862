"""The KV cache that a launch needs, against the flag that drives it."""

from __future__ import annotations

from matplotlib.figure import Figure

from dsv4lab.conclusion import tokens_label
from dsv4lab.serving.kv.plan import GIB, Plan
from dsv4lab.views import style


@style.drawing
def need_by_batch(plan: Plan | None) -> Figure | None:
    if plan is None:
        return None
    figure, (axes,) = style.panels(1, 6)
    top = max(32768, 2 * plan.batched_tokens)
    ticks = [2**power for power in range(9, top.bit_length())]
    batches = sorted({round(512 * (top / 512) ** (step / 60)) for step in range(61)})
    axes.plot(
        batches,
        [plan.needed_bytes(batched=n) / GIB for n in batches],
        color=style.BLUE,
        label="needed",
    )
    axes.plot(
        [plan.batched_tokens],
        [plan.needed_bytes() / GIB],
        "o",
        color=style.BLUE,
        label="these flags",
    )
    if plan.kv_bytes is not None:
        axes.axhline(
            max(plan.usable_bytes, 0) / GIB, color=style.RED, linestyle="--", label="available"
        )
    style.log_x(axes, ticks, [tokens_label(tick) for tick in ticks])
    axes.set(
        xlabel="max-num-batched-tokens",
        ylabel="KV cache in GiB",
        ylim=(0, axes.get_ylim()[1] * 1.1),
    )
    axes.set_title(f"Computed for one request of {tokens_label(plan.length)} tokens", fontsize=10)
    axes.legend(fontsize=8)
    return figure
