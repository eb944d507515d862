"""Puts the indexer's selections in a fixed order, whichever kernel made them."""

import ast

from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import IN_TORCH, NATIVE, SPARSE_OPS, names, statements

INDEXER = "rocm_aiter_sparse_attn_indexer"
SETTLE = """
from vllm._dsv4lab.topk_order import settle

settle(topk_indices_buffer[: hidden_states.shape[0], :topk_tokens])
"""


def _last_return(source: Source) -> ast.stmt:
    indexer = source.find(SPARSE_OPS, INDEXER)
    ends = statements(indexer, "return topk_indices_buffer")
    if ends != indexer.body[-1:] or not {"hidden_states", "topk_tokens"} <= names(indexer):
        raise Unrecognised("the indexer does not fill and return its buffer as expected")
    return ends[0]


def check(source: Source, context: Context) -> Finding:
    used = names(source.find(SPARSE_OPS, INDEXER))
    if NATIVE.name in used and source.lookup(SPARSE_OPS, IN_TORCH):
        return Finding("not_applicable", "This version selects in torch, which sorts its result.")
    if "vllm._dsv4lab.topk_order" in used:
        return PATCHED
    if {"sort", "topk"} <= used and "top_k_per_row_prefill" not in used:
        return Finding("fixed_upstream", "Prefill selects with torch.topk, and decode is sorted.")
    if "sort" in used or not {"top_k_per_row_prefill", "top_k_per_row_decode"} <= used:
        raise Unrecognised("the indexer selects in a way that is not known")
    _last_return(source)
    return Finding("needed", "The top-k kernels return their selections in no fixed order.")


def edit(source: Source) -> None:
    source.add_runtime("topk_order")
    source.insert(SPARSE_OPS, _last_return(source), SETTLE)


ABOUT = About(
    symptom="Greedy output varies from run to run, as attention sums its keys in varying order.",
    applies="Every version, on any AMD GPU.",
    risk="A sort for each indexer layer. Keys that tie exactly for the last place can still vary.",
    evidence="Behaviour tested, on a CPU, with stand-ins for the logits and top-k kernels. Passed "
    "the canary in emulation, on vLLM 0.20.1, 0.28.0 and 0.36.0.",
    files=(SPARSE_OPS,),
    known_in=">=0.20,!=0.21.*,<0.37",
)
