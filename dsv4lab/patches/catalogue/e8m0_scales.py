"""Decodes the checkpoint's exponent-only weight scales once, as they are loaded."""

from __future__ import annotations

import ast

from dsv4lab.patches.catalogue._syntax import known, statements
from dsv4lab.patches.patch import PATCHED, Context, Finding, Patch
from dsv4lab.patches.source import names, nodes, only

FILE = "vllm/model_executor/layers/quantization/utils/fp8_utils.py"
AITER_LINEAR = "vllm/model_executor/kernels/linear/scaled_mm/aiter.py"
PREPARE = "process_fp8_weight_block_strategy"
DECODE = """
# Neither torch's arithmetic, Triton nor AITER takes exponent-only scales.
if weight_scale.dtype == torch.float8_e8m0fnu:
    weight_scale = _upcast_e8m0_to_fp32(weight_scale)
"""


def check(context: Context) -> Finding:
    source = context.source
    if statements(source.find(FILE, PREPARE), DECODE):
        return PATCHED
    # The whole file names the type even in 0.20.1, for DeepGEMM's sake.
    users = (
        (FILE, PREPARE),
        (FILE, "w8a8_triton_block_scaled_mm"),
        (AITER_LINEAR, "AiterFp8BlockScaledMMKernel"),
    )
    if all("float8_e8m0fnu" in names(source.find(*user)) for user in users):
        return Finding("fixed_upstream", "Loading, Triton and AITER each handle e8m0 scales.")
    known(source, FILE, PREPARE, "0030585cfb66")
    known(source, FILE, "_upcast_e8m0_to_fp32", "de3ea4b5aa62")
    return Finding("needed", "The FP8 linear layers use their e8m0 scales undecoded.")


def edit(context: Context) -> None:
    fnuz = only(nodes(context.source.find(FILE, PREPARE), ast.If), "test for FNUZ")
    context.source.insert(FILE, fnuz, DECODE)


PATCH = Patch(
    id="e8m0_scales",
    symptom="Loading or the first forward pass fails with an error that names float8_e8m0fnu.",
    applies="vLLM 0.20.1 on any AMD GPU.",
    risk="Low. The decoding is exact, and adds three bytes for each block of 128 by 128 weights.",
    evidence="Behaviour tested, on a CPU and in Triton's interpreter. Passed the canary in "
    "emulation, on vLLM 0.20.1.",
    files=(FILE,),
    check=check,
    edit=edit,
    upgrade="vLLM 0.26.0",
)
