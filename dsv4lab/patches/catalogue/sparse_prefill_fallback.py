"""Computes sparse attention over a prompt without FlashMLA."""

from __future__ import annotations

from dsv4lab.patches.catalogue._attention import (
    LAYER,
    UPGRADE,
    Known,
    recognise,
    redirect,
    rocm_layer_calls,
)
from dsv4lab.patches.patch import PATCHED, Context, Finding, Patch

PREFILL = Known(LAYER, "DeepseekV4MLAAttention._forward_prefill", "65cf7dc98684")


def check(context: Context) -> Finding:
    source = context.source
    if not source.exists(LAYER):
        return rocm_layer_calls(source, "_forward_prefill", "rocm_sparse_attn_prefill")
    if PREFILL.uses(source, "sparse_attention"):
        return PATCHED
    recognise(source, [PREFILL])
    return Finding("needed", "Prefill calls FlashMLA, which is for CUDA alone.")


def edit(context: Context) -> None:
    redirect(context.source, PREFILL, "flash_mla_sparse_fwd", "sparse_attention.prefill")
    context.source.add_runtime("chunks", "mla_cache", "sparse_attention")


PATCH = Patch(
    id="sparse_prefill_fallback",
    symptom="The first prompt fails with 'vllm._flashmla_C is not available'.",
    applies="vLLM 0.20.1 on any AMD GPU.",
    risk="Its time grows with index_topk. It takes up to about 1 GiB that vLLM's memory profile "
    "does not see.",
    evidence="Behaviour tested, on a CPU: vLLM's whole attention layer, of each of the three "
    "kinds, against transformers. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(LAYER,),
    check=check,
    edit=edit,
    upgrade=UPGRADE,
    slows="sparse attention in prefill",
)
