"""Everything that a rehearsal turns off or replaces. docs/rehearsal.md has the same table.

.venv/bin/python scripts/rehearsal/differences.py    # prints that table
"""

from __future__ import annotations

from dataclasses import dataclass

import images
from engine import Stack

PLACES = {None: "always", "cpu": "on a CPU", "cuda": "on a GPU"}


@dataclass(frozen=True)
class Difference:
    text: str
    device: str | None = None
    since: tuple[int, int] | None = None  # the first release of vLLM that it applies to
    before: tuple[int, int] | None = None  # the first that it no longer applies to

    def applies(self, stack: Stack) -> bool:
        if self.since and stack.vllm.release < self.since:
            return False
        if self.before and stack.vllm.release >= self.before:
            return False
        return self.device in (None, stack.device)

    @property
    def when(self) -> str:
        parts = [PLACES[self.device]] if self.device else []
        if self.since:
            parts.append("from {}.{}".format(*self.since))
        if self.before:
            parts.append("before {}.{}".format(*self.before))
        return ", ".join(parts) or PLACES[None]


DIFFERENCES = (
    Difference("Triton is the upstream release, and not AMD's fork. torch is not a ROCm build."),
    Difference("`amdsmi` is a stand-in that reports one gfx942 GPU."),
    Difference(
        "AITER is a set of stand-ins in torch: norms, quantisers, matrix products, mHC and the "
        "indexer's scores. It has no tuned tables, and reorders no weights or scales."
    ),
    Difference("vLLM's compiled operators are stand-ins in torch."),
    Difference("The skinny matrix products are off: `VLLM_ROCM_USE_SKINNY_GEMM=0`."),
    Difference(
        "`VLLM_USE_MODELSCOPE` is off, though DSW sets it. With it, vLLM imports `modelscope`."
    ),
    Difference(
        "Where the profile leaves `moe-backend` to vLLM or names AITER's experts, which have no "
        "stand-in, it is `triton_unfused`."
    ),
    Difference("The warm-up of kernels is left out, so each compiles when it is first used."),
    Difference(
        "The model is the canary. The launch is native, on a free port and on loopback, and an "
        "image's milestones are dropped."
    ),
    Difference(
        "The KV pool has a fixed size, in proportion to the canary, and `gpu-memory-utilization` "
        "is 0.02. A CPU tier gets 1 GiB."
    ),
    Difference(
        "The sparse prefill is vLLM's own Triton kernel, where an image may take AITER's.",
        since=(0, 34),
    ),
    Difference("FNUZ casts and products are emulated with OCP FP8, and saturate at 224.", "cuda"),
    Difference("AMD's launch options for Triton, such as `waves_per_eu`, are dropped.", "cuda"),
    Difference("With Triton 3.6, `tl.cat` is given the `dim` that vLLM 0.36 needs.", "cuda"),
    Difference("The experts' product has NVIDIA's tiles, and is not split or persistent.", "cuda"),
    Difference(
        "Triton's interpreter runs the kernels. Its narrow floats are mended, and NumPy "
        "does its sorts and bitwise reductions.",
        "cpu",
    ),
    Difference("The experts' two products and the top-k and top-p sampler run in torch.", "cpu"),
    Difference(
        "The stand-ins accept the 4 heads and 4 index heads of `tiny`. vLLM's compiled insert "
        "needs 8 heads, and AITER needs 16 index heads.",
        "cpu",
    ),
    Difference(
        "There are no graphs, streams, `torch.compile` or profiling run, and one compute unit.",
        "cpu",
    ),
    Difference(
        "vLLM's first model runner is used, since it needs fewer kernels.", "cpu", before=(0, 34)
    ),
    Difference(
        "The canary is `tiny`, the context and the needles are short, and the sweep has one value. "
        "Far blocks, the audit, tool calls and load are skipped. The one negative case is a small "
        "KV pool.",
        "cpu",
    ),
)


def unlike_the_image(stack: Stack) -> list[str]:
    """A sentence for each package whose version is not that of the release's ROCm image."""
    image = images.of(stack.vllm)
    found = []
    if f"{stack.triton.major}.{stack.triton.minor}" != image.triton:
        found.append(
            f"Triton is {stack.triton}, and the image has {image.triton}. --triton names another."
        )
    if stack.triton_kernels != image.triton_kernels:
        found.append(
            f"`triton_kernels` is {stack.triton_kernels or 'missing'}, and the image has "
            f"{image.triton_kernels}. --triton-kernels names another."
        )
    return found


def announcement(stack: Stack) -> str:
    """What a rehearsal prints when it starts."""
    heading = (
        f"Rehearsing vLLM {stack.vllm} {PLACES[stack.device]}, with Triton {stack.triton} and "
        f"triton_kernels {stack.triton_kernels}. It differs from the ROCm image in these ways:"
    )
    listed = [difference.text for difference in DIFFERENCES if difference.applies(stack)]
    lines = [f"  - {text}" for text in unlike_the_image(stack) + listed]
    return "\n".join([heading, *lines])


def table() -> str:
    rows = [f"| {difference.when} | {difference.text} |" for difference in DIFFERENCES]
    return "\n".join(["| When | Difference |", "|---|---|", *rows])


if __name__ == "__main__":
    print(table())
