"""Lets the indexer read its cache beyond 2 GiB in decode.

AITER's kernel finds a page with a 32-bit offset:

    buffer_load(ptr=KV_buffer, offsets=inside + page * stride_k_seq)

All layers share a block of 1,002,240 bytes, so page 2,143 is out of reach. The edit makes it:

    gl.load(KV_buffer + (inside + page.to(gl.int64) * stride_k_seq))

Where AITER's kernel cannot be edited, vLLM calls the workbench's own kernel in its place.
The defect was measured on gfx942 in vllm-project/vllm#52109 and ROCm/aiter#4774.
"""

import ast
import copy

from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import PAGED_SCORES, calls, names, nodes, only, says

FILE = "aiter/ops/triton/gluon/pa_mqa_logits.py"
KERNEL = "_gluon_deepgemm_fp8_paged_mqa_logits_preshuffle"
CACHE = {"KV_buffer", "scale_buffer"}
STRIDES = {"stride_k_seq", "stride_scale_seq"}
PREBUILT = "AITER_ENABLE_AOT_GLUON_PA_MQA_LOGITS"
# The kernel has one branch for pages that divide half a chunk, and one for the other pages.
# vLLM asks for chunks of 256 entries, and this model's pages have 64.
PAGES_DIVIDE = "LoadBlockIndiceForEachStage"
PAGES_DIVIDE_IF = ("ChunkK // 2", "ChunkKPerStage % KVBlockSize == 0")
OTHER_GPU = "IS_GFX1250"
RUNTIME_MODULES = ("wide_indexer", "fast/__init__", "fast/fp8", "fast/indexer")
ARGUMENTS = ("q_fp8", "kv_cache_fp8", "weights", "context_lens", "block_tables", "max_model_len")


def _compiled(source: Source) -> ast.Module:
    """The kernel's statements, less the branches that this model and GPU do not compile."""
    kernel = source.find(FILE, KERNEL)
    chunks = [ast.unparse(size) for size in shared.keywords(PAGED_SCORES.find(source), "ChunkK")]
    pages_divide = chunks == ["256"] and all(says(kernel, part) for part in PAGES_DIVIDE_IF)
    kept: list[ast.stmt] = []
    for line in kernel.body:
        match line:
            case ast.If(test=ast.Name(id=test)) if test == OTHER_GPU:
                kept += line.orelse
            case ast.If(test=ast.Name(id=test)) if test == PAGES_DIVIDE and pages_divide:
                kept += line.body
            case _:
                kept.append(line)
    return ast.Module(kept, [])


def _page_offset(address: ast.AST) -> ast.BinOp:
    """The product of a page's number and the cache's stride."""

    def is_product(node: ast.BinOp) -> bool:
        return isinstance(node.op, ast.Mult) and ast.unparse(node.right) in STRIDES

    return only(nodes(address, ast.BinOp, is_product), "page offset in a cache load")


def _widened(load: ast.Call) -> str:
    """The same load with a 64-bit address. The product is widened before it can overflow."""
    given = {keyword.arg: keyword.value for keyword in load.keywords}
    if load.args or given.keys() != {"ptr", "offsets"}:  # a mask would need the same `other`
        raise Unrecognised("a cache load has other arguments than ptr and offsets")
    offsets = copy.deepcopy(given["offsets"])
    product = _page_offset(offsets)
    product.left = ast.parse(f"({ast.unparse(product.left)}).to(gl.int64)", mode="eval").body
    return f"gl.load({ast.unparse(ast.BinOp(given['ptr'], ast.Add(), offsets))})"


def _narrow_loads(source: Source) -> list[ast.Call]:
    """The cache loads that stop at 2 GiB. Every other use of the cache must be a wide load."""
    compiled = _compiled(source)
    narrow = [call for call in calls(compiled, "buffer_load") if CACHE & names(call)]
    wide = [call for call in calls(compiled, "load") if CACHE & names(call)]
    uses = nodes(compiled, ast.Name, lambda name: name.id in CACHE)
    if not uses or len(uses) != len(narrow) + len(wide):
        raise Unrecognised("the kernel reads the cache in a way that is not known")
    for load in wide:
        if "int64" not in names(_page_offset(load)):
            raise Unrecognised("a page's offset may overflow before it is added to the address")
    if not nodes(source.tree(FILE), ast.alias, lambda alias: (alias.asname or alias.name) == "gl"):
        raise Unrecognised("the kernel's file does not import gl")
    for load in narrow:
        _widened(load)  # raises if the edit would not apply
    return narrow


def take_over(source: Source) -> None:
    """Score with our own kernel. vLLM's function itself changes, so no caller reaches AITER's."""
    shared.has_parameters(source, PAGED_SCORES, *ARGUMENTS)
    source.add_runtime(*RUNTIME_MODULES)
    PAGED_SCORES.prepend(source, f"return wide_indexer.scores({', '.join(ARGUMENTS)})")
    PAGED_SCORES.add_import(source, "wide_indexer")


def _needs_our_kernel(why: str) -> Finding:
    return Finding("needed", f"{why} The workbench's own 64-bit kernel takes its place.", take_over)


def check(source: Source, context: Context) -> Finding:
    if unused := shared.without_aiters_scores(source, context):
        return unused
    if PAGED_SCORES.uses(source, "wide_indexer"):
        return PATCHED
    if context.variables.get(PREBUILT) == "1":
        return _needs_our_kernel(f"With {PREBUILT}=1, AITER loads a binary that no edit reaches.")
    if not source.exists(FILE):
        return _needs_our_kernel("The source of AITER's kernel was not found.")
    try:
        narrow = _narrow_loads(source)
    except Unrecognised as error:
        return _needs_our_kernel(f"AITER's kernel is not recognised: {error}.")
    if narrow:
        reason = f"{len(narrow)} of the kernel's cache loads stop at 2 GiB."
        return Finding("needed", f"{reason} AITER mends that in 0.1.20.")
    return Finding("fixed_upstream", "The kernel reads this model's pages with 64-bit addresses.")


def edit(source: Source) -> None:
    # From the end, so that the other loads keep their places.
    for load in reversed(_narrow_loads(source)):
        source.replace(FILE, load, _widened(load))


ABOUT = About(
    symptom="Recall fails for requests whose blocks lie beyond the first 2 GiB of the KV cache.",
    applies="vLLM 0.21 to 0.30 on gfx942 or gfx950, with AITER before 0.1.20.",
    risk="Loads with 64-bit addresses may be slower, and so may the workbench's own kernel.",
    evidence="Behaviour tested, on a CPU, with a stand-in for AITER's kernel and with the "
    "workbench's own. AITER's edited kernel compiles for gfx942, with 64-bit addresses. The "
    "edited stand-in passed the canary in emulation, on vLLM 0.28.0.",
    files=(FILE,),
    known_in=">=0.21,<0.29",
)
