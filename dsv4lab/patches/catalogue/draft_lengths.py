"""Gives AITER's indexer kernel the right lengths when each request has one draft token.

vLLM then passes two queries a request, and a length for each: [[a0, a1], [b0, b1]]. The kernel
reads one length a request, so it takes a1 for the second request. The edit passes each query as a
request of its own, as vLLM itself does with more draft tokens.
"""

import ast

from dsv4lab.base.files import Json
from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import PAGED_SCORES, SPARSE_OPS, calls, nodes, only, statements
from dsv4lab.profile.flags import speculation

ONE_QUERY_A_ROW = """
if q_fp8.shape[1] > 1 and context_lens.numel() > len(q_fp8):
    # Each query has a length of its own, and AITER reads one for each row of the batch.
    block_tables = block_tables.repeat_interleave(q_fp8.shape[1], dim=0)
    context_lens = context_lens.reshape(-1, 1)
    q_fp8 = q_fp8.flatten(0, 1).unsqueeze(1)
"""
PASSED = ("q_fp8", "context_lens", "block_tables")


def _may_draft_one_token(flags: Json) -> bool:
    config = speculation(flags)
    return bool(config) and str(config.get("num_speculative_tokens") or 1) == "1"


def check(source: Source, context: Context) -> Finding:
    if not context.launched_with(_may_draft_one_token):
        return Finding("not_applicable", "The profile does not speculate with one draft token.")
    if unused := shared.without_aiters_scores(source, context):
        return unused
    function = PAGED_SCORES.find(source)
    if statements(function, ONE_QUERY_A_ROW):
        return PATCHED
    shared.has_parameters(source, PAGED_SCORES, *PASSED)
    call = only(calls(function, "deepgemm_fp8_paged_mqa_logits"), "call of AITER's kernel")
    changed = {name.id for name in nodes(function, ast.Name) if isinstance(name.ctx, ast.Store)}
    if not set(PASSED) <= set(map(ast.unparse, call.args)) - changed:
        raise Unrecognised("the lengths reach AITER's kernel in a way that is not known")
    return Finding("needed", "vLLM passes a length for each query, and AITER reads one a request.")


def edit(source: Source) -> None:
    PAGED_SCORES.prepend(source, ONE_QUERY_A_ROW)


ABOUT = About(
    symptom="With one draft token, the indexer scores a request only up to another one's length.",
    applies="vLLM 0.21 to 0.30 on gfx942 or gfx950, with num_speculative_tokens 1.",
    risk="Low. The block tables are copied in each indexer layer.",
    evidence="Read in AITER's source. Behaviour tested, on a CPU, with a stand-in for its kernel. "
    "Passed the canary in emulation, on vLLM 0.28.0.",
    files=(SPARSE_OPS,),
    known_in=">=0.21,<0.31",
)
