"""Lets the indexer on ROCm read the cache that DeepSeek-V4's compressor has already filled.

The stock reader is for DeepSeek-V3.2: one entry to a page, in the GPU's own FP8 type. That model
keeps it. DeepSeek-V4 passes no keys to insert, and is sent to a reader in torch.
"""

import ast
import textwrap

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import INDEXER, SPARSE_OPS, Backport, Known, names, nodes, only

FILE = "vllm/model_executor/layers/sparse_attn_indexer.py"
FORWARD = Known(FILE, "SparseAttnIndexer.forward_hip")
PROFILE = Known(SPARSE_OPS, f"{INDEXER.name}_fake")
ARGUMENTS = 13  # that WITHOUT_KEYS passes, by position
# What the inserted code takes from the reader's own scope.
READER = Known(
    SPARSE_OPS,
    INDEXER.name,
    """
    q_fp8[chunk.token_start : chunk.token_end]
    padded_q_fp8_decode_tokens
    weights[:num_padded_tokens]
    decode_metadata.block_table
    decode_metadata.seq_lens
    """,
)
SKIP = "skip_k_cache_insert"

# The registered operator's schema demands keys, and exists only with AITER. Its caller is already
# opaque to torch.compile, so the function itself will do.
WITHOUT_KEYS = f"""
if self.{SKIP}:
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import {INDEXER.name}

    return {INDEXER.name}(
        hidden_states,
        _encode_layer_name(self.k_cache.prefix),
        self.k_cache.kv_cache,
        q_quant,
        None,
        weights,
        self.quant_block_size,
        self.scale_fmt,
        self.topk_tokens,
        self.head_dim,
        self.max_model_len,
        self.max_total_seq_len,
        self.topk_indices_buffer,
    )
"""
PREFILL = "logits = indexer_logits.prefill(q_fp8, kv_cache, weights, chunk)"
DECODE = """\
logits = indexer_logits.decode(
    padded_q_fp8_decode_tokens,
    kv_cache,
    weights[:num_padded_tokens],
    decode_metadata.block_table,
    max_model_len,
    decode_metadata.seq_lens,
)"""


def _refusals(source: Source) -> list[ast.Assert]:
    return nodes(FORWARD.find(source), ast.Assert, lambda a: SKIP in names(a.test))


def check(source: Source, context: Context) -> Finding:
    if _refusals(source):
        shared.recognise(source, READER, shared.key_writer(source))
        if len(shared.signature(INDEXER.find(source)).args) != ARGUMENTS:
            raise Unrecognised(f"{INDEXER.name} takes other arguments than it used to")
        return Finding("needed", "The indexer refuses a cache that the compressor has filled.")
    if shared.keywords(FORWARD.find(source), SKIP):
        return Finding("fixed_upstream", f"The indexer passes {SKIP} on to its operator.")
    if INDEXER.uses(source, "indexer_logits"):
        return PATCHED
    raise Unrecognised(f"{FORWARD.name} neither refuses {SKIP} nor passes it on")


def _only_with_keys(source: Source, first: ast.stmt, last: ast.stmt, otherwise: str = "") -> None:
    """Put a run of statements under a test for keys."""
    lines = source.text(SPARSE_OPS).split("\n")
    start, end = first.lineno - 1, last.end_lineno
    margin = " " * first.col_offset
    block = [f"{margin}if k is not None:", textwrap.indent("\n".join(lines[start:end]), "    ")]
    if otherwise:
        block += [f"{margin}else:", textwrap.indent(otherwise, f"{margin}    ")]
    source.splice(SPARSE_OPS, start, end, *block)


def edit(source: Source) -> None:
    # From the end of the file backwards, so that the nodes still to be used keep their lines.
    reader = INDEXER.find(source)
    paged = shared.statement(reader, "rocm_fp8_paged_mqa_logits")
    _only_with_keys(source, paged, paged, DECODE)
    gather = shared.assignment(reader, "k_fp8")
    _only_with_keys(source, gather, shared.statement(reader, "rocm_fp8_mqa_logits"), PREFILL)
    keys = shared.assignment(reader, "k")
    _only_with_keys(source, keys, shared.statement(reader, "indexer_k_quant_and_cache"))
    INDEXER.add_import(source, "indexer_logits")
    devices = nodes(PROFILE.find(source), ast.Attribute, lambda a: ast.unparse(a) == "k.device")
    source.replace(SPARSE_OPS, only(devices, "use of k.device"), "hidden_states.device")

    refusal = only(_refusals(source), f"assertion on {SKIP}")
    source.insert(FILE, FORWARD.find(source).body[-1], WITHOUT_KEYS)
    source.replace(FILE, refusal, "# DeepSeek-V4's compressor fills the cache itself.")
    source.add_runtime("chunks", "indexer_logits")


ABOUT = Backport(
    symptom="Start-up fails with 'AMD platform doesn't support skip cache insert yet'. Behind "
    "that, the indexer would misread the cache's layout and its FP8 type.",
    risk="DeepSeek-V4 no longer uses AITER's MQA kernels. Scoring takes up to about 1 GiB that "
    "vLLM's memory profile does not see.",
    evidence="Behaviour tested, on a CPU: against transformers, on padded pages, and with vLLM's "
    "own cache writer in Triton's interpreter. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(FILE, SPARSE_OPS),
    slows="the indexer's MQA logits",
    known_in="==0.20.*",
)
