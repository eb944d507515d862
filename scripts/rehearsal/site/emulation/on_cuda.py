"""Runs vLLM's gfx942 Triton kernels on an NVIDIA GPU, which has no FNUZ.

An FNUZ byte is the OCP byte of twice the value, except for three codes.
"""

from __future__ import annotations

import inspect
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import JITFunction

from emulation import after

SPECIAL_CODES = {0x7F: 240.0, 0xFF: -240.0, 0x80: float("nan")}
AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_to_ir, _cast, _dot, _run = tl.dtype.to_ir, TritonSemantic.cast, TritonSemantic.dot, JITFunction.run


def _to_fnuz(ops: TritonSemantic, x: tl.tensor) -> tl.tensor:
    """It saturates at 224, which is vLLM's own limit."""
    doubled = ops.mul(_cast(ops, x, tl.float32), ops.to_tensor(2.0), False)
    bits = _cast(ops, ops.bitcast(_cast(ops, doubled, tl.float8e4nv), tl.uint8), tl.int32)
    bits = ops.where(ops.equal(bits, ops.to_tensor(0x80)), ops.to_tensor(0), bits)
    return ops.bitcast(_cast(ops, bits, tl.uint8), tl.float8e4b8)


def _from_fnuz(ops: TritonSemantic, x: tl.tensor) -> tl.tensor:
    raw = ops.bitcast(x, tl.uint8)
    doubled = _cast(ops, ops.bitcast(raw, tl.float8e4nv), tl.float32)
    values, bits = ops.mul(doubled, ops.to_tensor(0.5), False), _cast(ops, raw, tl.int32)
    for code, value in SPECIAL_CODES.items():
        found = ops.equal(bits, ops.to_tensor(code))
        values = ops.where(found, ops.scalar_constant(value, tl.float32), values)
    return values


def cast(
    ops: TritonSemantic, x: tl.tensor, to: tl.dtype, fp_downcast_rounding: str | None = None
) -> tl.tensor:
    was_fnuz, is_fnuz = x.type.scalar.is_fp8e4b8(), to.scalar.is_fp8e4b8()
    if was_fnuz == is_fnuz:
        return _cast(ops, x, to, fp_downcast_rounding)
    return _to_fnuz(ops, x) if is_fnuz else _cast(ops, _from_fnuz(ops, x), to)


def dot(ops: TritonSemantic, a: tl.tensor, b: tl.tensor, *rest: Any, **options: Any) -> tl.tensor:
    if a.dtype.is_fp8e4b8() or b.dtype.is_fp8e4b8():
        a, b = ops.cast(a, tl.float16), ops.cast(b, tl.float16)
    return _dot(ops, a, b, *rest, **options)


def run(kernel: JITFunction, *arguments: Any, **options: Any) -> Any:
    """AMD's launch options are dropped. NVIDIA's is refused, as it is on ROCm."""
    if "launch_pdl" in options and "launch_pdl" not in kernel.arg_names:
        raise KeyError("Keyword argument launch_pdl was specified but unrecognised")
    return _run(kernel, *arguments, **{k: v for k, v in options.items() if k not in AMD_OPTIONS})


_cat = tl.cat


@triton.jit
def cat(
    a: tl.tensor, b: tl.tensor, can_reorder: tl.constexpr = False, dim: tl.constexpr = 0
) -> tl.tensor:
    """Triton 3.6 has no `dim`, with which vLLM 0.36 sets two matrices side by side."""
    if dim == 0:
        joined = _cat(a, b, can_reorder)
    else:
        joined = tl.join(a, b).permute(0, 2, 1).reshape(a.shape[0], 2 * a.shape[1])
    return joined


def _one_gpu(rocm: Any) -> None:
    rocm.RocmPlatform.device_count = classmethod(lambda platform: 1)


def _expert_tiles_for_nvidia(utils: Any) -> None:
    swizzle = utils._swizzle_mxfp4

    def unsplit(*arguments: Any, **options: Any) -> Any:
        product = "matmul_ogs" if find_spec("triton_kernels.matmul_ogs") else "matmul"  # from 3.8
        opt_flags = import_module(f"triton_kernels.{product}_details.opt_flags")
        opt_flags.update_opt_flags_constraints({"split_k": 1, "is_persistent": False})
        return swizzle(*arguments, **options)

    utils._swizzle_mxfp4 = unsplit


def install() -> None:
    tl.dtype.to_ir = lambda kind, builder: _to_ir(
        tl.float8e4nv if kind.name == "fp8e4b8" else kind, builder
    )
    TritonSemantic.cast, TritonSemantic.dot, JITFunction.run = cast, dot, run
    if "dim" not in inspect.signature(_cat).parameters:
        tl.cat = cat
    after("vllm.platforms.rocm")(_one_gpu)
    after("vllm.model_executor.layers.quantization.utils.mxfp4_utils")(_expert_tiles_for_nvidia)
