"""One module a patch, named by its id. It has ABOUT, `check` and usually `edit`.

A module takes all that it needs from here: what several patches know of vLLM's files, and the
questions about syntax trees of syntax.py.
"""

import ast
import functools
import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass

from dsv4lab.errors import BadInput, suggest
from dsv4lab.patches import RUNTIME as RUNTIME_FOLDER
from dsv4lab.patches import About, Context, Definition, Finding, Patch, Source, Unrecognised, fast
from dsv4lab.patches.syntax import assignment as assignment
from dsv4lab.patches.syntax import assignments as assignments
from dsv4lab.patches.syntax import calls as calls
from dsv4lab.patches.syntax import constants as constants
from dsv4lab.patches.syntax import keywords as keywords
from dsv4lab.patches.syntax import names as names
from dsv4lab.patches.syntax import nodes as nodes
from dsv4lab.patches.syntax import only as only
from dsv4lab.patches.syntax import parameters as parameters
from dsv4lab.patches.syntax import says as says
from dsv4lab.patches.syntax import signature as signature
from dsv4lab.patches.syntax import statement as statement
from dsv4lab.patches.syntax import statements as statements


@functools.cache
def modules() -> dict[str, Patch]:
    """This folder's patches by id, in the alphabetical order in which they are applied."""
    by_id = {}
    for id in sorted(module.name for module in pkgutil.iter_modules(__path__)):
        if not id.startswith("_"):
            module = importlib.import_module(f"{__name__}.{id}")
            by_id[id] = Patch(id, module.check, getattr(module, "edit", None), **vars(module.ABOUT))
    return by_id


def patches() -> dict[str, Patch]:
    """All that patches.skip can name and `patch status` lists: the modules and the fast kernels."""
    return dict(sorted((modules() | {fast.ID: fast.LISTED}).items()))


def require(ids: Iterable[str]) -> None:
    """Raise BadInput if one of these names no patch."""
    for id in ids:
        if id not in patches():
            known = ", ".join(patches())
            raise BadInput(f"No patch '{id}'.{suggest(id, patches())} Patches: {known}.")


def skipped(names: Iterable[str]) -> list[str]:
    """The ids that patches.skip names. `all` stands for every one."""
    ids: list[str] = []
    for name in names:
        ids += patches() if name == "all" else [name]
    require(ids)
    return ids


SPARSE_OPS = "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py"
MXFP4_ORACLE = "vllm/model_executor/layers/fused_moe/oracle/mxfp4.py"
TRITON_EXPERTS = "vllm/model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py"
LAYER = "vllm/model_executor/layers/deepseek_v4_attention.py"
WRAPPER = "DeepseekV4MultiHeadLatentAttentionWrapper"
V4_OPS = "vllm/v1/attention/ops/deepseek_v4_ops"
WRITERS = f"{V4_OPS}/fused_compress_quant_cache.py"
READERS = f"{V4_OPS}/cache_utils.py"
# Later releases keep the model in a folder of its own.
MODEL = "vllm/models/deepseek_v4"
ATTENTION = f"{MODEL}/attention.py"
ROCM_LAYER = f"{MODEL}/amd/rocm.py"
RUNTIME = "vllm._dsv4lab"
# For the patches that give vLLM 0.20's DeepSeek-V4 a path on ROCm, which later releases have.
Backport = functools.partial(About, applies="vLLM 0.20 on any AMD GPU.", upgrade="vLLM 0.26.0")


@dataclass(frozen=True)
class Known:
    """A definition, and the statements or expressions in it that a patch relies on."""

    path: str
    name: str
    relied_on: str = ""  # as code, one to a line

    def find(self, source: Source) -> Definition:
        return source.find(self.path, self.name)

    def uses(self, source: Source, module: str) -> bool:
        """Whether it imports this one of our runtime modules."""
        imports = nodes(self.find(source), ast.ImportFrom, lambda i: i.module == RUNTIME)
        return any(alias.name == module for i in imports for alias in i.names)

    def add_import(self, source: Source, module: str) -> None:
        """Import a runtime module inside the function, out of the way of other patches."""
        self.prepend(source, f"from {RUNTIME} import {module}")

    def prepend(self, source: Source, code: str) -> None:
        """Add statements at the start of the function, after its docstring."""
        function = self.find(source)
        first = function.body[0 if ast.get_docstring(function) is None else 1]
        source.insert(self.path, first, code)

    def redirect(self, source: Source, function: str, replacement: str) -> None:
        """Call `replacement`, named as module.function, where it calls `function`."""
        call = only(calls(self.find(source), function), f"call of {function}")
        source.replace(self.path, call.func, replacement)
        module = replacement.partition(".")[0]
        if not self.uses(source, module):
            self.add_import(source, module)


