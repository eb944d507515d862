"""Computes the attention layer's grouped output projection without DeepGEMM."""

from __future__ import annotations

import ast

from dsv4lab.patches.catalogue._attention import (
    LAYER,
    UPGRADE,
    WRAPPER,
    Known,
    recognise,
    redirect,
    rocm_layer_calls,
)
from dsv4lab.patches.patch import PATCHED, Context, Finding, Patch
from dsv4lab.patches.source import nodes, only

OPERATOR = Known(LAYER, "deepseek_v4_fp8_einsum", "eff7a2f6a20d")
CALLER = Known(LAYER, f"{WRAPPER}.forward", "94ae1ff486f2")
# vLLM reads gfx10 and later as Blackwell, and would pack the scales for it.
PLAIN_SCALES = {"self._einsum_recipe": "(1, 128, 128)", "self._tma_aligned_scales": "False"}


def check(context: Context) -> Finding:
    source = context.source
    if not source.exists(LAYER):
        return rocm_layer_calls(source, "_o_proj", "rocm_inv_rope_einsum")
    if OPERATOR.uses(source, "grouped_projection"):
        return PATCHED
    recognise(source, [OPERATOR, CALLER])
    return Finding("needed", "The output projection calls DeepGEMM, which is for CUDA alone.")


def edit(context: Context) -> None:
    source = context.source
    for target, value in PLAIN_SCALES.items():
        assignments = nodes(source.find(LAYER, f"{WRAPPER}.__init__"), ast.Assign)
        found = [node for node in assignments if ast.unparse(node.targets[0]) == target]
        source.replace(LAYER, only(found, f"assignment to {target}").value, value)
    redirect(source, OPERATOR, "fp8_einsum", "grouped_projection.einsum")
    source.add_runtime("chunks", "mla_cache", "grouped_projection")


PATCH = Patch(
    id="fp8_einsum_fallback",
    symptom="Start-up fails in fp8_einsum with 'DeepGEMM backend is not available'.",
    applies="vLLM 0.20.1 on any AMD GPU.",
    risk="Each step dequantises wo_a again, in every layer, rather than keep a second copy.",
    evidence="Behaviour tested, on a CPU: against transformers, with OCP and FNUZ weights, padded "
    "rows, and e8m0 and float32 scales. Passed the canary in emulation, on vLLM 0.20.1.",
    files=(LAYER,),
    check=check,
    edit=edit,
    upgrade=UPGRADE,
    slows="the FP8 einsum of the output projection",
)
