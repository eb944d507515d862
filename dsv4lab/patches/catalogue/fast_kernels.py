"""The workbench's own Triton kernels. patches/fast.py builds those that a trial has switched on."""

from dsv4lab.patches import About, Context, Finding, Source


def check(source: Source, context: Context) -> Finding:
    return Finding("optional", "For speed only. `dsv4lab fast-kernels` tries them on your GPU.")


ABOUT = About(
    symptom="Sparse attention, mHC, the indexer or the experts are slower than they could be.",
    applies="Any version, on the GPU and the software on which they were right and faster.",
    risk="Their sums round differently, so a greedy answer can change at a near tie.",
    evidence="Behaviour tested, in Triton's interpreter and on an H200. Compiles for gfx942 and "
    "gfx950. Passed the canary in emulation, on vLLM 0.20.1 and 0.26.0.",
    files=("vllm/_dsv4lab/fast/*",),
    affects_answers=False,
)
