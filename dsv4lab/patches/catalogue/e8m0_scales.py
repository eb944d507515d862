"""Decodes the checkpoint's exponent-only weight scales once, as they are loaded."""

import ast

from dsv4lab.patches import PATCHED, Context, Finding, Source
from dsv4lab.patches.catalogue import Backport, Known, names, nodes, only, recognise, statements

FILE = "vllm/model_executor/layers/quantization/utils/fp8_utils.py"
AITER = [f"vllm/model_executor/kernels/linear/{place}/aiter.py" for place in ("scaled_mm", "fp8")]
E8M0 = "float8_e8m0fnu"
PREPARE = "process_fp8_weight_block_strategy"
DECODE = """
# Neither torch's arithmetic, Triton nor AITER takes exponent-only scales.
if weight_scale.dtype == torch.float8_e8m0fnu:
    weight_scale = _upcast_e8m0_to_fp32(weight_scale)
"""


def check(source: Source, context: Context) -> Finding:
    if statements(source.find(FILE, PREPARE), DECODE):
        return PATCHED
    # The whole file names the type even in 0.20.1, for DeepGEMM's sake.
    in_triton = E8M0 in names(source.find(FILE, "w8a8_triton_block_scaled_mm"))
    in_aiter = E8M0 in names(source.tree(source.first(*AITER)))
    in_loading = context.gpu != "gfx942" or E8M0 in names(source.find(FILE, PREPARE))
    if in_loading and in_triton and in_aiter:
        return Finding("fixed_upstream", "Loading, Triton and AITER each handle e8m0 scales.")
    recognise(source, Known(FILE, "_upcast_e8m0_to_fp32", "exp_bits << 23"))
    return Finding("needed", "The FP8 linear layers use their e8m0 scales undecoded.")


def edit(source: Source) -> None:
    tests = nodes(source.find(FILE, PREPARE), ast.If, lambda i: "is_fp8_fnuz" in names(i.test))
    source.insert(FILE, only(tests, "test for FNUZ"), DECODE)


ABOUT = Backport(
    symptom="Loading or the first forward pass fails with an error that names float8_e8m0fnu.",
    applies="vLLM 0.20 on any AMD GPU, and up to 0.23 on gfx942.",
    risk="Low. The decoding is exact, and adds three bytes for each block of 128 by 128 weights.",
    evidence="Behaviour tested, on a CPU and in Triton's interpreter. Passed the canary in "
    "emulation, on vLLM 0.20.1.",
    files=(FILE,),
    affects_answers=False,
)
