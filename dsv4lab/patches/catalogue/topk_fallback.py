"""Lets the indexer on ROCm select any number of entries."""

import ast

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import (
    IN_TORCH,
    INDEXER,
    NATIVE,
    SPARSE_OPS,
    Backport,
    calls,
    names,
    nodes,
)

KERNELS = {"top_k_per_row_prefill": "row_topk.prefill", "top_k_per_row_decode": "row_topk.decode"}
ACROSS_REQUESTS = f"topk_indices.copy_({IN_TORCH}(logits, topk_tokens))"
BY_ROW = """
row_topk.prefill(logits, chunk.cu_seqlen_ks, chunk.cu_seqlen_ke, topk_indices, 0, 0, 0, topk_tokens)
"""


def _limits(source: Source) -> list[ast.Assert]:
    return nodes(INDEXER.find(source), ast.Assert, lambda a: "topk_tokens" in names(a.test))


def check(source: Source, context: Context) -> Finding:
    if native := source.lookup(SPARSE_OPS, NATIVE.name):
        if NATIVE.uses(source, "row_topk"):
            return PATCHED
        shared.only(shared.statements(native, ACROSS_REQUESTS), "top-k of a prefill")
        return Finding("needed", "A prefill's selections count from the start of its whole batch.")
    if _limits(source):
        for kernel, replacement in KERNELS.items():
            shared.takes(source, INDEXER, kernel, replacement)
        return Finding("needed", "The indexer asserts that index_topk is 2048. The model has 512.")
    if INDEXER.uses(source, "row_topk"):
        return PATCHED
    indexer = INDEXER.find(source)
    tested = any("topk_tokens" in names(test) for test in nodes(indexer, ast.Compare))
    passed = [any("topk_tokens" in names(call) for call in calls(indexer, k)) for k in KERNELS]
    if tested or not all(passed):
        raise Unrecognised(f"{INDEXER.name} selects its entries in an unknown way")
    return Finding("fixed_upstream", "The indexer passes any index_topk on to its kernels.")


def edit(source: Source) -> None:
    source.add_runtime("chunks", "row_topk")
    if native := source.lookup(SPARSE_OPS, NATIVE.name):
        source.replace(SPARSE_OPS, shared.statements(native, ACROSS_REQUESTS)[0], BY_ROW)
        NATIVE.add_import(source, "row_topk")
        return
    for limit in reversed(_limits(source)):
        source.splice(SPARSE_OPS, limit.lineno - 1, limit.end_lineno)
    for kernel, replacement in KERNELS.items():
        INDEXER.redirect(source, kernel, replacement)


ABOUT = Backport(
    symptom="The first request fails with 'top_k_per_row assumes size 2048'. On 0.21, long "
    "prompts that arrive together get wrong answers.",
    applies="vLLM 0.20 and 0.21 on any AMD GPU.",
    risk="Entries with equal scores may be chosen differently than by the kernel.",
    evidence="Behaviour tested, on a CPU: vLLM's indexer in prefill and decode, for k from 1 to "
    "4096, and against transformers' scores. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(SPARSE_OPS,),
    slows="the indexer's top-k",
    known_in=">=0.20,<0.22",
)
