"""Makes attention's caches OCP from writer to reader, where gfx942 would mix two FP8 formats."""

import ast

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import ATTENTION, LAYER, SPARSE_OPS, Backport, Known, calls, only

OPERATOR = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
IN_TORCH = "rocm_dequantize_blocked_k_cache"  # vLLM 0.21's reader
IN_TRITON = "_rocm_sparse_attn_decode_ragged_triton"  # that of later releases
PADDED = "return torch.nn.functional.pad(q, (0, 0, 0, {heads} - q.shape[1]))"


def _writer(source: Source) -> Known:
    path = source.first(ATTENTION, LAYER)
    writes = shared.nodes(source.tree(path), ast.ClassDef, lambda layer: calls(layer, OPERATOR))
    return Known(path, f"{only(writes, 'writer of the cache').name}._fused_qnorm_rope_kv_insert")


def _format(source: Source) -> tuple[ast.expr, str]:
    """The expression that tells decode the format of both caches, and its value for OCP."""
    if reader := source.lookup(SPARSE_OPS, IN_TORCH):
        return shared.assignment(reader, "fp8_dtype").value, "torch.float8_e4m3fn"
    return only(shared.keywords(source.find(SPARSE_OPS, IN_TRITON), "IS_FNUZ"), "format"), "False"


def check(source: Source, context: Context) -> Finding:
    if context.gpu != "gfx942":
        return Finding("not_applicable", "Only gfx942 has a second FP8 format.")
    if source.exists(LAYER) and not shared.rocm_path(source, "rocm_sparse_attn_prefill"):
        return Finding("not_applicable", "This version has no ROCm reader for these caches.")
    if shared.keywords(source.tree(SPARSE_OPS), "IS_FNUZ_EXTRA"):
        gathers = calls(source.tree(shared.ROCM_LAYER), "dequantize_and_gather_k_cache")
        if not any(calls(gather, "is_fp8_fnuz") for gather in gathers):
            raise Unrecognised("prefill is not told the format of the window's cache")
        return Finding("fixed_upstream", "Prefill and decode are told the format of each cache.")
    chosen, ocp = _format(source)
    if ast.unparse(chosen) == ocp:
        return PATCHED
    if "current_platform" not in shared.names(chosen):
        raise Unrecognised(f"decode takes the caches' format from {ast.unparse(chosen)}")
    return Finding("needed", "The compressor writes OCP, and decode reads the GPU's own format.")


def edit(source: Source) -> None:
    source.replace(SPARSE_OPS, *_format(source))
    writer = _writer(source)
    statement = shared.statement(writer.find(source), OPERATOR)
    arguments = [ast.unparse(argument) for argument in calls(statement, OPERATOR)[0].args]
    pads = isinstance(statement, ast.Return)  # from 0.22 it returns the queries, with more heads
    if len(arguments) != (9 if pads else 8):
        raise Unrecognised(f"{OPERATOR} takes other arguments than it used to")
    ending = PADDED.format(heads=arguments.pop(6)) if pads else ""
    source.replace(writer.path, statement, f"qnorm_rope.insert({', '.join(arguments)})\n{ending}")
    writer.add_import(source, "qnorm_rope")
    source.add_runtime("chunks", "mla_cache", "qnorm_rope")


ABOUT = Backport(
    symptom="The first token is right, and those after it are garbled.",
    applies="vLLM 0.21 to 0.23 on gfx942.",
    risk="The window's cache is written in torch, so that its format does not depend on the build.",
    evidence="Passed the canary in emulation on a CPU, with one short needle, on vLLM 0.22.1.",
    files=(SPARSE_OPS, ATTENTION, LAYER),
    slows="the fused norms, RoPE and cache insert",
    known_in=">=0.21,<0.24",
)
