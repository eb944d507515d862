"""Computes the hyper-connections without tilelang or DeepGEMM."""

import ast
import textwrap

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import MODEL, Backport, calls, names, nodes, only

FILE = "vllm/model_executor/layers/mhc.py"
UPSTREAM_FALLBACK = "vllm/model_executor/kernels/mhc/torch.py"
# vLLM 0.22 and 0.23 have a fallback, but each of these takes tilelang if it is installed.
CHOOSERS = (FILE, f"{MODEL}/amd/model.py", f"{MODEL}/amd/mtp.py")
NEVER = "(False and has_tilelang())"
PRE = """\
return _dsv4lab_mhc.pre(
    residual, fn, hc_scale, hc_base, rms_eps,
    hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat,
)"""
POST = "return _dsv4lab_mhc.post(x, residual, post_layer_mix, comb_res_mix)"
HEAD = "_dsv4lab_mhc.head(hs_flat, fn, hc_scale, hc_base, out, rms_eps, hc_eps)"
BOTH = f"residual = {POST.removeprefix('return ')}\n{PRE.replace('return ', 'return residual, *')}"
# Each custom op and its new body. Its signature stays: torch reads the schema from it.
OPS = {"mhc_pre": PRE, "mhc_post": POST, "_hc_head_fused_kernel": HEAD, "mhc_fused_post_pre": BOTH}
TUNING = {"n_splits", "tile_n", "hidden_size", "hc_mult"}  # arguments that change no result


def _guard(source: Source) -> ast.If:
    """The statement at the module's top that imports tilelang or raises."""
    top = [node for node in source.tree(FILE).body if isinstance(node, ast.If)]
    raising = [node for node in top if nodes(node, ast.Raise) and "has_tilelang" in names(node)]
    return only(raising, "test for tilelang that raises")


def _ops(source: Source) -> dict[str, str]:
    """The ops that this release has. Each new body must use every argument that matters."""
    ops = dict(OPS)
    if not source.lookup(FILE, "mhc_fused_post_pre"):
        del ops["mhc_fused_post_pre"]
    for name, body in ops.items():
        given = {argument.arg for argument in nodes(source.find(FILE, name), ast.arg)}
        used = {node.id for node in nodes(ast.parse(body), ast.Name)}
        if given - TUNING != used - {"_dsv4lab_mhc"}:
            raise Unrecognised(f"{name} takes other arguments than it used to")
    return ops


def check(source: Source, context: Context) -> Finding:
    used = names(source.tree(FILE))
    if "vllm._dsv4lab" in used or NEVER in source.text(FILE):
        return PATCHED
    if not source.exists(UPSTREAM_FALLBACK):
        _guard(source)
        _ops(source)
        return Finding("needed", "The model's hyper-connections run only on tilelang and DeepGEMM.")
    if "has_tilelang" not in used:
        raise Unrecognised("the choice between tilelang and its fallback is not known")
    if context.gpu == "gfx942" and "on_gfx942" not in used:
        reason = (
            "Where tilelang is installed it is used, and vLLM 0.24 notes that it is wrong here."
        )
        return Finding("needed", reason)
    return Finding("fixed_upstream", "tilelang is optional, and vLLM has its own fallback.")


def edit(source: Source) -> None:
    if source.exists(UPSTREAM_FALLBACK):
        for path in CHOOSERS:
            for call in reversed(calls(source.tree(path), "has_tilelang")):
                source.replace(path, call, NEVER)
        return
    source.add_runtime("mhc")
    for name, body in _ops(source).items():
        old = source.find(FILE, name).body
        source.splice(FILE, old[0].lineno - 1, old[-1].end_lineno, textwrap.indent(body, "    "))
    for kernel in nodes(source.tree(FILE), ast.FunctionDef, lambda f: "tilelang" in names(f)):
        source.replace(FILE, source.find(FILE, kernel.name), "")
    source.replace(FILE, _guard(source), "from vllm._dsv4lab import mhc as _dsv4lab_mhc")


ABOUT = Backport(
    symptom="The model fails to load with an ImportError that asks for tilelang. With tilelang, "
    "its answers on gfx942 are wrong.",
    applies="vLLM 0.20 and 0.21 on any AMD GPU, and up to 0.23 on gfx942.",
    risk="Slower: each layer makes many small kernel launches in place of a few.",
    evidence="Behaviour tested, on a CPU, against transformers and vLLM 0.26.0's own fallback. "
    "Passed the canary in emulation, on vLLM 0.20.1.",
    files=(FILE,),
    slows="the fused hyper-connection (mHC) kernels",
    known_in=">=0.20,<0.24",
)
