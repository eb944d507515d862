"""Normalises and rotates queries, and caches keys, without the fused CUDA operator."""

from dsv4lab.patches import PATCHED, Context, Finding, Source
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import LAYER, STEP, WRAPPER, Backport, Known

OPERATOR = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
INSERT = Known(LAYER, f"{WRAPPER}._fused_qnorm_rope_kv_insert")


def check(source: Source, context: Context) -> Finding:
    if shared.rocm_path(source, "rocm_sparse_attn_prefill"):  # the port came with that path
        return Finding("fixed_upstream", "The operator is built for ROCm too.")
    if INSERT.uses(source, "qnorm_rope"):
        return PATCHED
    shared.recognise(source, *shared.CACHE_KERNELS)
    shared.takes(source, INSERT, OPERATOR, "qnorm_rope.insert")
    shared.takes(source, STEP, "fused_q_kv_rmsnorm", "qnorm_rope.norms")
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
    affects_answers=False,
)
