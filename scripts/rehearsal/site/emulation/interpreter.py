"""Mends Triton's interpreter, which misrounds narrow floats and adds bfloat16 as integers.

It also cannot run a nested kernel, and is too slow at what the experts' routing needs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import FunctionRewriter, InterpreterBuilder, ReduceOps, TensorHandle

# Each float type in torch, and the integer type of its width in NumPy and in torch.
FLOATS = {
    "fp32": (torch.float32, np.int32, torch.int32),
    "fp16": (torch.float16, np.int16, torch.int16),
    "bf16": (torch.bfloat16, np.int16, torch.int16),
    "fp8e4nv": (torch.float8_e4m3fn, np.uint8, torch.uint8),
    "fp8e4b8": (torch.float8_e4m3fnuz, np.uint8, torch.uint8),
}
_binary_op, _patch_tensor = InterpreterBuilder.binary_op, interpreter._patch_lang_tensor
_patch_core = interpreter._patch_lang_core
_rewrite = FunctionRewriter.rewrite_ast
_generic_reduce = ReduceOps.generic_reduce
_sort = tl.sort


def convert(data: np.ndarray, source: tl.dtype, target: tl.dtype, rounding: object = None) -> Any:
    (old, old_bits, _), (new, _, new_bits) = FLOATS[source.name], FLOATS[target.name]
    return torch.from_numpy(np.array(data).view(old_bits)).view(old).to(new).view(new_bits).numpy()


def _float32(x: TensorHandle) -> np.ndarray:
    if x.dtype.scalar.name not in FLOATS:
        return x.data
    return convert(x.data, x.dtype.scalar, tl.float32).view(np.float32)


def dot(builder: Any, a: TensorHandle, b: TensorHandle, c: TensorHandle, *more: Any) -> Any:
    return TensorHandle((_float32(a) @ _float32(b) + c.data).astype(c.data.dtype), c.dtype.scalar)


def binary_op(builder: Any, a: TensorHandle, b: TensorHandle, operation: Callable) -> Any:
    if a.dtype.scalar != tl.bfloat16:
        return _binary_op(builder, a, b, operation)
    result = operation(_float32(a), _float32(b))
    if result.dtype != bool:
        result = convert(result, tl.float32, tl.bfloat16).view(np.uint16)
    return TensorHandle(result, tl.bfloat16)


def patch_tensor(tensor: Any, scope: Any) -> None:
    """NumPy 2.4 refuses int() of an array of one element."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))


def patch_core(language: Any, scope: Any) -> None:
    """The interpreter's table of types lacks FNUZ."""
    _patch_core(language, scope)
    to_ir = language.dtype.to_ir
    scope.set_attr(
        language.dtype,
        "to_ir",
        lambda kind, builder: kind if kind.name == "fp8e4b8" else to_ir(kind, builder),
    )


def sort(x: tl.tensor, dim: object = None, descending: object = False) -> tl.tensor:
    """Triton's own sorting network takes the interpreter seconds for 256 integers."""
    if not x.dtype.is_int():
        return _sort(x, dim, descending)
    ordered = np.sort(x.handle.data)  # Triton sorts along the last axis alone
    if descending:
        ordered = np.flip(ordered, -1).copy()
    return tl.tensor(TensorHandle(ordered, x.handle.dtype), x.type)


def generic_reduce(reduction: ReduceOps, inputs: tuple[tl.tensor, ...]) -> Any:
    """The interpreter would take a bitwise `or` one element at a time, for seconds."""
    if reduction.combine_fn is not tl.standard._or_combine:
        return _generic_reduce(reduction, inputs)
    (x,) = inputs
    bits = np.bitwise_or.reduce(x.handle.data, reduction.axis, keepdims=reduction.keep_dims)
    return reduction.to_tensor(bits, x.dtype)


def rewrite(rewriter: FunctionRewriter) -> Callable:
    """The interpreter compiles a kernel anew, and loses the names of the function around it."""
    for name, value in inspect.getclosurevars(rewriter.fn).nonlocals.items():
        rewriter.fn.__globals__.setdefault(name, value)
    return _rewrite(rewriter)


def install() -> None:
    FunctionRewriter.rewrite_ast = rewrite
    ReduceOps.generic_reduce = generic_reduce
    tl.sort = sort
    interpreter._patch_lang_core = patch_core
    interpreter._convert_float, interpreter._patch_lang_tensor = convert, patch_tensor
    InterpreterBuilder.create_dot, InterpreterBuilder.binary_op = dot, binary_op
