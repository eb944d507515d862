"""Computes the attention layer's grouped output projection without DeepGEMM."""

from dsv4lab.patches import PATCHED, Context, Finding, Source
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import LAYER, WRAPPER, Backport, Known

OPERATOR = Known(LAYER, "deepseek_v4_fp8_einsum")
CALLER = Known(LAYER, f"{WRAPPER}.forward", "self._einsum_recipe\nself._tma_aligned_scales")
REDIRECT = "fp8_einsum", "grouped_projection.einsum"
# vLLM reads gfx10 and later as Blackwell, and would pack the scales for it.
PLAIN_SCALES = {"self._einsum_recipe": "(1, 128, 128)", "self._tma_aligned_scales": "False"}


def check(source: Source, context: Context) -> Finding:
    if found := shared.rocm_path(source, "rocm_inv_rope_einsum"):
        return found
    if OPERATOR.uses(source, "grouped_projection"):
        return PATCHED
    shared.recognise(source, CALLER)
    shared.takes(source, OPERATOR, *REDIRECT)
    return Finding("needed", "The output projection calls DeepGEMM, which is for CUDA alone.")


def edit(source: Source) -> None:
    for target, value in PLAIN_SCALES.items():
        setup = source.find(LAYER, f"{WRAPPER}.__init__")
        source.replace(LAYER, shared.assignment(setup, target).value, value)
    OPERATOR.redirect(source, *REDIRECT)
    source.add_runtime("chunks", "mla_cache", "grouped_projection")


ABOUT = Backport(
    symptom="Start-up fails in fp8_einsum with 'DeepGEMM backend is not available'.",
    risk="Each step dequantises wo_a again, in every layer, rather than keep a second copy.",
    evidence="Behaviour tested, on a CPU: against transformers, with OCP and FNUZ weights, padded "
    "rows, and e8m0 and float32 scales. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(LAYER,),
    slows="the FP8 einsum of the output projection",
    affects_answers=False,
)
