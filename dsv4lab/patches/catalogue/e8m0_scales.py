"""Decodes the checkpoint's exponent-only weight scales once, as they are loaded."""

import ast

from dsv4lab.patches import PATCHED, Context, Finding, Source
from dsv4lab.patches.catalogue import Backport, names, nodes, only, statements

FILE = "vllm/model_executor/layers/quantization/utils/fp8_utils.py"
AITER_LINEAR = "vllm/model_executor/kernels/linear/scaled_mm/aiter.py"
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
    users = [(FILE, PREPARE), (FILE, "w8a8_triton_block_scaled_mm")]
    users.append((AITER_LINEAR, "AiterFp8BlockScaledMMKernel"))
    if all("float8_e8m0fnu" in names(source.find(*user)) for user in users):
        return Finding("fixed_upstream", "Loading, Triton and AITER each handle e8m0 scales.")
    source.require(FILE, PREPARE, "0030585cfb66")
    source.require(FILE, "_upcast_e8m0_to_fp32", "de3ea4b5aa62")
    return Finding("needed", "The FP8 linear layers use their e8m0 scales undecoded.")


def edit(source: Source) -> None:
    fnuz = only(nodes(source.find(FILE, PREPARE), ast.If), "test for FNUZ")
    source.insert(FILE, fnuz, DECODE)


ABOUT = Backport(
    symptom="Loading or the first forward pass fails with an error that names float8_e8m0fnu.",
    risk="Low. The decoding is exact, and adds three bytes for each block of 128 by 128 weights.",
    evidence="Behaviour tested, on a CPU and in Triton's interpreter. Passed the canary in "
    "emulation, on vLLM 0.20.1.",
    files=(FILE,),
)
