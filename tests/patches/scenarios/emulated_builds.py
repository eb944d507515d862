"""With the GPU emulation's hooks, FNUZ and the experts' product compile for an H100."""

import sm90
import torch
import triton
import triton.language as tl
from triton_kernels.matmul_ogs import PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.tensor import FP4, wrap_torch_tensor

sm90.install()


@triton.jit
def _fnuz_product(x_ptr, bytes_ptr, out_ptr):
    square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    written = tl.load(x_ptr + square).to(tl.float8e4b8)
    read = tl.load(bytes_ptr + square).to(tl.float8e4b8, bitcast=True)
    tl.store(out_ptr + square, tl.dot(written, read) + read.to(tl.float32))


def scenario_fnuz():
    x, codes = torch.zeros(32, 32), torch.zeros(32, 32, dtype=torch.uint8)
    _fnuz_product[(1,)](x, codes, x, waves_per_eu=2)
    assert sm90.built.pop() == "_fnuz_product"


def scenario_experts():
    opt_flags.update_opt_flags_constraints({"split_k": 1, "is_persistent": False})
    weights = wrap_torch_tensor(torch.zeros(256, 128, dtype=torch.uint8).T, FP4)
    scales = wrap_torch_tensor(torch.zeros(256, 8, dtype=torch.uint8).T)
    x = torch.zeros(8, 256, dtype=torch.bfloat16)
    matmul_ogs(x, weights, None, precision_config=PrecisionConfig(weight_scale=scales))
    assert "bf16xbf16xmxfp4" in sm90.built.pop()
