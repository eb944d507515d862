"""Computes sparse attention for generated tokens without FlashMLA or its tile scheduler."""

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import LAYER, Backport, Known, only

BUILDER = "vllm/v1/attention/backends/mla/sparse_swa.py"
DECODE = Known(LAYER, "DeepseekV4MLAAttention._forward_decode")
SCHEDULER = Known(
    BUILDER,
    "DeepseekSparseSWAMetadataBuilder.build_tile_scheduler",
    "out[layer_type] = get_mla_metadata()[0]",
)
REDIRECT = "flash_mla_with_kvcache", "sparse_attention.decode"
NO_PLAN = """
# The fallback in torch needs no plan, but the layer asserts that there is one.
out[layer_type] = FlashMLASchedMeta()
"""


def check(source: Source, context: Context) -> Finding:
    if found := shared.rocm_path(source, "rocm_sparse_attn_decode", "rocm_forward_decode_fallback"):
        return found
    if DECODE.uses(source, "sparse_attention"):
        return PATCHED
    shared.recognise(source, SCHEDULER, *shared.CACHE_KERNELS)
    shared.takes(source, DECODE, *REDIRECT)
    if shared.constants(only(shared.keywords(DECODE.find(source), "head_dim_v"), "width")) != {512}:
        raise Unrecognised("the values are no longer as wide as the keys")
    return Finding("needed", "Decode and its metadata call FlashMLA, which is for CUDA alone.")


def edit(source: Source) -> None:
    source.replace(BUILDER, shared.statement(SCHEDULER.find(source), "get_mla_metadata"), NO_PLAN)
    DECODE.redirect(source, *REDIRECT)
    source.add_runtime("chunks", "mla_cache", "sparse_attention")


ABOUT = Backport(
    symptom="The first decode step fails with 'vllm._flashmla_C is not available'.",
    risk="Its time grows with index_topk and max-model-len.",
    evidence="Behaviour tested, on a CPU: vLLM's whole attention layer, of each of the three "
    "kinds, against transformers. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(LAYER, BUILDER),
    slows="sparse attention in decode",
    affects_answers=False,
)
