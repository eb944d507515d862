"""The interpreter's mends hold under the Triton that is on the path."""

import torch
import triton
import triton.language as tl
from emulation import interpreter

interpreter.install()


@triton.jit
def _through_fnuz(x_ptr, bytes_ptr, out_ptr, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    narrow = tl.load(x_ptr + offsets).to(tl.float8e4b8)
    tl.store(bytes_ptr + offsets, narrow.to(tl.uint8, bitcast=True))
    wide = narrow.to(tl.bfloat16)
    tl.store(out_ptr + offsets, wide + wide)


def scenario_fnuz_and_bfloat16_agree_with_torch():
    x = torch.linspace(-200, 200, 256)
    codes, out = torch.empty(256, dtype=torch.uint8), torch.empty(256, dtype=torch.bfloat16)
    _through_fnuz[(1,)](x, codes, out, 256)
    narrow = x.to(torch.float8_e4m3fnuz)
    assert torch.equal(codes, narrow.view(torch.uint8))
    assert torch.equal(out.float(), 2 * narrow.float())


@triton.jit
def _or_of_rows(x_ptr, out_ptr):
    square = tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)[None, :]
    tl.store(out_ptr + tl.arange(0, 2), tl.reduce_or(tl.load(x_ptr + square), 1))


def scenario_a_bitwise_reduction():
    out = torch.empty(2, dtype=torch.int32)
    _or_of_rows[(1,)](torch.tensor([[3, 6], [8, 1]], dtype=torch.int32), out)
    assert out.tolist() == [7, 9]


def scenario_a_nested_kernel_sorts():
    length = tl.constexpr(16)

    @triton.jit
    def kernel(x_ptr, DOWN: tl.constexpr):
        offsets = tl.arange(0, length)
        tl.store(x_ptr + offsets, tl.sort(tl.load(x_ptr + offsets), 0, DOWN))

    for down in (False, True):
        x = torch.arange(16, dtype=torch.int32) * 7 % 16
        kernel[(1,)](x, down)
        assert x.tolist() == sorted(range(16), reverse=down)
