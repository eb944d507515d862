"""Computes sparse attention over a prompt without FlashMLA."""

from dsv4lab.patches import PATCHED, Context, Finding, Source
from dsv4lab.patches.catalogue import LAYER, Backport, Known, rocm_path, takes

PREFILL = Known(LAYER, "DeepseekV4MLAAttention._forward_prefill")
REDIRECT = "flash_mla_sparse_fwd", "sparse_attention.prefill"


def check(source: Source, context: Context) -> Finding:
    if found := rocm_path(source, "rocm_sparse_attn_prefill"):
        return found
    if PREFILL.uses(source, "sparse_attention"):
        return PATCHED
    takes(source, PREFILL, *REDIRECT)
    return Finding("needed", "Prefill calls FlashMLA, which is for CUDA alone.")


def edit(source: Source) -> None:
    PREFILL.redirect(source, *REDIRECT)
    source.add_runtime("chunks", "mla_cache", "sparse_attention")


ABOUT = Backport(
    symptom="The first prompt fails with 'vllm._flashmla_C is not available'.",
    risk="Its time grows with index_topk. It takes up to about 1 GiB that vLLM's memory profile "
    "does not see.",
    evidence="Behaviour tested, on a CPU: vLLM's whole attention layer, of each of the three "
    "kinds, against transformers. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(LAYER,),
    slows="sparse attention in prefill",
    affects_answers=False,
)
