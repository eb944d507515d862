"""Writes the indexer's keys as gfx942 reads them: FNUZ bytes, in tiles of 16 by 16."""

import ast

from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import SPARSE_OPS, WRITERS, keywords, only, statements

FILE = "vllm/models/deepseek_v4/common/ops/fused_compress_quant_cache.py"
KERNEL = "_fused_kv_compress_norm_rope_insert_indexer_attn"
# The stock cast stays: Triton has an FNUZ cast for AMD targets alone, so no test could run it.
STORE = """
# Read as FNUZ, an OCP byte has half its value, except that minus zero is NaN.
fnuz = tl.where(x_uint8 == 0x80, 0, x_uint8).to(tl.uint8)
# A tile holds 16 channels of 16 tokens. Blocks of one token are read flat.
tile_tokens = tl.where(kv_cache_block_size > 1, 16, 1)
tile = kv_pos_in_block // tile_tokens * (HEAD_SIZE // 16) + block // 16
tile_row = tile * tile_tokens + kv_pos_in_block % tile_tokens
tl.store(cache_block_ptr + tile_row * 16 + block % 16, fnuz, mask=mask)
"""
EDITS = {
    "tl.store(fp8_ptr + block, x_uint8, mask=mask)": STORE,
    "scale_val = tl.exp2(exponent)": "scale_val = tl.exp2(exponent + 1)  # doubled, for FNUZ",
}


def check(source: Source, context: Context) -> Finding:
    if context.gpu != "gfx942":
        return Finding("not_applicable", "The patch writes FNUZ, which only gfx942 reads.")
    if context.version.release <= (0, 20, 1) and source.exists(WRITERS):
        return Finding("not_applicable", "This version has no ROCm reader for these keys.")
    if statements(source.find(FILE, KERNEL), STORE):
        return PATCHED
    if source.lookup(SPARSE_OPS, "_indexer_k_is_c4a_block_flat"):
        return Finding(
            "review",
            "The reader takes flat rows, so the keys must not be tiled. Check that it decodes "
            "the FP8 format that the writer uses: in 0.35.0 one is FNUZ and the other OCP.",
        )
    source.require(FILE, KERNEL, "f2ff45c0497f")
    source.require(FILE, "compress_norm_rope_store_triton", "7009c9393373", "adc2a92cb34c")
    # The readers, in prefill and in decode, must be those that expect tiles.
    gather = "cp_gather_indexer_k_quant_cache_triton"
    source.require(SPARSE_OPS, gather, "1edb58dad1ed", "af9718dfce43")
    paged = source.find(SPARSE_OPS, "rocm_fp8_paged_mqa_logits")
    if [ast.unparse(value) for value in keywords(paged, "Preshuffle")] != ["block_size > 1"]:
        raise Unrecognised("the decode kernel's layout is not known")
    return Finding("needed", "Keys are written as flat OCP rows, and read as tiled FNUZ.")


def edit(source: Source) -> None:
    for old, new in EDITS.items():
        source.replace(FILE, only(statements(source.find(FILE, KERNEL), old), old), new)


ABOUT = About(
    symptom="Recall fails once the context outgrows index_topk: the indexer scores scrambled keys.",
    applies="vLLM 0.26.0 to 0.28.0 on gfx942, whose readers expect tiled FNUZ.",
    risk="The overlay then suits gfx942 alone. AITER's decode reader was not run.",
    evidence="Behaviour tested, through vLLM's prefill reader, in Triton's interpreter and on an "
    "H200. Compiles for gfx942. Passed the canary in emulation, on vLLM 0.26.0 and 0.28.0.",
    files=(FILE,),
)
