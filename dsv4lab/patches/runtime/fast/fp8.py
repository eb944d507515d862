"""FP8 bytes, read and written with integer arithmetic, which every GPU does alike.

OCP and FNUZ differ in their bias: an FNUZ byte is worth half of the same OCP byte.
"""

import torch
import triton
import triton.language as tl


def is_fnuz(x: torch.Tensor) -> bool:
    return bool(x.dtype == torch.float8_e4m3fnuz)


@triton.jit
def read(byte: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The values, exactly, in float16. The codes of NaN give finite values."""
    bits = byte.to(tl.uint16)
    moved = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return moved.to(tl.float16, bitcast=True) * (128.0 if FNUZ else 256.0)


@triton.jit
def write(x: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The nearest bytes, with ties to even. x is float32, and within 448 or for FNUZ 224."""
    size = tl.abs(x) * (2.0 if FNUZ else 1.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    # The last bit of 2**14 in float32 is worth one subnormal step, so the sum does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(size < 2.0**-6, subnormal, normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:  # minus zero would be its NaN
        sign = tl.where(code == 0, 0, sign)
    return (code | sign).to(tl.uint8)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """A biased exponent as float32."""
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)
