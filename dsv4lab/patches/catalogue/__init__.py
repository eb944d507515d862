"""One module a patch, named by its id. It has ABOUT, `check` and usually `edit`.

Here is what several of them share: files of vLLM, and small questions about syntax trees.
"""

import ast
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from dsv4lab.errors import BadInput, suggest
from dsv4lab.patches import About, Definition, Finding, Patch, Source, Unrecognised

N = TypeVar("N", bound=ast.AST)


@functools.cache
def patches() -> dict[str, Patch]:
    """Every patch by its id, in the alphabetical order in which they are applied."""
    found = {}
    for id in sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")):
        module = importlib.import_module(f"{__name__}.{id}")
        found[id] = Patch(id, module.check, getattr(module, "edit", None), **vars(module.ABOUT))
    return found


def require(ids: Iterable[str]) -> None:
    for id in ids:
        if id not in patches():
            known = ", ".join(patches())
            raise BadInput(f"No patch '{id}'.{suggest(id, patches())} Patches: {known}.")


SPARSE_OPS = "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py"
MXFP4_ORACLE = "vllm/model_executor/layers/fused_moe/oracle/mxfp4.py"
TRITON_EXPERTS = "vllm/model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py"
LAYER = "vllm/model_executor/layers/deepseek_v4_attention.py"
WRAPPER = "DeepseekV4MultiHeadLatentAttentionWrapper"
V4_OPS = "vllm/v1/attention/ops/deepseek_v4_ops"
WRITERS = f"{V4_OPS}/fused_compress_quant_cache.py"
READERS = f"{V4_OPS}/cache_utils.py"
# Later releases have a layer for ROCm, in place of LAYER.
ROCM_LAYER = "vllm/models/deepseek_v4/amd/rocm.py"
ROCM_CLASS = "DeepseekV4ROCMAiterMLAAttention"
RUNTIME = "vllm._dsv4lab"
# For the patches that give vLLM 0.20's DeepSeek-V4 a path on ROCm, which later releases have.
Backport = functools.partial(About, applies="vLLM 0.20.1 on any AMD GPU.", upgrade="vLLM 0.26.0")


@dataclass(frozen=True)
class Known:
    """A definition, and its fingerprint in vLLM 0.20.1."""

    path: str
    name: str
    fingerprint: str

    def find(self, source: Source) -> Definition:
        return source.find(self.path, self.name)

    def uses(self, source: Source, module: str) -> bool:
        """Whether it imports this one of our runtime modules."""
        imports = nodes(self.find(source), ast.ImportFrom, lambda i: i.module == RUNTIME)
        return any(alias.name == module for i in imports for alias in i.names)

    def add_import(self, source: Source, module: str) -> None:
        """Import a runtime module inside the function, out of the way of other patches."""
        function = self.find(source)
        first = function.body[0 if ast.get_docstring(function) is None else 1]
        source.insert(self.path, first, f"from {RUNTIME} import {module}")

    def redirect(self, source: Source, function: str, replacement: str) -> None:
        """Call `replacement`, named as module.function, where it calls `function`."""
        call = only(calls(self.find(source), function), f"call of {function}")
        source.replace(self.path, call.func, replacement)
        if not self.uses(source, module := replacement.partition(".")[0]):
            self.add_import(source, module)


INDEXER = Known(SPARSE_OPS, "rocm_aiter_sparse_attn_indexer", "12ab1e919ac1")
STEP = Known(LAYER, f"{WRAPPER}.attention_impl", "fe40fcaa288e")
# The fallbacks share their cache with these two kernels, and so depend on their layout.
CACHE_KERNELS = (
    Known(WRITERS, "_fused_kv_compress_norm_rope_insert_sparse_attn", "168580e91068"),
    Known(READERS, "_dequantize_and_gather_k_kernel", "0d5e504860f0"),
)


def recognise(source: Source, *definitions: Known) -> None:
    for known in definitions:
        source.require(known.path, known.name, known.fingerprint)


def rocm_layer_calls(source: Source, method: str, function: str) -> Finding:
    if not calls(source.find(ROCM_LAYER, f"{ROCM_CLASS}.{method}"), function):
        raise Unrecognised(f"{ROCM_CLASS}.{method} does not call {function}")
    return Finding("fixed_upstream", f"The layer for ROCm calls {function}.")


def nodes(scope: ast.AST, kind: type[N], where: Callable[[N], object] = bool) -> list[N]:
    """The nodes of one kind under `scope`, in the order of the text."""
    found = [node for node in ast.walk(scope) if isinstance(node, kind) and where(node)]
    return sorted(found, key=lambda n: (getattr(n, "lineno", 0), getattr(n, "col_offset", 0)))


def only(found: list[N], what: str) -> N:
    if len(found) != 1:
        raise Unrecognised(f"expected one {what}, and found {len(found)}")
    return found[0]


def names(scope: ast.AST) -> set[str]:
    """Every name, attribute and import that the code uses. Comments and strings do not count."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name", ast.ImportFrom: "module"}
    return {getattr(n, fields[type(n)]) or "" for n in ast.walk(scope) if type(n) in fields}


def constants(scope: ast.AST) -> set[object]:
    return {node.value for node in nodes(scope, ast.Constant)}


def calls(scope: ast.AST, name: str) -> list[ast.Call]:
    """The calls of a function or method of this name."""
    return nodes(scope, ast.Call, lambda call: ast.unparse(call.func).rpartition(".")[2] == name)


def statement(scope: ast.AST, function: str) -> ast.stmt:
    """The one simple statement that calls a function."""
    found = nodes(scope, ast.stmt, lambda s: not hasattr(s, "body") and calls(s, function))
    return only(found, f"call of {function}")


def statements(scope: ast.AST, text: str) -> list[ast.stmt]:
    """The statements under `scope` that say the same as `text`."""
    wanted = ast.parse(text).body[0]
    dumped = ast.dump(wanted)
    return nodes(scope, type(wanted), lambda node: ast.dump(node) == dumped)


def assignments(scope: ast.AST, name: str) -> list[ast.Assign]:
    return nodes(scope, ast.Assign, lambda node: ast.unparse(node.targets[0]) == name)


def assignment(scope: ast.AST, name: str) -> ast.Assign:
    return only(assignments(scope, name), f"assignment to {name}")


def keywords(scope: ast.AST, name: str) -> list[ast.expr]:
    """What the calls under `scope` pass under this name."""
    return [found.value for found in nodes(scope, ast.keyword, lambda node: node.arg == name)]
