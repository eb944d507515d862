"""Shared by the patches that give vLLM 0.20's DeepSeek-V4 attention a path on ROCm."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from dsv4lab.patches.patch import Finding
from dsv4lab.patches.source import Definition, Source, Unrecognised, calls, nodes, only, shape

UPGRADE = "vLLM 0.26.0"
RUNTIME = "vllm._dsv4lab"
LAYER = "vllm/model_executor/layers/deepseek_v4_attention.py"
WRAPPER = "DeepseekV4MultiHeadLatentAttentionWrapper"
ROCM_OPS = "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py"
WRITERS = "vllm/v1/attention/ops/deepseek_v4_ops/fused_compress_quant_cache.py"
# Later releases have a layer for ROCm, in place of LAYER.
ROCM_LAYER = "vllm/models/deepseek_v4/amd/rocm.py"
ROCM_CLASS = "DeepseekV4ROCMAiterMLAAttention"


@dataclass(frozen=True)
class Known:
    """A definition, and its fingerprint in vLLM 0.20.1."""

    path: str
    name: str
    shape: str

    def find(self, source: Source) -> Definition:
        return source.find(self.path, self.name)

    def uses(self, source: Source, module: str) -> bool:
        """Whether it imports this one of our runtime modules."""
        imports = nodes(self.find(source), ast.ImportFrom, lambda i: i.module == RUNTIME)
        return any(alias.name == module for i in imports for alias in i.names)


INDEXER = Known(ROCM_OPS, "rocm_aiter_sparse_attn_indexer", "12ab1e919ac1")
STEP = Known(LAYER, f"{WRAPPER}.attention_impl", "fe40fcaa288e")
# The fallbacks share their cache with these two kernels, and so depend on their layout.
CACHE_KERNELS = (
    Known(WRITERS, "_fused_kv_compress_norm_rope_insert_sparse_attn", "168580e91068"),
    Known(
        "vllm/v1/attention/ops/deepseek_v4_ops/cache_utils.py",
        "_dequantize_and_gather_k_kernel",
        "0d5e504860f0",
    ),
)


def recognise(source: Source, definitions: Iterable[Known]) -> None:
    for known in definitions:
        if shape(known.find(source)) != known.shape:
            raise Unrecognised(f"{known.name} in {known.path} differs from vLLM 0.20.1's")


def rocm_layer_calls(source: Source, method: str, function: str) -> Finding:
    if not calls(source.find(ROCM_LAYER, f"{ROCM_CLASS}.{method}"), function):
        raise Unrecognised(f"{ROCM_CLASS}.{method} does not call {function}")
    return Finding("fixed_upstream", f"The layer for ROCm calls {function}.")


def statement(scope: ast.AST, function: str) -> ast.stmt:
    """The one simple statement that calls a function."""
    found = nodes(scope, ast.stmt, lambda s: not hasattr(s, "body") and calls(s, function))
    return only(found, f"call of {function}")


def add_import(source: Source, known: Known, module: str) -> None:
    """Inside the function, so that no other patch to the file has to make room for it."""
    function = known.find(source)
    first = function.body[ast.get_docstring(function) is not None]
    source.insert(known.path, first, f"from {RUNTIME} import {module}")


def redirect(source: Source, known: Known, function: str, replacement: str) -> None:
    """Give a call's arguments to `replacement`, which is named as module.function."""
    call = only(calls(known.find(source), function), f"call of {function}")
    source.replace(known.path, call.func, replacement)
    if not known.uses(source, module := replacement.partition(".")[0]):
        add_import(source, known, module)
