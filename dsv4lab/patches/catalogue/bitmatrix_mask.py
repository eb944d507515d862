"""Keeps the padding lanes of the expert-routing kernel out of the next block of tokens."""

import ast

from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import (
    TRITON_EXPERTS,
    Known,
    assignments,
    only,
    recognise,
    statements,
)

KERNEL = "_patch_make_bitmatrix_metadata._stage2_pow2"
PADDED_LANES = """
offs_local = tl.arange(0, BLOCK_SIZE_PADDED)
offs_global = pid_m * BLOCK_SIZE + offs_local
mask = offs_global < nonzero_indx_size
"""
OWN_LANES = "offs_local < BLOCK_SIZE"
MASK = f"mask = mask & ({OWN_LANES})  # the lanes beyond belong to the next program"


def _masks_before_load(source: Source) -> list[ast.Assign]:
    kernel = source.find(TRITON_EXPERTS, KERNEL)
    if not (loads := assignments(kernel, "col_indx")):
        raise Unrecognised("the routing kernel loads no col_indx")
    return [mask for mask in assignments(kernel, "mask") if mask.lineno < loads[0].lineno]


def check(source: Source, context: Context) -> Finding:
    masks = _masks_before_load(source)
    if masks and statements(masks[-1], MASK):
        return PATCHED
    match masks[-1].value if masks else None:
        case ast.BinOp(left, ast.BitAnd(), right) if OWN_LANES in map(ast.unparse, (left, right)):
            return Finding("fixed_upstream", "The kernel masks its padding lanes.")
    recognise(source, Known(TRITON_EXPERTS, KERNEL, PADDED_LANES))
    return Finding("needed", "With 6 experts a token, 64 of 256 lanes write into the next block.")


def edit(source: Source) -> None:
    mask = only(_masks_before_load(source), "mask")
    source.insert(TRITON_EXPERTS, mask, MASK, after=True)


ABOUT = About(
    symptom="Tokens are said to reach the wrong experts. Only stray writes were reproduced.",
    applies="Every version, where triton_kernels has SparseMatrix. Otherwise the kernel is idle.",
    risk="Low. It removes only writes that another program also makes.",
    evidence="Behaviour tested, in Triton's interpreter and on an H200. Compiles for gfx942. "
    "Passed the canary in emulation, on vLLM 0.20.1 and 0.28.0.",
    files=(TRITON_EXPERTS,),
    known_in=">=0.20,<0.37",
)