INDEXER = Known(SPARSE_OPS, "rocm_aiter_sparse_attn_indexer")
PAGED_SCORES = Known(SPARSE_OPS, "rocm_fp8_paged_mqa_logits")  # the indexer's scores in decode
NATIVE = Known(SPARSE_OPS, f"{INDEXER.name}_native")  # in vLLM 0.21, this does the indexer's work
IN_TORCH = "_topk_indices_torch"  # and this its top-k
STEP = Known(LAYER, f"{WRAPPER}.attention_impl")
# The fallbacks share their cache with these two kernels, and so depend on their layout.
CACHE_KERNELS = (
    Known(
        WRITERS,
        "_fused_kv_compress_norm_rope_insert_sparse_attn",
        """
        cache_block_ptr + kv_pos_in_block * TOKEN_STRIDE
        cache_block_ptr + kv_cache_block_size * TOKEN_STRIDE + kv_pos_in_block * SCALE_DIM
        x_clamped.to(tl.float8e4nv)
        exponents + 127.0
        """,
    ),
    Known(
        READERS,
        "_dequantize_and_gather_k_kernel",
        """
        cache_block_ptr + pos_in_block * token_data_size
        cache_block_ptr + cache_block_size * token_data_size + pos_in_block * scale_dim
        x_uint8.to(tl.float8e4nv, bitcast=True)
        encoded_scale.to(tl.float32) - 127.0
        """,
    ),
)


def key_writer(source: Source) -> Known:
    """The kernel that stores the indexer's keys, as flat rows of OCP bytes with a scale each."""
    path = source.first(f"{MODEL}/common/ops/fused_compress_quant_cache.py", WRITERS)
    relied_on = """
    fp8_ptr = cache_block_ptr + kv_pos_in_block * TOKEN_STRIDE
    cache_block_ptr + kv_cache_block_size * TOKEN_STRIDE + kv_pos_in_block * SCALE_DIM
    x_fp8 = x_clamped.to(tl.float8e4nv)
    tl.store(fp8_ptr + block, x_uint8, mask=mask)
    scale_val = tl.exp2(exponent)
    """
    return Known(path, "_fused_kv_compress_norm_rope_insert_indexer_attn", relied_on)


def recognise(source: Source, *definitions: Known) -> None:
    """Raise Unrecognised unless each still has what is relied on. Other edits do not matter."""
    for known in definitions:
        scope = known.find(source)
        for line in filter(None, map(str.strip, known.relied_on.splitlines())):
            if not says(scope, line):
                raise Unrecognised(f"{known.name} in {known.path} no longer has `{line}`")


def takes(source: Source, known: Known, function: str, replacement: str) -> None:
    """Raise Unrecognised unless our `replacement` accepts what the call of `function` passes."""
    call = only(calls(known.find(source), function), f"call of {function}")
    module, _, name = replacement.partition(".")
    ours = Source({"runtime": RUNTIME_FOLDER}).find(f"runtime/{module}.py", name)
    accepted = signature(ours)
    wanted = {argument.arg for argument in [*accepted.args[len(call.args) :], *accepted.kwonlyargs]}
    given = {keyword.arg for keyword in call.keywords}
    has_too_many = len(call.args) > len(accepted.args)
    has_unknown_names = bool(given - wanted) and not accepted.kwarg
    if has_too_many or has_unknown_names or wanted - given:
        raise Unrecognised(f"{known.name} passes other arguments to {function} than it used to")


def has_parameters(source: Source, known: Known, *wanted: str) -> None:
    """Raise Unrecognised unless the function has parameters of these names."""
    if missing := set(wanted) - set(parameters(known.find(source))):
        raise Unrecognised(f"{known.name} has no parameter {min(missing)}")


def without_aiters_scores(source: Source, context: Context) -> Finding | None:
    """The finding for a vLLM whose indexer does not decode with AITER's paged Gluon kernel."""
    if context.gpu not in ("gfx942", "gfx950"):
        return Finding("not_applicable", "vLLM uses this kernel on gfx942 and gfx950.")
    used = names(PAGED_SCORES.find(source))
    if {"_indexer_k_is_c4a_block_flat", "rocm_fp8_paged_mqa_logits_triton"} <= used:
        return Finding("not_applicable", "vLLM has its own kernel for this model's indexer.")
    if "deepgemm_fp8_paged_mqa_logits" in used:
        return None
    if "deepgemm_fp8_paged_mqa_logits_stage1" not in used:
        raise Unrecognised("the indexer's decode kernel is not known")
    return Finding("not_applicable", "This version calls another of AITER's kernels.")


def rocm_path(source: Source, *functions: str) -> Finding | None:
    """The finding for a release whose attention calls one of these functions, written for ROCm."""
    layers = [source.tree(path) for path in (ROCM_LAYER, ATTENTION, LAYER) if source.exists(path)]
    for function in functions:
        if any(calls(layer, function) for layer in layers):
            return Finding("fixed_upstream", f"On ROCm the layer calls {function}.")
    return None


def has_dspark(source: Source) -> bool:
    """Whether DSpark runs on ROCm. vLLM 0.25 has it for NVIDIA alone."""
    if source.exists(f"{MODEL}/nvidia/dspark.py"):
        return source.exists(f"{MODEL}/amd/dspark.py")
    config = "vllm/config/speculative.py"
    return not source.exists(config) or "dspark" in constants(source.tree(config))
