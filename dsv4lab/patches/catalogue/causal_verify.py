"""Keeps each draft token from seeing the later ones while the drafts are verified."""

import ast

from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import assignments, keywords, names, nodes, only, says, statements
from dsv4lab.profile.flags import speculation

FILE = "vllm/v1/attention/backends/mla/rocm_aiter_mla.py"
WHOLE_REQUEST = "row_len = per_req_len[row_req]"
ROW_ORDER = "torch.arange(per_req_len.shape[0], device=dev).repeat_interleave(qlen)"
UP_TO_ITSELF = """
# A request's length counts all its qlen rows. Each leaves out those after it.
later_drafts = qlen - 1 - torch.arange(len(row_req), device=dev) % qlen
row_len = (per_req_len[row_req] - later_drafts).clamp(min=0)
"""


def _forward(source: Source) -> ast.AST:
    inner = source.lookup(FILE, "AiterMLAImpl._forward_mqa")
    return inner or source.find(FILE, "AiterMLAImpl.forward_mqa")


def check(source: Source, context: Context) -> Finding:
    if not context.launched_with(speculation):
        return Finding("not_applicable", "The profile does not use speculative decoding.")
    forward = _forward(source)
    if statements(forward, UP_TO_ITSELF):
        return PATCHED
    if statements(forward, WHOLE_REQUEST):
        return Finding(
            "needed",
            "With under 16 heads, each draft token sees the later ones. "
            "This model probably never takes that branch.",
        )
    stepped = any({"arange", "qlen"} <= names(node) for node in assignments(forward, "row_len"))
    branches = nodes(forward, ast.If, lambda branch: "use_gluon_verify" in names(branch.test))
    if stepped or any("causal" in names(branch) for branch in branches):
        return Finding("fixed_upstream", "The verification branch is causal.")
    launched = [call for call in nodes(forward, ast.Call) if "attn_metadata" in names(call)]
    kernels = {name for call in launched for name in names(call.func) if "mla" in name.lower()}
    if not branches and kernels - {"mla_kwargs"} == {"mla_decode_fwd"}:
        return Finding("not_applicable", "This version has no verification branch for few heads.")
    raise Unrecognised("the way that drafts are verified is not known")


def edit(source: Source) -> None:
    if not says(_forward(source), ROW_ORDER):
        raise Unrecognised("the order of the rows that are verified is not known")
    lengths = only(statements(_forward(source), WHOLE_REQUEST), "length of the rows")
    source.replace(FILE, lengths, UP_TO_ITSELF)
    # The kernel is also told the shortest length, which is now a row's.
    for shortest in reversed(keywords(_forward(source), "min_kv_seq_len")):
        if says(shortest, "per_req_len.min()"):
            source.replace(FILE, shortest, "int(row_len.min())")


ABOUT = About(
    symptom="Speculative decoding accepts tokens that the model would not have chosen.",
    applies="Nightlies just after vLLM 0.26.0, with speculative decoding and under 16 heads a GPU.",
    risk="Low. This model's ROCm attention does not use the file.",
    evidence="Behaviour tested, on a CPU: the entries that each draft token is given.",
    files=(FILE,),
    known_in="==0.26.1rc1.dev229",
)
