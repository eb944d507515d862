"""Hyper-connections without tilelang or DeepGEMM."""

import ast
import textwrap

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import Backport, Known, names, nodes, only, recognise

FILE = "vllm/model_executor/layers/mhc.py"
UPSTREAM_FALLBACK = "vllm/model_executor/kernels/mhc/torch.py"
KERNELS = ("mhc_pre_big_fuse_tilelang", "mhc_post_tilelang", "hc_head_fuse_tilelang")
PRE = """\
return _dsv4lab_mhc.pre(
    residual, fn, hc_scale, hc_base, rms_eps,
    hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat,
)"""
POST = "return _dsv4lab_mhc.post(x, residual, post_layer_mix, comb_res_mix)"
HEAD = "_dsv4lab_mhc.head(hs_flat, fn, hc_scale, hc_base, out, rms_eps, hc_eps)"
# Each custom op and its new body. Its signature stays: torch reads the schema from it.
OPS = {
    Known(FILE, "mhc_pre", "b9144fbd38e6"): PRE,
    Known(FILE, "mhc_post", "48dbc0f04335"): POST,
    Known(FILE, "_hc_head_fused_kernel", "236c1b73fe8d"): HEAD,
}


def _guard(source: Source) -> ast.If:
    """The statement at the module's top that imports tilelang or raises."""
    top = [node for node in source.tree(FILE).body if isinstance(node, ast.If)]
    raising = [node for node in top if nodes(node, ast.Raise) and "has_tilelang" in names(node)]
    return only(raising, "test for tilelang that raises")


def check(source: Source, context: Context) -> Finding:
    used = names(source.tree(FILE))
    if "vllm._dsv4lab" in used:
        return PATCHED
    if "HAS_TILELANG_MHC" in used and source.exists(UPSTREAM_FALLBACK):
        return Finding("fixed_upstream", "tilelang is optional, and vLLM has its own fallback.")
    _guard(source)
    recognise(source, *OPS)
    jitted = nodes(source.tree(FILE), ast.FunctionDef, lambda f: "tilelang" in names(f))
    if tuple(function.name for function in jitted) != KERNELS:
        raise Unrecognised("its tilelang kernels are not the three that are known")
    return Finding("needed", "The model's hyper-connections run only on tilelang and DeepGEMM.")


def edit(source: Source) -> None:
    source.add_runtime("mhc")
    for op, body in OPS.items():
        old = op.find(source).body
        source.splice(FILE, old[0].lineno - 1, old[-1].end_lineno, textwrap.indent(body, "    "))
    for kernel in KERNELS:
        source.replace(FILE, source.find(FILE, kernel), "")
    source.replace(FILE, _guard(source), "from vllm._dsv4lab import mhc as _dsv4lab_mhc")


ABOUT = Backport(
    symptom="The model fails to load with an ImportError that asks for tilelang.",
    applies="vLLM 0.20.1 on any AMD GPU. Installing tilelang is no cure.",
    risk="Slower: each layer makes many small kernel launches in place of a few.",
    evidence="Behaviour tested, on a CPU, against transformers and vLLM 0.26.0's own fallback. "
    "Passed the canary in emulation, on vLLM 0.20.1.",
    files=(FILE,),
    slows="the fused hyper-connection (mHC) kernels",
)
