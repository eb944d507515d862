"""The plan of a launch's KV cache, in words and as a figure."""

from dsv4lab import display
from dsv4lab.conclusion import tokens_label
from dsv4lab.display import Figure
from dsv4lab.profile import Profile
from dsv4lab.server import engines, kv_budget
from dsv4lab.tools import kv_plan as kv


def kv_plan(profile: Profile) -> kv.Plan | None:
    """Print the KV plan and return it. None where there is no rule for the model or the engine."""
    try:
        budget = kv_budget.budget_of(profile)
    except kv.NoRule as error:
        print(error if engines.is_vllm(profile) else "The KV plan is for a vLLM that we launch.")
        return None
    origin = f"that of {budget.origin}" if budget.origin else "known only after a first launch"
    print(*budget.plan.sentences(), f"The memory is {origin}.", sep="\n")
    return budget.plan


@display.drawing
def kv_figure(plan: kv.Plan | None) -> Figure | None:
    """Draw the KV cache that a launch needs, against max-num-batched-tokens."""
    if plan is None:
        return None
    figure, (axes,) = display.panels(1, 6)
    largest = max(32768, 2 * plan.batched_tokens)
    batch_sizes = sorted({round(512 * (largest / 512) ** (step / 60)) for step in range(61)})
    needed_gib = [plan.needed_bytes(batched=size) / kv.GIB for size in batch_sizes]
    axes.plot(batch_sizes, needed_gib, color=display.BLUE, label="needed")
    planned_gib = plan.needed_bytes() / kv.GIB
    axes.plot(plan.batched_tokens, planned_gib, "o", color=display.BLUE, label="these flags")
    if plan.kv_bytes is not None:
        usable_gib = max(plan.usable_bytes, 0) / kv.GIB
        axes.axhline(usable_gib, color=display.RED, ls="--", label="available")

    ticks = [2**power for power in range(9, largest.bit_length())]
    display.log_x(axes, ticks, [tokens_label(tick) for tick in ticks])
    axes.set(xlabel="max-num-batched-tokens", ylabel="KV cache in GiB")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.set_title(f"Computed for one request of {tokens_label(plan.length)} tokens", fontsize=10)
    axes.legend(fontsize=8)
    return figure
