"""Normalises and rotates queries, and caches keys, without the fused CUDA operator."""

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import LAYER, STEP, WRAPPER, Backport, Known, calls

OPERATOR = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
INSERT = Known(LAYER, f"{WRAPPER}._fused_qnorm_rope_kv_insert", "3552dbf4e038")


def check(source: Source, context: Context) -> Finding:
    if not source.exists(LAYER):
        # Only where the compiled operator has its HIP port does a reader expect FNUZ.
        prefill = source.find(shared.ROCM_LAYER, f"{shared.ROCM_CLASS}._forward_prefill")
        gathers = calls(prefill, "dequantize_and_gather_k_cache")
        if not any(calls(gather, "is_fp8_fnuz") for gather in gathers):
            raise Unrecognised(f"nothing shows that {OPERATOR} is built for ROCm")
        reason = "The layer for ROCm reads what the operator's HIP port writes."
        return Finding("fixed_upstream", reason)
    if INSERT.uses(source, "qnorm_rope"):
        return PATCHED
    shared.recognise(source, INSERT, STEP, *shared.CACHE_KERNELS)
    return Finding("needed", "Every layer calls a fused CUDA operator, with no path for ROCm.")


def edit(source: Source) -> None:
    INSERT.redirect(source, OPERATOR, "qnorm_rope.insert")
    # Triton 3.6's AMD backend aborts on this kernel, whose branches choose between pointers.
    STEP.redirect(source, "fused_q_kv_rmsnorm", "qnorm_rope.norms")
    source.add_runtime("chunks", "mla_cache", "qnorm_rope")


ABOUT = Backport(
    symptom=f"The first request fails, since torch.ops._C has no {OPERATOR}. "
    "Before that, some builds of Triton fail to compile _fused_q_kv_rmsnorm_kernel.",
    risk="It writes OCP FP8 on every GPU, as this release's readers expect. A cache cannot be "
    "shared with a later release on gfx942.",
    evidence="Behaviour tested, on a CPU: against transformers, with the cache read back by vLLM's "
    "own kernel in Triton's interpreter. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(LAYER,),
    slows="the fused norms, RoPE and cache insert",
)
