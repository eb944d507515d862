"""Writes the indexer's keys as gfx942 reads them: FNUZ bytes, in tiles or flat as the reader is."""

import ast

from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import (
    INDEXER,
    NATIVE,
    SPARSE_OPS,
    Known,
    calls,
    names,
    only,
    statements,
)

IS_FLAT = Known(SPARSE_OPS, "_indexer_k_is_c4a_block_flat", "compress_ratio == 4")
GATHER = Known(SPARSE_OPS, "cp_gather_indexer_k_quant_cache_triton", "'SHUFFLE'")
FLAT_GATHER = "cp_gather_indexer_k_quant_cache"  # vLLM 0.21 and 0.22 use this in prefill alone
# The stock cast stays: Triton has an FNUZ cast for AMD targets alone, so no test could run it.
AS_FNUZ = """
# Read as FNUZ, an OCP byte has half its value, except that minus zero is NaN.
fnuz = tl.where(x_uint8 == 0x80, 0, x_uint8).to(tl.uint8)
"""
FLAT = "tl.store(fp8_ptr + block, fnuz, mask=mask)"
TILED = """\
# A tile holds 16 channels of 16 tokens. Blocks of one token are read flat.
tile_tokens = tl.where(kv_cache_block_size > 1, 16, 1)
tile = kv_pos_in_block // tile_tokens * (HEAD_SIZE // 16) + block // 16
tile_row = tile * tile_tokens + kv_pos_in_block % tile_tokens
tl.store(cache_block_ptr + tile_row * 16 + block % 16, fnuz, mask=mask)
"""
DOUBLED = "scale_val = tl.exp2(exponent + 1)  # doubled, for FNUZ"


def _reads_tiles(source: Source) -> bool:
    """Whether the readers, in prefill and in decode, expect tiles rather than flat rows."""
    paged = source.find(SPARSE_OPS, "rocm_fp8_paged_mqa_logits")
    if calls(paged, IS_FLAT.name):
        flat = Known(SPARSE_OPS, "rocm_fp8_paged_mqa_logits_triton", "current_platform.fp8_dtype()")
        shared.recognise(source, IS_FLAT, flat)
        return False
    shared.recognise(source, GATHER)
    defaults = shared.signature(GATHER.find(source)).defaults
    tiles = [ast.unparse(size) for size in defaults[:2]]
    shuffled = {ast.unparse(value) for value in shared.keywords(paged, "Preshuffle")}
    if tiles != ["16", "16"] or shuffled not in ({"block_size > 1"}, {"block_size == 64"}):
        raise Unrecognised("the layout in which the keys are read is not known")
    return True


def check(source: Source, context: Context) -> Finding:
    if context.gpu != "gfx942":
        return Finding("not_applicable", "The patch writes FNUZ, which only gfx942 reads.")
    writer = shared.key_writer(source)
    if statements(writer.find(source), AS_FNUZ):
        return PATCHED
    if source.exists(shared.LAYER) and not shared.rocm_path(source, "rocm_sparse_attn_prefill"):
        return Finding("not_applicable", "This version has no ROCm reader for these keys.")
    tiled = _reads_tiles(source)
    if "float8e4b8" in names(writer.find(source)) and not tiled:
        return Finding("fixed_upstream", "Keys are written as flat FNUZ rows, and read so.")
    shared.recognise(source, writer)
    read = "tiled FNUZ" if tiled else "FNUZ, in which minus zero is NaN"
    return Finding("needed", f"Keys are written as flat OCP rows, and read as {read}.")


def edit(source: Source) -> None:
    writer = shared.key_writer(source)
    store = AS_FNUZ + (TILED if _reads_tiles(source) else FLAT)
    for old, new in (
        ("tl.store(fp8_ptr + block, x_uint8, mask=mask)", store),
        ("scale_val = tl.exp2(exponent)", DOUBLED),
    ):
        source.replace(writer.path, only(statements(writer.find(source), old), old), new)
    reader = source.lookup(SPARSE_OPS, NATIVE.name) or INDEXER.find(source)
    if calls(reader, FLAT_GATHER):  # DeepSeek-V3.2, which inserts its own keys, keeps that one
        tiled = shared.statement(reader, GATHER.name)
        flat = shared.statement(reader, FLAT_GATHER)
        both = f"if skip_k_cache_insert:\n    {ast.unparse(tiled)}\nelse:\n    {ast.unparse(flat)}"
        source.replace(SPARSE_OPS, flat, both)


ABOUT = About(
    symptom="Recall fails once the context outgrows index_topk: the indexer scores scrambled keys.",
    applies="gfx942, from vLLM 0.21. Its readers expect tiles up to 0.30, and then flat rows.",
    risk="The overlay then suits gfx942 alone. AITER's decode reader was not run.",
    evidence="Behaviour tested, through vLLM's prefill reader, in Triton's interpreter and on an "
    "H200. Compiles for gfx942. Passed the canary in emulation, on vLLM 0.28.0 and 0.36.0.",
    files=(f"{shared.MODEL}/common/ops/fused_compress_quant_cache.py", shared.WRITERS),
    known_in=">=0.21,<0.37",
)
